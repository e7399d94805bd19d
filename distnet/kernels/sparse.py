"""Matrix products whose left operand is largely zeros, as ReLU and max pooling leave it.

One word marks a row's non-zero numbers in each block of 64. The row's sums stay in registers while
each marked number multiplies its row of a panel of the right operand. That takes a load for every
multiplication, which x86 cores can keep up from the first-level cache.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from .activations import FUSABLE, activate
from .offsets import offsets
from .panels import add_up, is_contiguous, own_block, pack, packable, partial_sums, transpose_square
from .runtime.launch import NumbaKernel
from .runtime.processor import IS_X86, LINE_BYTES, VECTOR_BYTES, lanes_of
from .runtime.tape import empty, launch
from .runtime.threads import share
from .runtime.tracing import INDEX, Value, Variable, builder, inlined, loop, outline, set_bits, traced, when
from .runtime.workspace import aligned_zeros
from .vectors import broadcast, lanes, load, prefetch, prefetch_to_write, shifted, stack_array, store

_DEPTH, _WIDEST, _MOST_ROWS, _GROUP = 64, 8, 512, 16


@traced
def _non_zeros(row: Any, count: Any) -> Any:
    size, word = lanes_of(row.dtype), count * 0
    for at in range(0, _DEPTH, size):
        marks = builder().bitcast((load(row, at, count - at) != 0).ir, ir.IntType(size))
        word |= Value(builder().zext(marks, word.ir.type), INDEX) << at
    return word


@NumbaKernel
def _mark(task: Any, left: Any, rows: int, depth: int, blocks: Any, marks: Any) -> None:
    """Copy `left` into `blocks[block, row]`, and mark its non-zero numbers in `marks[block, row]`."""
    groups = (rows + 15) // 16
    count = (depth + _DEPTH - 1) // _DEPTH
    for item in range(*share(task, groups * count)):
        # In the order of the operand's memory.
        group, block = divmod(item, count) if left[2] == 1 else (item % groups, item // groups)
        top, bottom, length = 16 * group, min(rows, 16 * group + 16), min(_DEPTH, depth - block * _DEPTH)
        pack(shifted(blocks, (block * rows + top) * _DEPTH), _DEPTH, left, block * _DEPTH, length, top, bottom)
        for row in range(block * rows + top, block * rows + bottom):
            marks[row] = _non_zeros(shifted(blocks, row * _DEPTH), length)


def _emit_rows(vectors: int, *arguments: Any) -> None:
    blocks, marks, rows, panel, start, start_stride, sums, ahead, rows_ahead, row_stride, half_stride = arguments
    size, line = lanes_of(panel.dtype), LINE_BYTES // panel.dtype.itemsize
    for row in loop(0, rows):
        with when(row < rows_ahead):
            for index in range(_WIDEST * size // line):
                prefetch(ahead + row * row_stride + index // 4 * half_stride, index % 4 * line, locality=2)
        for at in range(0, _DEPTH, line):
            prefetch(blocks + row * _DEPTH, 4 * _DEPTH + at)
        totals = [Variable(load(start + row * start_stride, v * size)) for v in range(vectors)]
        for step in set_bits(marks[row]):
            number = (blocks + row * _DEPTH)[step].splat(size)
            for v, total in enumerate(totals):
                total.value = number.intrinsic("fmuladd", load(panel + step * (vectors * size), v * size), total.value)
        for v, total in enumerate(totals):
            store(sums + row * (vectors * size), v * size, total.value)


@traced
def _add_rows(vectors: Any, left: Any, panel: Any, start: Any, sums: Any, ahead: Any) -> None:
    """`sums = start + left @ panel`, while fetching the lines that the next panel is packed from."""
    for width in range(1, _WIDEST + 1):
        with when(vectors == width):
            outline(partial(_emit_rows, width), *left, panel, *start, sums, *ahead)


@traced
def _scratch(like: Any) -> Any:
    return tuple(
        stack_array(like.dtype, rows * _WIDEST * lanes_of(like.dtype)) for rows in (_DEPTH, 1, _MOST_ROWS, _GROUP)
    )


@inlined
def _claim(rows: int, vectors: int, slots: Any, out: Any) -> None:
    base, out_rows, column_stride = out
    for v in range(vectors):
        for index in range(rows if column_stride == 1 else slots[4 * v]):
            offset = out_rows[index] if column_stride == 1 else out_rows[0] + index * column_stride
            prefetch_to_write(base, slots[4 * v + 3] + offset)


@inlined
def _write(sums: Any, rows: int, vectors: int, slots: Any, out: Any, overlaps: int, finish: Any) -> None:
    base, out_rows, column_stride = out
    _, activation, slope = finish
    size = lanes(base)
    for row in range(0, rows, 1 if column_stride == 1 else size):
        for v in range(vectors):
            count, source = slots[4 * v], shifted(sums, (row * vectors + v) * size)
            target = shifted(base, out_rows[row] + slots[4 * v + 3])
            if column_stride != 1:
                transpose_square(source, vectors * size, rows - row, count, target, column_stride, rows - row)
            elif overlaps:
                store(target, 0, load(target, 0, count) + load(source, 0), count)
            else:
                store(target, 0, activate(activation, load(source, 0), broadcast(base, slope)), count)


@NumbaKernel
def _multiply(task: Any, left: Any, right: Any, out: Any, slots: Any, sizes: Any, finish: Any) -> None:
    blocks, marks = left
    right_base, steps, column_stride, run = right
    out_base, out_rows, out_stride, split_stride, together = out
    rows, depth, splits, slot_count, widest, block_rows = sizes
    size = lanes(out_base)
    panel, biases, sums, finished = _scratch(out_base)
    grid = own_block(
        task if splits == 1 else (0, 1), rows, max(together, 16), 1 if together else slot_count * size, widest * size
    )
    top, bottom = grid[0]
    leftmost, rightmost = (0, slot_count) if together else (grid[1][0] // size, grid[1][1] // size)
    strides = (steps[1] - steps[0], 4 * size) if column_stride == 1 else (2 * column_stride, column_stride)

    for split in range(*share(task if splits > 1 else (0, 1), splits)):
        first, last = share((split, splits), depth, _DEPTH)
        for aligned in range(top - top % block_rows, bottom, block_rows):
            row = max(aligned, top)
            count = min(aligned + block_rows, bottom) - row
            for slot in range(leftmost, rightmost, widest):
                own, vectors = shifted(slots, 4 * slot), min(widest, rightmost - slot)
                for v in range(vectors):
                    store(biases, v * size, load(finish[0], own[4 * v + 1], own[4 * v]))
                for start in range(first, last, _DEPTH):
                    stop = min(start + _DEPTH, last)
                    v = 0
                    while v < vectors:  # neighbours in memory are packed together
                        begun, source = v, (shifted(right_base, own[4 * v + 2]), steps, column_stride, run)
                        v += 1
                        while v < vectors and own[4 * v + 2] == own[4 * v - 2] + size * column_stride:
                            v += 1
                        columns = (v - 1 - begun) * size + own[4 * v - 4]
                        pack(shifted(panel, begun * size), vectors * size, source, 0, columns, start, stop)
                    coming = steps[stop] + own[2] if stop < last else steps[first] + own[4 * vectors + 2]
                    at, stride = start // _DEPTH * rows + row, vectors * size
                    # After the last block, a few rows at a time go to the output while they are in the cache.
                    group = count if stop < last else _GROUP
                    for done in range(0, count, group):
                        height = min(group, count - done)
                        target = shifted(out_base, split * split_stride), shifted(out_rows, row + done), out_stride
                        if stop == last:
                            _claim(height, vectors, own, target)
                        marked = shifted(blocks, (at + done) * _DEPTH), shifted(marks, at + done), height
                        begin = (biases, 0) if start == first else (shifted(sums, done * stride), stride)
                        ahead = shifted(right_base, coming + done * strides[0]), _DEPTH - done, *strides
                        _add_rows(vectors, marked, panel, begin, sums if stop < last else finished, ahead)
                        if stop == last:
                            _write(finished, height, vectors, own, target, together, finish)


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
    panels, length = -(-vectors // _WIDEST), min(depth, _DEPTH)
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
    slope: float = 0.0,
) -> np.ndarray:
    """`out = activation(left @ right + bias)`, for a matrix `left` and views with `column_axes` last axes.

    With `overlapping_rows` the result is added to `out`, whose rows may share memory in groups of that many.
    A zero times an infinity counts as zero.
    """
    (rows, depth), size = left.shape, lanes_of(out.dtype)
    blocks = empty((-(-depth // _DEPTH), rows, _DEPTH), left.dtype)
    marks = empty(blocks.shape[:2], np.int64)
    launch(_mark, packable(left), rows, depth, blocks, marks, work=blocks.size // 4)

    is_transposed = out.ndim == column_axes + 1 and out.strides[0] == out.itemsize
    is_plain_sum = bias is None and activation is None and not overlapping_rows
    whole = np.moveaxis(out, 0, -1) if is_transposed else out
    parts = partial_sums(whole, depth) if is_plain_sum else whole[None]
    target = np.moveaxis(parts, -1, 1) if is_transposed else parts
    slots, right_stride, out_stride = _slots(right, target[0], column_axes, finishes=not is_plain_sum)
    vectors = len(slots) - 1
    widest, block_rows = -(-vectors // -(-vectors // _WIDEST)), -(-rows // (16 * -(-rows // _MOST_ROWS))) * 16
    split_stride = target.strides[0] // target.itemsize
    launch(
        _multiply,
        (blocks, marks),
        (right, offsets(right, slice(-column_axes)), right_stride, right.shape[-column_axes - 1]),
        (target, offsets(target, slice(1, -column_axes)), out_stride, split_stride, overlapping_rows),
        slots,
        (rows, depth, len(parts), vectors, widest, block_rows),
        (aligned_zeros((vectors * size,), out.dtype) if bias is None else bias, FUSABLE.index(activation), slope),
        work=(rows + 8) * vectors * depth // 4,
    )
    add_up(parts, whole)
    return out
