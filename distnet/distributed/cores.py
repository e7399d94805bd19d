"""How many threads a rank may run, so that ranks times threads fits the cores."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..kernels.runtime.threads import set_thread_count

_THREAD_VARIABLES = ("DISTNET_THREADS", "OMP_NUM_THREADS")
_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def machine() -> str:
    """The same in all containers on one kernel, which MPI takes for hosts although they share its cores."""
    return _read("/proc/sys/kernel/random/boot_id") or os.uname().nodename


def allowed_processors() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def allowed_cores() -> set[str]:
    """Two hardware threads of one core share its vector units, and count once."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {_read(topology.format(number)) or str(number) for number in allowed_processors()}


def quota() -> float:
    """The cores' worth of time that a container's control group allows."""
    older = (_read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period"))
    allowed, _, period = (_read("/sys/fs/cgroup/cpu.max") or " ".join(older)).partition(" ")
    return int(allowed) / int(period) if allowed.isdigit() else math.inf


def fair_share(own: set[str], ranks_on_node: Sequence[set[str]]) -> float:
    """This rank's cores, each divided among the ranks that may run on it. Below 1 is oversubscribed."""
    users = Counter(core for cores in ranks_on_node for core in cores)
    return min(sum(1 / users[core] for core in own), quota() / len(ranks_on_node)) + 1e-9


def use_cores(share: float, limit_blas: bool) -> None:
    """Size distnet's threads to `share` cores, and BLAS's, which users' layers may call."""
    asked = next((value for name in _THREAD_VARIABLES if (value := os.environ.get(name, "")).isdigit()), None)
    count = max(1, min(int(asked), len(allowed_processors())) if asked else int(share))
    set_thread_count(count)
    if limit_blas and not any(name in os.environ for name in _BLAS_VARIABLES):
        import threadpoolctl

        threadpoolctl.threadpool_limits(count)
