"""One core's limit in GFLOP/s: multiply-adds on registers alone, through distnet's own compiler."""

import time
from typing import Any

import numpy as np

from distnet.kernels.runtime.launch import Kernel
from distnet.kernels.runtime.processor import INSTRUCTIONS, lanes_of
from distnet.kernels.runtime.tracing import Variable, loop
from distnet.kernels.vectors import load, store

_SUMS, _STEPS = 12, 50_000_000  # enough independent sums to hide the latency


@Kernel
def _spin(_task: Any, numbers: Any, steps: Any) -> None:
    size = lanes_of(numbers.dtype)
    factor, sums = load(numbers, 0), [Variable(load(numbers, index * size)) for index in range(_SUMS)]
    for _ in loop(0, steps):
        for total in sums:
            total.value = factor.intrinsic("fmuladd", factor, total.value)
    for index, total in enumerate(sums):
        store(numbers, index * size, total.value)


def measure(steps: int = _STEPS, repeats: int = 5) -> float:
    numbers, times = np.random.default_rng(0).random(_SUMS * lanes_of(np.float32), np.float32), []
    run = _spin.bind(numbers, steps)
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 2 * numbers.size * steps / min(times) / 1e9


if __name__ == "__main__":
    print(f"{measure():.0f} GFLOP/s in float32, with {INSTRUCTIONS}")
