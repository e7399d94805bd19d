"""Matrix products whose left operand is largely zeros, as ReLU and max pooling leave it.

One word marks a row's non-zero numbers in each block of 64. The row's sums stay in registers while
each marked number multiplies its row of a panel of the right operand. That takes a load for every
multiplication, which x86 cores can keep up from the first-level cache.
"""

import math
from typing import Any

import numpy as np

from .offsets import offsets
from .panels import Matrix, add_up, is_contiguous, packable, packer, partial_sums
from .runtime.arguments import FLOAT, INTEGER, Setting, setting
from .runtime.processor import IS_X86, VECTOR_BYTES, lanes_of
from .runtime.tape import empty, launch
from .runtime.tracing import (
    INDEX,
)
from .runtime.workspace import aligned_zeros
from .sparse_loops import DEPTH, MOST_ROWS, WIDEST, add_rows_code, mark, multiply, write_rows


def _slots(right: np.ndarray, out: np.ndarray, column_axes: int, finishes: bool) -> tuple[np.ndarray, int, int]:
    """For each vector of columns: its lanes in use, its first column, and that column's offset in both arrays.

    Also both arrays' strides between a vector's lanes: 1, or any where the array can be transposed by squares.
    """
    size, tables = lanes_of(out.dtype), [offsets(array, slice(-column_axes, None)) for array in (right, out)]
    gaps = np.diff(tables)
    strides = gaps[:, 0].tolist()
    length = 1 + int((gaps == gaps[:, :1]).all(0).argmin())  # of a run of evenly spaced columns
    can_transpose = (
        is_contiguous(right, -column_axes - 1),
        out.ndim == column_axes + 1 and is_contiguous(out, 0) and not finishes,
    )
    if any(stride != 1 and not can for stride, can in zip(strides, can_transpose, strict=True)):
        length = 1
    firsts = np.add.outer(np.arange(0, gaps.shape[1], length), np.arange(0, length, size)).ravel()
    firsts = np.append(firsts, 0)  # the last panel looks one ahead
    slots = np.stack([np.minimum(size, length - firsts % length), firsts, *(table[firsts] for table in tables)], 1)
    return (slots, strides[0], strides[1]) if length > 1 else (slots, 1, 1)


def cost(density: float, rows: int, depth: int, runs: int, run_length: int, dtype: np.dtype) -> float:
    """The time as a share of the dense product's, from cycles measured for one row of one block."""
    if not IS_X86 or VECTOR_BYTES < 32 or density >= 1 or min(rows, depth, run_length) == 0:
        return math.inf
    vectors = runs * -(-run_length // lanes_of(dtype))
    panels, length = -(-vectors // WIDEST), min(depth, DEPTH)
    multiplying = panels * (0.55 * density * length * max(8, vectors / panels + 1) + 25)
    copying = vectors * length * (4 / rows + 5 / depth) + 30
    return (multiplying + copying) / (0.55 * length * runs * run_length / lanes_of(dtype))


def sparse_product(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    column_axes: int = 1,
    overlapping_rows: int = 0,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: Setting = 0.0,
) -> np.ndarray:
    """`out = activation(left @ right + bias)`, for a matrix `left` and views with `column_axes` last axes.

    With `overlapping_rows` the result is added to `out`, whose rows may share memory in groups of that many.
    A zero times an infinity counts as zero.
    """
    if not left.dtype == right.dtype == out.dtype:
        raise ValueError(f"cannot multiply {left.dtype} by {right.dtype} into {out.dtype}")
    (rows, depth), size = left.shape, lanes_of(out.dtype)
    blocks = empty((-(-depth // DEPTH), rows, DEPTH), left.dtype)
    marks = empty(blocks.shape[:2], np.int64)
    launch(mark, packable(left), rows, depth, blocks, marks, work=blocks.size // 4)

    is_transposed = out.ndim == column_axes + 1 and out.strides[0] == out.itemsize
    is_plain_sum = bias is None and activation is None and not overlapping_rows
    whole = np.moveaxis(out, 0, -1) if is_transposed else out
    parts = partial_sums(whole, depth) if is_plain_sum else whole[None]
    target = np.moveaxis(parts, -1, 1) if is_transposed else parts
    slots, right_stride, out_stride = _slots(right, target[0], column_axes, finishes=not is_plain_sum)
    vectors = len(slots) - 1
    widest, block_rows = -(-vectors // -(-vectors // WIDEST)), -(-rows // (16 * -(-rows // MOST_ROWS))) * 16
    split_stride = target.strides[0] // target.itemsize
    dtype, how = out.dtype, "transposed" if out_stride != 1 else "added" if overlapping_rows else activation
    write = write_rows.code(how, dtype, INTEGER, INTEGER, INDEX, (dtype, INDEX, INTEGER), FLOAT)
    run, steps = right.shape[-column_axes - 1], offsets(right, slice(-column_axes))
    launch(
        multiply,
        (add_rows_code(dtype, widest), add_rows_code(dtype, vectors % widest or widest), write),
        (blocks, marks),
        Matrix(right, steps, right_stride, run, packer(dtype, right_stride)),
        (target, offsets(target, slice(1, -column_axes)), out_stride, split_stride, overlapping_rows),
        slots,
        (rows, depth, len(parts), vectors, widest, block_rows),
        (aligned_zeros((vectors * size,), out.dtype) if bias is None else bias, setting(slope)),
        work=(rows + 8) * vectors * depth // 4,
    )
    add_up(parts, whole)
    return out
