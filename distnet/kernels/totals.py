"""Sums over a whole array, in float64 and in an order that no thread count changes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .elementwise import formula
from .runtime.arguments import Setting, setting
from .runtime.launch import Kernel
from .runtime.tape import empty, launch
from .runtime.tracing import Pointer, Value, Variable, loop, minimum, share, where
from .vectors import broadcast, chunks, lanes, load_as, sum_lanes

_CHUNK = 1 << 14


@formula
def square(x: Any) -> Any:
    return x * x


@Kernel
def _sum_chunks(task: Any, function: Any, x: Pointer, size: Value, sums: Pointer) -> None:
    step = lanes(sums)
    for chunk in loop(*share(task, (size + _CHUNK - 1) // _CHUNK)):
        stop = minimum(size, (chunk + 1) * _CHUNK)
        whole = stop - stop % (4 * step)
        # Four running sums hide the latency of addition.
        first, second, third, fourth = running = [Variable(broadcast(sums, 0)) for _ in range(4)]
        for at in loop(chunk * _CHUNK, whole, 4 * step):
            for index, each in enumerate(running):
                each.value += function(load_as(sums, x + at, index * step, None))
        for at, count in chunks(whole, stop, step):
            first.value += function(load_as(sums, x, at, count))
        sums[chunk] = sum_lanes(first.value + second.value + third.value + fourth.value)


@Kernel
def _add_up(_task: Any, sums: Pointer, count: Value, scale: Pointer, out: Pointer, accumulate: Value) -> None:
    result = Variable(0.0)
    for index in loop(0, count):
        result.value += sums[index]
    out[0] = result.value * scale[0] + where(accumulate != 0, out[0], 0)


def total(
    function: Callable[[Any], Any], x: np.ndarray, out: np.ndarray, scale: Setting = 1.0, accumulate: bool = False
) -> np.ndarray:
    """`out[0] = scale * function(x).sum()` for contiguous `x` and a formula that keeps 0 at 0."""
    sums = empty((-(-x.size // _CHUNK),), np.float64)
    launch(_sum_chunks, function, x, x.size, sums, work=x.size // 8)
    launch(_add_up, sums, len(sums), setting(scale), out, accumulate)
    return out
