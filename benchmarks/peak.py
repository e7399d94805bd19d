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


if __name__ == "__main__":
    numbers, times = np.random.default_rng(0).random(_SUMS * lanes_of(np.float32), np.float32), []
    run = _spin.bind(numbers, _STEPS)
    for _ in range(5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    print(f"{2 * numbers.size * _STEPS / min(times) / 1e9:.0f} GFLOP/s in float32, with {INSTRUCTIONS}")
