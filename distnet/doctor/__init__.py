"""`python -m distnet doctor`: what a job started in this way would run on, and what to change."""

import importlib.metadata
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..core.errors import LaunchError
from ..distributed import launcher
from ..distributed.job import world
from ..kernels.runtime import cache
from . import advice, findings
from .findings import Exchange, Rank

_MOST_SHOWN = 8
_SIGNS_OF_A_CLUSTER = ("SLURM_JOB_ID", "PBS_JOBID", "MODULEPATH")


def main() -> int:
    """Print the report on rank 0. The status is 1 if a job started in this way would be refused."""
    launch = launcher.detect()
    try:
        communicator = world()
    except LaunchError as error:
        if not (launch and launch.rank):
            print(f"This job cannot run: {error}.", file=sys.stderr)
        return 1
    with communicator.operation("doctor"):
        ranks = communicator.all_gather(findings.look_at_rank(communicator.rank))
    exchange = findings.measure(communicator) if communicator.size > 1 else None
    if communicator.rank:
        return 0

    library, changes = _library()
    started_by = launch.launcher if launch else "none: this is one process"
    if library and exchange is None:
        exchange, mpiexec = _try_two_ranks(changes)
        started_by += f"; shared memory and allreduce were tried on 2 ranks, with {mpiexec}" if exchange else ""
    hosts = [[rank for rank in ranks if rank.host == name] for name in dict.fromkeys(rank.host for rank in ranks)]
    for title, text in (("MPI library", library or "none"), ("Launcher", started_by), *_rows(ranks, hosts, exchange)):
        print(f"{title:21}{text}")

    changes += [*dict.fromkeys(line for host in hosts for line in advice.for_host(host))]
    changes += advice.for_job(hosts, exchange)
    print("\nWhat to change:" if changes else "\nNothing needs to change.")
    for change in changes:
        print(textwrap.fill(change, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))
    return 0


def _library() -> tuple[str | None, list[str]]:
    """Its name, and what to change about it."""
    try:
        from ..distributed import mpi
    except LaunchError:
        return None, ['To run on several ranks, load the cluster\'s MPI module, or else pip install ".[mpich]".']
    if not mpi.library().startswith("MPICH") or not any(importlib.metadata.distributions(name="mpich")):
        return mpi.library(), []
    shadowing = "The mpich wheel hides any MPI module that you load. To use the site's library, pip uninstall mpich."
    return f"{mpi.library()}, from the mpich wheel", [shadowing] * any(map(os.getenv, _SIGNS_OF_A_CLUSTER))


def _try_two_ranks(changes: list[str]) -> tuple[Exchange | None, str | None]:
    """With the launcher that typing `mpiexec` would run, and then with the one beside Python."""
    found = (shutil.which("mpiexec", path=path) for path in (None, str(Path(sys.executable).parent)))
    for mpiexec in dict.fromkeys(filter(None, found)):
        try:
            exchange = findings.measure_under(mpiexec)
        except LaunchError as error:
            changes.append(f"{mpiexec} could not start two ranks: {error}")
            continue
        if mpiexec != shutil.which("mpiexec"):
            changes.append(f"Start jobs with {mpiexec}, or put its folder first on PATH.")
        return exchange, mpiexec
    return None, None


def _rows(ranks: list[Rank], hosts: list[list[Rank]], exchange: Exchange | None) -> Iterator[tuple[str, str]]:
    yield "Hosts", _some(f"{host[0].host} (ranks: {len(host)}, cores: {advice.cores_of(host)})" for host in hosts)
    yield "Binding", _grouped(ranks, [f"processors {advice.as_ranges(rank.processors)}" for rank in ranks])
    yield "Threads", _grouped(ranks, [str(rank.threads) for rank in ranks])
    yield "Vector instructions", _grouped(ranks, [rank.instructions for rank in ranks])
    yield "Kernel cache", str(cache.folder())
    sharing = "not tried" if exchange is None else "works" if exchange.shares_memory else "not available"
    free = [rank.free_in_dev_shm for rank in ranks if rank.free_in_dev_shm is not None]
    yield "Shared memory", sharing + (f"; /dev/shm has {min(free) / 1e9:.3g} GB free" if free else "")
    measured = exchange and f"latency {exchange.latency * 1e6:.1f} us, bandwidth {exchange.bandwidth / 1e9:.3g} GB/s"
    yield "Allreduce", measured or "not measured, since that takes two ranks"


def _grouped(ranks: list[Rank], values: list[str]) -> str:
    if len(set(values)) == 1:
        return values[0] + " on each rank" * (len(ranks) > 1)
    having = (
        (value, {rank.number for rank in ranks if values[rank.number] == value}) for value in dict.fromkeys(values)
    )
    return _some(f"{value} on rank {advice.as_ranges(numbers)}" for value, numbers in having)


def _some(items: Iterable[str]) -> str:
    listed = list(items)
    return "; ".join(listed[:_MOST_SHOWN]) + f"; and {len(listed) - _MOST_SHOWN} more" * (len(listed) > _MOST_SHOWN)
