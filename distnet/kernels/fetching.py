"""Fetch what a loop's next turn will read while this turn's products multiply, which leaves the memory idle."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES
from .runtime.tape import empty, launch
from .runtime.tracing import INDEX, Pointer, Value, loop, minimum, when
from .vectors import prefetch

# A stack: the number of runs, and then each one's next address and its end.
NOTHING = np.zeros(1, np.int64)
_LEAST_BYTES = 1 << 19  # of a whole array; less is in the cache already


@Kernel
def _push(_task: Any, stack: Pointer, count: Value, first: Pointer, distance: Value, size: Value) -> None:
    stack[0], stack[2 * count - 1], stack[2 * count] = count, first.address + distance, first.address + distance + size


def announce(moving: Sequence[tuple[np.ndarray, int]], turns: int) -> np.ndarray:
    """At the start of a turn, with its views and their strides in bytes. Returns the stack for `fetch`."""
    runs = [
        (view, stride) for view, stride in moving if view.flags.c_contiguous and turns * view.nbytes >= _LEAST_BYTES
    ]
    stack = empty((1 + 2 * len(runs),), np.int64) if runs else NOTHING
    for count, (view, stride) in enumerate(reversed(runs), 1):
        launch(_push, stack, count, view, stride, view.nbytes)
    return stack


def fetch(stack: Pointer, lines: Value) -> None:
    count = stack[0]
    with when(count > 0):
        first, end = stack[2 * count - 1], stack[2 * count]
        stack[2 * count - 1] = stop = minimum(first + lines * LINE_BYTES, end)
        stack[0] = count - (stop == end).astype(INDEX)
        for address in loop(first, stop, LINE_BYTES):
            prefetch(Pointer.at(address, INDEX), 0, locality=2)
