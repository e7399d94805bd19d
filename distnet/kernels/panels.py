"""What the dense and the sparse product share: copying an operand into panels, and dividing the work."""

from typing import Any

import numpy as np

from .elementwise import Summed, assign, converted
from .offsets import offsets
from .runtime.processor import lanes_of
from .runtime.tape import empty
from .runtime.threads import share
from .runtime.tracing import constant, inlined, traced, when
from .vectors import lanes, load, minimum, shifted, store, transpose

_SPLIT_DEPTH, _MOST_SPLITS, _SPLIT_OUTPUT = 2048, 32, 1 << 16


@traced
def transpose_square(
    source: Any, stride: Any, rows: Any, count: Any, target: Any, target_stride: Any, room: Any
) -> None:
    """Write `count` numbers from each of `rows` rows as columns. Neither counts beyond one vector.

    The last row is repeated up to `room` columns, so that no unset number, perhaps a slow denormal, is multiplied.
    """
    size = lanes_of(source.dtype)
    with when((rows >= size) & (count >= size)):
        for row, vector in enumerate(transpose([load(source, row * stride) for row in range(size)])):
            store(target, row * target_stride, vector)
    with when((rows < size) | (count < size)):
        vectors = [load(source, minimum(constant(row), rows - 1) * stride, count) for row in range(size)]
        for row, vector in enumerate(transpose(vectors)):
            with when(count > row):
                store(target, row * target_stride, vector, room)


@inlined
def pack(panel: Any, width: int, matrix: Any, column: int, columns: int, start: int, stop: int) -> None:
    """Copy `matrix[start:stop, column:column + columns]` into rows of `width` elements."""
    base, steps, column_stride, run = matrix
    size = lanes(base)
    step = start
    while step < stop:
        source = shifted(base, steps[step] + column * column_stride)
        target = shifted(panel, (step - start) * width)
        at = 0
        if column_stride == 1:
            while at < columns:
                store(target, at, load(source, at, columns - at))
                at += size
            step += 1
        else:
            count = min(size, stop - step, run - step % run)
            while at < columns:
                square = shifted(source, at * column_stride)
                transpose_square(square, column_stride, columns - at, count, shifted(target, at), width, size)
                at += size
            step += count


def is_contiguous(array: np.ndarray, axis: int) -> bool:
    return array.shape[axis] == 1 or array.strides[axis] == array.itemsize


def packable(array: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The `matrix` that `pack` reads: the last axis gives its columns, and all others its rows."""
    if not is_contiguous(array, -1) and not is_contiguous(array, -2):
        array = converted(array, array.dtype)
    column_stride = 1 if is_contiguous(array, -1) else array.strides[-1] // array.itemsize
    return array, offsets(array, slice(-1)), column_stride, array.shape[-2]


@inlined
def own_block(task: Any, rows: int, row_multiple: int, columns: int, panel_width: int) -> Any:
    """Cut the output into a grid of one block for each task, as near to square as can be."""
    part, parts = task
    best = 1
    for across in range(2, min(parts, (columns + panel_width - 1) // panel_width) + 1):
        if parts % across == 0 and rows * across / parts + columns / across < rows * best / parts + columns / best:
            best = across
    return share((part // best, parts // best), rows, row_multiple), share((part % best, best), columns, panel_width)


def partial_sums(out: np.ndarray, depth: int) -> np.ndarray:
    """`out[None]`, or room for the parts of a long sum with a small result.

    It is cut by its shape alone, so threads never change the rounding.
    """
    splits = min(depth // _SPLIT_DEPTH, _MOST_SPLITS) if out.size <= _SPLIT_OUTPUT else 1
    return empty((splits, *out.shape), out.dtype) if splits > 1 else out[None]


def add_up(parts: np.ndarray, out: np.ndarray) -> np.ndarray:
    return assign(out, Summed(parts)) if len(parts) > 1 else out
