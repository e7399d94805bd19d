"""Training speed beside PyTorch, DDP and JAX on the same cores: medians of interleaved repeats."""

import argparse
import math
import os
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from .running import print_table, run
from .workloads import GROUPS, WORKLOADS

CORES = sorted(os.sched_getaffinity(0))


class Contender(NamedTuple):
    library: str
    ranks: int = 1
    arguments: Sequence[str] = ()
    prefix: Sequence[str] = ()


PEERS = {
    "DDP": Contender("torch", len(CORES)),
    "PyTorch": Contender("torch"),
    "torch.compile": Contender("torch", 1, ["--compile"]),
    "JAX": Contender("jax"),
    "JAX-scan": Contender("jax", 1, ["--form", "scan"]),
    "JAX-sharded": Contender("jax", 1, ["--form", "sharded"]),
}
OWN = {
    "ranks": Contender("distnet", len(CORES)),
    "threads": Contender("distnet"),
    "one-core": Contender("distnet", 1, (), ["taskset", "-c", str(CORES[0])]),
    "NumPy": Contender("distnet", len(CORES), ["--in-numpy"]),
}


def _suits(contender: str, name: str) -> bool:
    """Inside a JAX scan a convolution is tens of times slower. `InNumPy` is for dense networks."""
    workload = WORKLOADS[name]
    convolves = bool(getattr(workload, "convolution_sizes", list)())
    if contender == "NumPy":
        return hasattr(workload, "widths") and not convolves
    return not (convolves and contender.startswith("JAX-"))


def _is_far_behind(contender: str, name: str, runs: dict[str, list[dict[str, float]]]) -> bool:
    """Such a peer is timed only once."""
    if contender not in PEERS or not runs[contender]:
        return False
    return runs[contender][0][name] < 0.6 * max(runs[peer][0].get(name, 0) for peer in runs if peer in PEERS)


def _median(results: list[dict[str, float]], name: str) -> float:
    return median([each[name] for each in results if name in each] or [math.nan])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=GROUPS | WORKLOADS, default=["standard"])
    usual = [*(name for name in PEERS if name != "torch.compile"), "ranks", "threads"]
    parser.add_argument("--contenders", nargs="+", choices=PEERS | OWN, default=usual)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", default="1.5", help="of each timing")
    parser.add_argument("--warm-up", default="1", help="epochs before the timing")
    arguments = parser.parse_args()
    names = [name for given in arguments.workloads for name in GROUPS.get(given, [given])]
    common = ["--seconds", arguments.seconds, "--precision", arguments.precision, "--warm-up", arguments.warm_up]

    runs: dict[str, list[dict[str, float]]] = {contender: [] for contender in arguments.contenders}
    for _ in range(arguments.repeats):
        for contender, results in runs.items():
            library, ranks, further, prefix = (PEERS | OWN)[contender]
            suited = [name for name in names if _suits(contender, name) and not _is_far_behind(contender, name, runs)]
            results.append(run(library, [*suited, *common, *further], ranks, prefix) if suited else {})
    speeds = {key: [_median(found, name) for name in names] for key, found in runs.items()}
    print_table([["samples a second", *names, "geometric mean"], *_rows(speeds, names)])


def _rows(speeds: dict[str, list[float]], names: list[str]) -> list[list[str]]:
    def row(title: str, values: list[float], form: str) -> list[str]:
        mean = math.nan if any(map(math.isnan, values)) else geometric_mean(values)
        return [title, *("" if math.isnan(value) else form.format(value) for value in (*values, mean))]

    def ratios(key: str, others: list[float]) -> list[float]:
        return [own / other for own, other in zip(speeds[key], others, strict=True)]

    rows = [row(f"distnet, {key}" if key in OWN else key, values, "{:,.0f}") for key, values in speeds.items()]
    by_workload = zip(*(speeds[key] for key in speeds if key in PEERS), strict=True)
    fastest = [max(speed for speed in each if not math.isnan(speed)) for each in by_workload]
    for key in ("ranks", "threads"):
        if key in speeds and fastest:
            rows.append(row(f"{key} over the fastest peer", ratios(key, fastest), "{:.2f}x"))
    if "ranks" in speeds:
        if "NumPy" in speeds:
            rows.append(row("NumPy over built-in layers", ratios("NumPy", speeds["ranks"]), "{:.0%}"))
        if "one-core" in speeds:
            rows.append(
                row("efficiency of ranks", ratios("ranks", [len(CORES) * s for s in speeds["one-core"]]), "{:.0%}")
            )
        at_one_gigaflop = [1e9 * len(CORES) / WORKLOADS[name].flop for name in names]
        rows.append(row("ranks, GFLOP/s a core", ratios("ranks", at_one_gigaflop), "{:.0f}"))
    return rows


if __name__ == "__main__":
    main()
