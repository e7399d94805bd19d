"""Sums over a whole array, in float64 and in an order that no thread count changes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .elementwise import formula
from .runtime.launch import NumbaKernel
from .runtime.tape import empty, launch
from .runtime.threads import share
from .vectors import broadcast, lanes, load_as, sum_lanes

_CHUNK = 1 << 14


@formula
def square(x: Any) -> Any:
    return x * x


@NumbaKernel
def _sum_chunks(task: Any, function: Any, x: Any, size: int, sums: Any) -> None:
    step = lanes(sums)
    for chunk in range(*share(task, (size + _CHUNK - 1) // _CHUNK)):
        at, stop = chunk * _CHUNK, min(size, (chunk + 1) * _CHUNK)
        # Four running sums hide the latency of addition.
        first = second = third = fourth = broadcast(sums, 0.0)
        while at + 4 * step <= stop:
            first += function(load_as(sums, x, at, None))
            second += function(load_as(sums, x, at + step, None))
            third += function(load_as(sums, x, at + 2 * step, None))
            fourth += function(load_as(sums, x, at + 3 * step, None))
            at += 4 * step
        while at < stop:
            first += function(load_as(sums, x, at, stop - at))
            at += step
        sums[chunk] = sum_lanes(first + second + third + fourth)


@NumbaKernel
def _add_up(_task: Any, sums: Any, count: int, scale: float, out: Any, accumulate: int) -> None:
    result = 0.0
    for index in range(count):
        result += sums[index]
    out[0] = result * scale + (out[0] if accumulate else 0.0)


def total(
    function: Callable[[Any], Any], x: np.ndarray, out: np.ndarray, scale: float = 1.0, accumulate: bool = False
) -> np.ndarray:
    """`out[0] = scale * function(x).sum()` for contiguous `x` and a formula that keeps 0 at 0."""
    sums = empty((-(-x.size // _CHUNK),), np.float64)
    launch(_sum_chunks, function, x, x.size, sums, work=x.size // 8)
    launch(_add_up, sums, len(sums), float(scale), out, accumulate)
    return out
