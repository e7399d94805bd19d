"""A single row times a matrix, which a solver that calls for each cell spends its time in.

Each weight is used once, so the speed is that of the cache, which is best read from end to end. The sums have the
order of the tile's, and so its bits.
"""

from typing import Any

import numpy as np

from .runtime.arguments import Fixed, Setting, setting
from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES, lanes_of
from .runtime.tape import launch
from .runtime.tracing import INDEX, Pointer, Value, Variable, loop, minimum, share
from .vectors import broadcast, chunks, lanes, load, stack_array, store

_TOGETHER, _LISTED = 8, 1024  # rows of the matrix


@Kernel
def _multiply(task: Any, left: Any, right: Any, out: Pointer, columns: Value, skips_zeros: bool, finish: Any) -> None:
    (row, step, depth), (matrix, stride), (bias, activation, slope), size = left, right, finish, lanes(out)
    first, last = share(task, columns, LINE_BYTES // out.dtype.itemsize)
    listed = stack_array(INDEX, _LISTED)

    def add(start: Value, count: int) -> None:
        indices = (listed[start + k] if skips_zeros else start + k for k in range(count))
        terms = [(row[index * step].splat(size), matrix + index * stride) for index in indices]
        for at, mask in chunks(first, last, size):
            total = load(out, at, mask)
            for number, weights in terms:
                total = number.intrinsic("fmuladd", load(weights, at, mask), total)
            store(out, at, total, mask)

    def add_all(count: Value) -> None:
        for place in loop(0, count & -_TOGETHER, _TOGETHER):
            add(place, _TOGETHER)
        for place in loop(count & -_TOGETHER, count):
            add(place, 1)

    for at, mask in chunks(first, last, size):
        store(out, at, broadcast(out, 0) if bias is None else load(bias, at, mask), mask)
    if skips_zeros:
        for start in loop(0, depth, _LISTED):
            count = Variable(0)
            for index in loop(start, minimum(depth, start + _LISTED)):
                listed[count.value] = index
                count.value += row[index * step] != 0
            add_all(count.value)
    else:
        add_all(depth)
    for at, mask in chunks(first, last, size) if activation else ():
        store(out, at, activation(load(out, at, mask), broadcast(out, slope[0])), mask)


def row_product(
    row: np.ndarray,
    matrix: np.ndarray,
    out: np.ndarray,
    skips_zeros: bool = False,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: Setting = 0.0,
) -> None:
    """`out = activation(row @ matrix + bias)`, where the rows of `matrix` and `out` are contiguous."""
    left, right = (row, row.strides[-1] // row.itemsize, len(matrix)), (matrix, matrix.strides[0] // matrix.itemsize)
    finish, work = (bias, activation, setting(slope)), 4 * matrix.size // lanes_of(matrix.dtype)
    launch(_multiply, left, right, out, out.size, Fixed(skips_zeros), finish, work=work)
