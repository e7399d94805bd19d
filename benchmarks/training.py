"""Training speed beside PyTorch, DDP and JAX on the same cores: medians of interleaved repeats."""

import argparse
import os
from statistics import geometric_mean, median

from .running import print_table, run
from .workloads import STANDARD, VARIED, WORKLOADS

CORES = sorted(os.sched_getaffinity(0))
# The library, its ranks, a prefix for its command, and further arguments.
PEERS = {
    "DDP": ("torch", len(CORES), [], []),
    "PyTorch": ("torch", 1, [], []),
    "torch.compile": ("torch", 1, [], ["--compile"]),
    "JAX": ("jax", 1, [], []),
}
OWN = {
    "ranks": ("distnet", len(CORES), [], []),
    "threads": ("distnet", 1, [], []),
    "one-core": ("distnet", 1, ["taskset", "-c", str(CORES[0])], []),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f'"varied", or any of {", ".join(WORKLOADS)}')
    parser.add_argument("--contenders", nargs="+", choices=PEERS | OWN, default=["DDP", "PyTorch", "JAX", *OWN])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", default="1.5", help="of each timing")
    parser.add_argument("--data", help="the folder of Fashion-MNIST, for workloads of 28x28 pixels")
    parser.add_argument("--warm-up", default="1", help="epochs before the timing")
    arguments = parser.parse_args()
    names = list(VARIED) if arguments.workloads == ["varied"] else arguments.workloads or list(STANDARD)
    common = [
        *names,
        "--seconds",
        arguments.seconds,
        "--precision",
        arguments.precision,
        "--warm-up",
        arguments.warm_up,
    ]
    common += ["--data", os.path.abspath(arguments.data)] if arguments.data else []

    runs: dict[str, list[dict[str, float]]] = {contender: [] for contender in arguments.contenders}
    for _ in range(arguments.repeats):
        for contender, results in runs.items():
            library, ranks, prefix, further = (PEERS | OWN)[contender]
            results.append(run(library, common + further, ranks, prefix))
    speeds = {key: [median(result[name] for result in results) for name in names] for key, results in runs.items()}
    print_table([["thousand samples a second", *names, "geometric mean"], *_rows(speeds, names)])


def _rows(speeds: dict[str, list[float]], names: list[str]) -> list[list[str]]:
    def row(title: str, values: list[float], form: str) -> list[str]:
        return [title, *(form.format(value) for value in (*values, geometric_mean(values)))]

    def ratios(key: str, others: list[float]) -> list[float]:
        return [own / other for own, other in zip(speeds[key], others, strict=True)]

    rows = [
        row(f"distnet, {key}" if key in OWN else key, [speed / 1000 for speed in values], "{:.1f}")
        for key, values in speeds.items()
    ]
    fastest = [max(each) for each in zip(*(speeds[key] for key in speeds if key in PEERS), strict=True)]
    for key in ("ranks", "threads"):
        if key in speeds and fastest:
            rows.append(row(f"{key} over the fastest peer", ratios(key, fastest), "{:.2f}x"))
    if "ranks" in speeds:
        if "DDP" in speeds:
            rows.append(row("ranks over DDP", ratios("ranks", speeds["DDP"]), "{:.1f}x"))
        if "one-core" in speeds:
            rows.append(
                row("efficiency of ranks", ratios("ranks", [len(CORES) * s for s in speeds["one-core"]]), "{:.0%}")
            )
        rows.append(
            row(
                "ranks, GFLOP/s a core",
                ratios("ranks", [1e9 * len(CORES) / WORKLOADS[n].flop for n in names]),
                "{:.0f}",
            )
        )
    return rows


if __name__ == "__main__":
    main()
