"""What to change, given what the doctor found."""

from collections.abc import Iterator

from ..kernels.runtime import cache
from .findings import Exchange, Rank

_LEAST_DEV_SHM = 1 << 28
_SLOW_LATENCY, _SLOW_BANDWIDTH = 100e-6, 1e9


def cores_of(ranks: list[Rank]) -> int:
    """How many cores one host's ranks may use between them."""
    return max(1, int(min(len(set().union(*(rank.cores for rank in ranks))), ranks[0].core_quota)))


def for_host(ranks: list[Rank]) -> Iterator[str]:
    first, cores, threads = ranks[0], cores_of(ranks), sum(rank.threads for rank in ranks)
    if len(ranks) > cores:
        yield f"{len(ranks)} ranks share {cores} cores, and take turns. Start at most one rank for each core."
    elif threads > cores:
        yield f"{threads} threads share {cores} cores. Unset DISTNET_THREADS."
    elif threads < cores:
        yield (
            f"Only {threads} of {cores} cores are used. Unset DISTNET_THREADS and OMP_NUM_THREADS, "
            "or start a number of ranks that divides the cores."
        )
    if idle := first.launchers_processors.difference(*(rank.processors for rank in ranks)):
        yield (
            f"The binding keeps every rank off processors {as_ranges(idle)}. If those are yours, start more ranks, "
            "or give mpiexec `--bind-to none`, or srun `--cpus-per-task`."
        )
    elif first.memory_domains > 1 and first.processors == first.launchers_processors:
        yield (
            f"Threads may wander between {first.memory_domains} memory domains. Start at least one rank "
            "for each, with mpiexec `--bind-to numa` or srun `--cpu-bind=ldoms`."
        )
    if first.free_in_dev_shm is not None and first.free_in_dev_shm < _LEAST_DEV_SHM:
        yield "MPI libraries may crash when /dev/shm is nearly full. Enlarge it; in Docker, with `--shm-size=1g`."
    if not all(rank.can_write_cache for rank in ranks):
        yield f"{cache.folder()} is not writable, so every run compiles anew. Set DISTNET_CACHE to a writable folder."


def for_job(hosts: list[list[Rank]], exchange: Exchange | None) -> Iterator[str]:
    if len({len(ranks) for ranks in hosts}) > 1:
        yield "The hosts have unequal numbers of ranks, and the fullest sets the pace. Give each the same number."
    if len({ranks[0].instructions for ranks in hosts}) > 1:
        yield "The hosts' processors differ, and the slowest sets the pace. Ask the scheduler for one kind of node."
    if exchange and not exchange.shares_memory:
        yield (
            "A node's ranks cannot share memory, so training uses the slower plain allreduce. "
            "They must run on Linux, as one user, in one process namespace."
        )
    if exchange and len(hosts) > 1 and (exchange.latency > _SLOW_LATENCY or exchange.bandwidth < _SLOW_BANDWIDTH):
        yield (
            "The network is slow, as over TCP. If the cluster has a faster one, use the site's MPI library. "
            "Otherwise raise batch_size, or consider compression= and sync_every=."
        )


def as_ranges(numbers: set[int]) -> str:
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
