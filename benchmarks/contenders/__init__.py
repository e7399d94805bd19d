"""Each contender is a program that trains the named workloads and prints samples a second, as JSON."""

import argparse
import json
import time
from collections.abc import Callable

from ..workloads import WORKLOADS, Workload

Train = Callable[[int], object]  # runs so many epochs


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=__doc__)
    result.add_argument("workloads", nargs="+", choices=WORKLOADS)
    result.add_argument("--seconds", type=float, default=1.5)
    result.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    result.add_argument("--warm-up", type=int, default=1, help="epochs")
    return result


def _seconds(train: Train, epochs: int) -> float:
    start = time.perf_counter()
    train(epochs)
    return time.perf_counter() - start


def report(
    arguments: argparse.Namespace,
    prepare: Callable[[Workload], Train],
    rank: int = 0,
    from_first_rank: Callable[[int], int] = int,
) -> None:
    speeds = {}
    for name in arguments.workloads:
        train = prepare(WORKLOADS[name])
        train(arguments.warm_up)
        first = _seconds(train, 1)
        epochs = from_first_rank(round(arguments.seconds / first))
        speeds[name] = WORKLOADS[name].rows * (epochs / _seconds(train, epochs) if epochs > 1 else 1 / first)
    if rank == 0:
        print(json.dumps(speeds), flush=True)
