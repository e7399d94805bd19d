"""Seconds until the first step of large graphs on an empty cache, and a step's memory beside PyTorch's."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

from .memory import added_megabytes
from .running import ROOT, print_table
from .workloads import SCIENTIFIC, STANDARD, WORKLOADS


def _first_step(kind: str, size: int) -> float:
    import distnet as dn

    random = np.random.default_rng(0)
    steps = [np.tanh, np.sin, np.abs, lambda x: x * 0.9, lambda x: x + 0.1, lambda x: x - x.mean(1, keepdims=True)]

    class Long(dn.ParametricFunction):
        """A random chain, so that few of its loops are alike, or a recurrence."""

        def __init__(self) -> None:
            self.layers = [dn.Dense(16, 16) for _ in range(size // 10 if kind == "operations" else 1)]
            self.choices = random.integers(len(steps), size=(len(self.layers), 8))

        def compute(self, x: Any) -> Any:
            if kind == "scan":
                return dn.scan(lambda h, item: (np.tanh(self.layers[0](h) + item), None), x[:, 0], x)[0]
            for layer, choices in zip(self.layers, self.choices, strict=True):
                x = layer(x)
                for choice in choices:
                    x = steps[choice](x)
            return x

    x = random.standard_normal((8, size, 16) if kind == "scan" else (8, 16), np.float32)
    start = time.process_time()
    dn.Trainer(dn.Cost(Long(), dn.MSE()), dn.SGD()).step(x, np.zeros((8, 16)))
    return time.process_time() - start


def _added_megabytes(library: str, name: str) -> float:
    """What training adds to the peak of a process that holds the library, the model and the data."""
    if library == "torch":
        from .contenders.with_torch import prepare

        train = prepare(WORKLOADS[name], "float32", False)
    else:
        from .contenders.with_distnet import prepare

        train = prepare(WORKLOADS[name], progress=False)
    return added_megabytes(lambda: train(1))


def _in_new_process(*arguments: Any, **environment: str) -> float:
    command = [sys.executable, "-m", "benchmarks.compiling", "--one", json.dumps(arguments)]
    return float(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--only", choices=["time", "memory"])
    arguments = parser.parse_args()
    if arguments.one:
        return print((_first_step if isinstance(arguments.one[1], int) else _added_megabytes)(*arguments.one))
    rows = [["first step", "seconds of CPU"]]
    cases = [("operations", 500), ("operations", 2000), ("operations", 8000), ("scan", 100), ("scan", 100_000)]
    for kind, size in cases if arguments.only != "memory" else ():
        with tempfile.TemporaryDirectory() as cache:
            rows.append([f"{kind}: {size:,}", f"{_in_new_process(kind, size, DISTNET_CACHE=cache):.1f}"])
    print_table(rows)
    if arguments.only == "time":
        return None
    names = [*STANDARD, *SCIENTIFIC]
    for name in names:
        _in_new_process("distnet", name)  # fills the cache
    peaks = [
        [library, *(f"{_in_new_process(library, name):.0f}" for name in names)] for library in ("distnet", "torch")
    ]
    return print_table([["MB that training adds", *names], *peaks])


if __name__ == "__main__":
    main()
