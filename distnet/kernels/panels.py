"""What the dense and the sparse product share: copying an operand into panels, and dividing the work."""

from typing import Any, NamedTuple

import numpy as np

from .elementwise import Summed, add, assign, converted, update
from .offsets import offsets
from .runtime.arguments import INTEGER
from .runtime.cache import Code
from .runtime.launch import Kernel
from .runtime.tape import empty
from .runtime.tracing import (
    INDEX,
    Pointer,
    Value,
    Variable,
    constant,
    invoke,
    loop,
    otherwise,
    quotient,
    repeat_while,
    share,
    when,
)
from .vectors import Count, chunks, lane_numbers, lanes, load, minimum, stack_array, store, transpose

SPLIT_DEPTH, _MOST_SPLITS, _SPLIT_OUTPUT = 2048, 32, 1 << 16


def transpose_square(
    source: Pointer, stride: Value, rows: Value, count: Value, target: Pointer, target_stride: Value, room: Count
) -> None:
    """Write `count` numbers from each of `rows` rows as columns. Neither counts beyond one vector.

    The last row is repeated up to `room` columns, so that no unset number, perhaps a slow denormal, is multiplied.
    """
    size = lanes(source)
    with when((rows >= size) & (count >= size)):
        for row, vector in enumerate(transpose([load(source, row * stride) for row in range(size)])):
            store(target, row * target_stride, vector)
    with otherwise():
        mask = lane_numbers(size) < minimum(count, size)
        vectors = [load(source, minimum(constant(row), rows - 1) * stride, mask) for row in range(size)]
        square = stack_array(source.dtype, size * size)
        for row, vector in enumerate(transpose(vectors)):
            store(square, row * size, vector)
        for line in loop(0, minimum(count, size)):
            store(target, line * target_stride, load(square, line * size), room)


class Matrix(NamedTuple):
    """An operand as `pack` reads it, before a launch and inside the kernel."""

    base: Any
    steps: Any  # each row's offset
    column_stride: Any
    run: Any  # how many rows in turn are neighbours in memory, if the columns are not
    packer: Any

    def pack(self, panel: Pointer, width: Any, column: Any, columns: Value, start: Value, stop: Value) -> None:
        """Copy `self[start:stop, column:column + columns]` into rows of `width` elements."""
        source = self.base + column * self.column_stride, self.steps, self.column_stride, self.run
        invoke(self.packer, panel, width, source, columns, (start, stop))


@Kernel
def _pack_rows(_task: Any, panel: Pointer, width: Value, source: Any, columns: Value, rows: Any) -> None:
    base, steps, *_ = source
    for step in loop(*rows):
        row, target = base + steps[step], panel + (step - rows[0]) * width
        for at, count in chunks(0, columns, lanes(base)):
            store(target, at, load(row, at, count))


@Kernel
def _pack_columns(_task: Any, panel: Pointer, width: Value, source: Any, columns: Value, rows: Any) -> None:
    (base, steps, column_stride, run), (start, stop) = source, rows
    step, size = Variable(start), lanes(base)
    for _ in repeat_while(lambda: step.value < stop):
        first, target = base + steps[step.value], panel + (step.value - start) * width
        count = minimum(minimum(stop, (quotient(step.value, run) + 1) * run) - step.value, size)
        for at in loop(0, columns, size):
            transpose_square(first + at * column_stride, column_stride, columns - at, count, target + at, width, None)
        step.value += count


def packer(dtype: np.dtype, column_stride: int) -> Code:
    kernel = _pack_rows if column_stride == 1 else _pack_columns
    return kernel.code(dtype, INTEGER, (dtype, INDEX, INTEGER, INTEGER), INTEGER, (INTEGER, INTEGER))


def is_contiguous(array: np.ndarray, axis: int) -> bool:
    return array.shape[axis] == 1 or array.strides[axis] == array.itemsize


def packable(array: np.ndarray, batch_axes: int = 0) -> Matrix:
    """The last axis gives the columns, and all others but the first `batch_axes` the rows."""
    if not is_contiguous(array, -1) and not is_contiguous(array, -2):
        array = converted(array, array.dtype)
    stride = 1 if is_contiguous(array, -1) else array.strides[-1] // array.itemsize
    return Matrix(array, offsets(array, slice(batch_axes, -1)), stride, array.shape[-2], packer(array.dtype, stride))


def own_block(task: Any, rows: Value, row_multiple: Any, columns: Value, panel_width: Any) -> Any:
    """Cut the output into a grid of one block for each task, as near to square as can be."""
    (part, parts), best = task, Variable(1)

    def perimeter(across: Value) -> Value:
        return rows * across / parts + columns / across

    for across in loop(2, minimum(parts, quotient(columns + panel_width - 1, panel_width)) + 1):
        with when((quotient(parts, across) * across == parts) & (perimeter(across) < perimeter(best.value))):
            best.value = across
    row = quotient(part, best.value)
    own_rows = share((row, quotient(parts, best.value)), rows, row_multiple)
    return own_rows, share((part - row * best.value, best.value), columns, panel_width)


def partial_sums(out: np.ndarray, depth: int) -> np.ndarray:
    """`out[None]`, or room for the parts of a long sum with a small result.

    It is cut by its shape alone, so threads never change the rounding.
    """
    splits = min(depth // SPLIT_DEPTH, _MOST_SPLITS) if out.size <= _SPLIT_OUTPUT else 1
    return empty((splits, *out.shape), out.dtype) if splits > 1 else out[None]


def add_up(parts: np.ndarray, out: np.ndarray, accumulate: bool = False) -> np.ndarray:
    if len(parts) > 1 and accumulate:
        update(add, (out,), out, Summed(parts))
    elif len(parts) > 1:
        assign(out, Summed(parts))
    return out
