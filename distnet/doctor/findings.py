"""What the doctor looks at and measures."""

import contextlib
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

from ..core.errors import LaunchError
from ..distributed import cores
from ..distributed.communicator import Communicator
from ..distributed.job import world
from ..distributed.memory import shared_bytes
from ..kernels.runtime import cache, processor, threads

_LARGE_BYTES, _TRIAL_SECONDS = 1 << 24, 60


@dataclass
class Rank:
    number: int
    host: str
    processors: set[int]
    launchers_processors: set[int]
    cores: set[str]
    core_quota: float
    memory_domains: int
    threads: int
    instructions: str
    free_in_dev_shm: int | None
    can_write_cache: bool


def look_at_rank(number: int) -> Rank:
    has_affinity = hasattr(os, "sched_getaffinity")
    return Rank(
        number=number,
        host=socket.gethostname(),
        processors=cores.allowed_processors(),
        launchers_processors=os.sched_getaffinity(os.getppid()) if has_affinity else cores.allowed_processors(),
        cores=cores.allowed_cores(),
        core_quota=cores.quota(),
        memory_domains=len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))),
        threads=threads.thread_count(),
        instructions=processor.INSTRUCTIONS + " with bfloat16" * processor.HAS_BFLOAT16,
        free_in_dev_shm=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        can_write_cache=_can_write(cache.folder()),
    )


def _can_write(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()
        return True
    return False


@dataclass
class Exchange:
    """How ranks reach each other."""

    shares_memory: bool
    latency: float  # seconds to sum one number
    bandwidth: float  # bytes of each rank's array that are summed in a second


def measure(communicator: Communicator) -> Exchange:
    def seconds_to_sum(array: np.ndarray, repeats: int) -> float:
        moments = [perf_counter()]
        for _ in range(repeats):
            communicator.sum_in_place(array)
            moments.append(perf_counter())
        return statistics.median(np.diff(moments))

    with communicator.operation("doctor"):
        return Exchange(
            shares_memory=shared_bytes(communicator, _LARGE_BYTES) is not None,
            latency=seconds_to_sum(np.zeros(1, np.float32), 200),
            bandwidth=_LARGE_BYTES / seconds_to_sum(np.zeros(_LARGE_BYTES // 4, np.float32), 7),
        )


def measure_under(mpiexec: str) -> Exchange:
    """Start two ranks, which also shows whether that launcher belongs to the library."""
    command = [mpiexec, "-n", "2", sys.executable, "-c", f"import {__name__} as findings; findings.answer()"]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise LaunchError(f"they still ran after {_TRIAL_SECONDS} s") from None
    if trial.returncode == 0 and "measured:" in trial.stdout:
        shares_memory, latency, bandwidth = map(float, trial.stdout.partition("measured:")[2].split()[:3])
        return Exchange(bool(shares_memory), latency, bandwidth)
    lines = [line for line in trial.stderr.splitlines() if line.strip("-= ")]
    refusals = [line.partition("LaunchError: ")[2] for line in lines if "LaunchError: " in line]
    raise LaunchError(refusals[0] if refusals else " ".join(lines[:3]) or f"it exited with status {trial.returncode}")


def answer() -> None:
    """The other end of `measure_under`."""
    if world().size == 1:
        raise LaunchError("the launcher started separate jobs of one rank")
    found = measure(world())
    if world().rank == 0:
        print("measured:", int(found.shares_memory), found.latency, found.bandwidth)
