"""How many threads a rank may run, so that ranks times threads fits the cores."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..kernels.runtime.threads import set_thread_count

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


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


def _count_in(variable: str) -> int | None:
    first = os.environ.get(variable, "").partition(",")[0].strip()  # OpenMP takes a list, for nested teams
    return int(first) if first.isdecimal() and int(first) else None


def _open_mp_limit(share: float, ranks_on_node: int) -> float:
    """`OMP_NUM_THREADS` only ever lowers a rank's share, since schedulers set it without regard to the ranks."""
    asked = _count_in("OMP_NUM_THREADS") or math.inf
    own_processors = share * len(allowed_processors()) / len(allowed_cores())
    # PBS gives the cores of a whole chunk, which may be fewer than those that its ranks can reach.
    return asked / ranks_on_node if "PBS_JOBID" in os.environ and asked > own_processors else asked


def use_cores(share: float, ranks_on_node: int, limit_blas: bool) -> None:
    """Size distnet's threads to `share` cores, and BLAS's, which users' layers may call."""
    limit, asked = _open_mp_limit(share, ranks_on_node), _count_in("DISTNET_THREADS")
    count = min(asked, len(allowed_processors())) if asked else max(1, int(min(share, limit)))
    set_thread_count(count)
    if limit_blas and not any(name in os.environ for name in _BLAS_VARIABLES):
        import threadpoolctl

        threadpoolctl.threadpool_limits(max(1, int(min(count, limit))))
