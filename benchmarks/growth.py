"""How a step's time and memory grow at ten times the length, the grid or the depth, on one core."""

import time
from dataclasses import replace
from typing import Any

from .contenders.with_distnet import prepare
from .memory import added_megabytes
from .network import ONE_CORE
from .ranks import on_ranks
from .running import print_table
from .workloads import WORKLOADS

CASES: list[tuple[str, dict[str, Any]]] = [
    ("transformer", {"length": 1280}),
    ("lstm", {"steps": 640}),
    ("fno", {"grid": (202, 202)}),
    ("volume", {"side": 69}),
    ("potential", {"atoms": 66}),
    ("transformer", {"blocks": 40}),
    ("pinn", {"depth": 31}),
]


def _workload(case: int, is_grown: bool) -> Any:
    name, change = CASES[case]
    return replace(WORKLOADS[name], rows=WORKLOADS[name].batch, **change if is_grown else {})


def _costs(case: int, is_grown: bool) -> list[float]:
    """Seconds of a step, megabytes, and seconds of the first call beyond its step."""
    train, start = prepare(_workload(case, is_grown), progress=False), time.perf_counter()
    megabytes, first = added_megabytes(lambda: train(1)), time.perf_counter() - start
    profile = train(3 if is_grown else 20).profile
    step = min(map(sum, zip(profile["forward"], profile["backward"], profile["update"], strict=True)))
    return [step, megabytes, first - step]


if __name__ == "__main__":
    rows = [["times the usual", "arithmetic", "time of a step", "memory", "time to start"]]
    for case, (name, change) in enumerate(CASES):
        # The first of each fills the cache of kernels.
        usual, grown = ([on_ranks(_costs, case, each, prefix=ONE_CORE) for _ in range(2)][1] for each in (False, True))
        ratios = _workload(case, True).flop / WORKLOADS[name].flop, *(b / a for a, b in zip(usual, grown, strict=True))
        rows.append([f"{name}, {change}", *(f"{ratio:.1f}" for ratio in ratios)])
    print_table(rows)
