"""This process as one rank of a job: finding the others, and taking them along when it fails."""

import atexit
import contextlib
import functools
import math
import os
import signal
import socket
import sys
import time
from typing import Any

from ..core.arguments import real_number
from ..core.errors import LaunchError
from . import cores, launcher
from .communicator import SINGLE, Communicator, is_on_every_rank
from .groups import Group

_SECONDS_TO_REACH_MPI = 4


def _script_started_mpi() -> bool:
    module = sys.modules.get("mpi4py.MPI")
    return module is not None and module.Is_initialized()


@functools.cache
def _is_rank() -> bool:
    return launcher.detect() is not None


def _has_mpi_world() -> bool:
    return os.getpid() == _process and (_is_rank() or _script_started_mpi())


def _with_mpi(comm: Any) -> Communicator:
    from . import mpi, mpi_communicator

    _guard_exits()
    mpi.start()
    return mpi_communicator.wrap(comm) or SINGLE


@functools.cache
def _mpi_world() -> Communicator:
    return _with_mpi(None)


def world() -> Communicator:
    """All ranks of the job, with `rank`, `size`, `sum`, `broadcast`, `barrier` and `split`."""
    return _mpi_world() if _has_mpi_world() else SINGLE


def resolve(comm: Any, stall_timeout: float | None = None) -> Communicator:
    """The ranks that a call with `comm=` runs on. If this starts MPI, `stall_timeout` holds for that too."""
    if Communicator.in_callback:
        return SINGLE
    if isinstance(comm, Group):
        return comm.communicator
    if comm is not None:
        return comm if isinstance(comm, Communicator) else _with_mpi(comm)
    if stall_timeout is not None and _has_mpi_world() and not _script_started_mpi():
        from . import mpi

        mpi.start(real_number("stall_timeout", stall_timeout, above=0))
    return world()


def _end_job(earlier_hook: Any, kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Without this a failed rank would sit in MPI_Finalize while the others wait for it."""
    if os.getpid() != _process or isinstance(error, LaunchError):
        atexit.unregister(_leave)
        earlier_hook(kind, error, trace)
        return
    launch = launcher.detect()
    if launch and launch.rank and is_on_every_rank(error):
        time.sleep(2)  # rank 0 reports it, and one traceback is enough
    earlier_hook(kind, error, trace)
    sys.stdout.flush()
    with contextlib.suppress(LaunchError):
        from . import mpi

        # Starting MPI waits for all ranks. Death by a signal makes the launcher end them sooner.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_REACH_MPI)
        print(
            f"distnet: rank {launch.rank if launch else '?'} on {socket.gethostname()} failed; ending the job",
            file=sys.stderr,
            flush=True,
        )
        mpi.start()
        if mpi.is_running():
            mpi.abort("")


def _leave() -> None:
    if os.getpid() != _process:
        return
    with contextlib.suppress(LaunchError):
        from . import mpi, mpi_communicator

        if not mpi.has_started():
            mpi.start(math.inf)  # the others may be waiting for this rank, or may have long work of their own
            _mpi_world()
        mpi_communicator.leave()
        mpi.finalize_last()


@functools.cache
def _guard_exits() -> None:
    if _is_rank() or (_script_started_mpi() and sys.modules["mpi4py.MPI"].COMM_WORLD.size > 1):
        sys.excepthook = functools.partial(_end_job, sys.excepthook)
        atexit.register(_leave)


def prepare() -> None:
    """On import: fit the threads to the cores and, on a rank, guard its exits. MPI is not started."""
    launch, own = launcher.detect(), cores.allowed_cores()
    neighbours = (launch.ranks_on_node or launch.size or len(own)) if launch else 1
    share = cores.fair_share(own, [own] * neighbours)
    cores.use_cores(share, neighbours, limit_blas=launch is not None or cores.quota() < len(own))
    if launch and launcher.is_first_to_import(launch):
        _guard_exits()


_process = os.getpid()
