"""Training speed beside PyTorch, DDP and JAX on the same cores: medians of interleaved repeats."""

import argparse
import math
import os
from statistics import geometric_mean

from .running import Contender, print_table, race
from .workloads import GROUPS, WORKLOADS

CORES = sorted(os.sched_getaffinity(0))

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=GROUPS | WORKLOADS, default=["standard"])
    usual = [*(name for name in PEERS if name != "torch.compile"), "ranks", "threads"]
    parser.add_argument("--contenders", nargs="+", choices=PEERS | OWN, default=usual)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of each timing")
    arguments = parser.parse_args()
    names = [name for given in arguments.workloads for name in GROUPS.get(given, [given])]
    contenders = {title: (PEERS | OWN)[title] for title in arguments.contenders}
    found = race(contenders, names, arguments.seconds, arguments.repeats, arguments.precision, _suits)
    speeds = {title: [each.get(title, math.nan) for each in found] for title in contenders}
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
