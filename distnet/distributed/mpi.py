"""Load and start the MPI library. No other module imports mpi4py, and this one is imported on need."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import os
import re
import subprocess
import sys
import time

import mpi4py

from ..core.errors import LaunchError
from . import launcher, sentinel
from .communicator import default_stall_timeout

_SECONDS_TO_CONNECT = 5  # that starting MPI may take once every rank has arrived
_SECONDS_TO_ABORT = 3

_process, _is_ours_to_finalize = os.getpid(), "mpi4py.MPI" not in sys.modules
_before = mpi4py.rc.initialize, mpi4py.rc.finalize
try:
    # The library must be known before it starts: under the wrong launcher, starting it aborts.
    mpi4py.rc.initialize, mpi4py.rc.finalize = False, False
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise LaunchError(
        "this job has several ranks, but no MPI library was found. On a cluster, load its MPI module; "
        'elsewhere, install distnet with its extra: pip install ".[mpich]"'
    ) from error
finally:
    mpi4py.rc.initialize, mpi4py.rc.finalize = _before


def library() -> str:
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _mismatch(launch: launcher.Launch, finding: str) -> LaunchError:
    return LaunchError(
        f"the launcher and the MPI library do not match: {launch.launcher} started this job, mpi4py loaded "
        f"{library()}, and {finding}. Start the job with that library's own mpiexec (the mpich wheel puts "
        "one beside python), or give srun the right --mpi= (pmi2 for MPICH, pmix for Open MPI), or "
        "`pip uninstall mpich` to use the site's library"
    )


def _can_join(launch: launcher.Launch) -> bool:
    """False where starting MPI is known to abort, with a message that does not name the fix."""
    name, version = MPI.get_vendor()
    if name != "Open MPI":
        build = MPI.Get_library_version().lower()  # MPICH lists the options that it was built with
        lacks_pmix = "mpich configure:" in build and "pmix" not in build
        if launch.launcher.startswith("Open MPI"):
            return "pmix" in build
        return not (lacks_pmix and "PMIX_RANK" in os.environ and "PMI_RANK" not in os.environ)
    if "PMIX_RANK" in os.environ or launch.launcher.startswith("Open MPI"):
        return True
    # Before version 5, Open MPI could be built to speak Slurm's or Cray's older protocols as well.
    return version < (5,) and not ("SLURM_STEP_ID" in os.environ and _speaks_only_pmix())


def _speaks_only_pmix() -> bool:
    try:
        build = subprocess.run(["ompi_info", "--parsable"], capture_output=True, text=True, check=True).stdout
    except OSError, subprocess.CalledProcessError:
        return False
    return f"ompi:version:full:{library().split()[-1]}" in build and not re.search("mca:pmix:(s1|s2|cray):", build)


def start(stall_timeout: float | None = None) -> None:
    """Start MPI, and refuse to go on as separate one-rank jobs."""
    if not MPI.Is_initialized():
        if (launch := launcher.detect()) and not _can_join(launch):
            raise _mismatch(launch, "that library cannot join such a job")
        timeout = (stall_timeout or default_stall_timeout()) + _SECONDS_TO_CONNECT
        with sentinel.watching(timeout, size=(launch and launch.size) or 0):
            MPI.Init_thread(MPI.THREAD_MULTIPLE)
    _settle_in()


@functools.cache
def _settle_in() -> None:
    for file in sentinel.mpich_files(os.getpid()):
        file.unlink(missing_ok=True)  # every rank of the node has mapped it by now, and needs no name
    if launch := launcher.detect():
        launcher.mark_started(launch)
        if MPI.COMM_WORLD.size == 1 and (launch.size or launch.rank + 1) > 1:
            raise _mismatch(launch, f"each of the {launch.size or 'launched'} processes would train alone")


def has_started() -> bool:
    return MPI.Is_initialized()


def is_running() -> bool:
    return MPI.Is_initialized() and not MPI.Is_finalized()


@atexit.register
def finalize_last() -> None:
    """Finalize once Python has shut down. mpi4py would do so in a forked child too, on the rank's connection."""
    global _is_ours_to_finalize
    if _is_ours_to_finalize and os.getpid() == _process and is_running():
        _is_ours_to_finalize = False
        ctypes.pythonapi.Py_AtExit(ctypes.CDLL(MPI.__file__).MPI_Finalize)


def abort(message: str) -> None:
    """End every rank of the job."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os.write(2, message.encode(errors="replace"))
    time.sleep(0.2)  # a launcher drops output that it has not yet forwarded
    # Abort may wait to be killed by a launcher that a cut link has put out of reach. This timer needs no Python.
    faulthandler.dump_traceback_later(_SECONDS_TO_ABORT, exit=True, file=os.open(os.devnull, os.O_WRONLY))
    MPI.COMM_WORLD.Abort(1)
