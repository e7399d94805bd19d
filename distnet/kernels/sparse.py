"""Matrix products whose left operand is largely zeros, as ReLU and max pooling leave it.

One word marks a row's non-zero numbers in each block of 64. The row's sums stay in registers while
each marked number multiplies its row of a panel of the right operand. That takes a load for every
multiplication, which x86 cores can keep up from the first-level cache.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from .offsets import offsets
from .panels import Matrix, add_up, is_contiguous, own_block, packable, packer, partial_sums, transpose_square
from .runtime.arguments import FLOAT, INTEGER, Fixed, Setting, setting
from .runtime.cache import Code
from .runtime.launch import Kernel
from .runtime.processor import IS_X86, LINE_BYTES, VECTOR_BYTES, lanes_of
from .runtime.tape import empty, launch
from .runtime.tracing import (
    INDEX,
    Pointer,
    Value,
    Variable,
    builder,
    constant,
    invoke,
    loop,
    otherwise,
    quotient,
    repeat_while,
    set_bits,
    share,
    when,
)
from .runtime.workspace import aligned_zeros
from .vectors import (
    broadcast,
    lanes,
    load,
    maximum,
    minimum,
    prefetch,
    prefetch_to_write,
    stack_array,
    store,
    where,
    whole_or_masked,
)

_DEPTH, _WIDEST, _MOST_ROWS, _GROUP = 64, 8, 512, 16


def _non_zeros(row: Pointer, count: Value | None) -> Value:
    size, word = lanes(row), constant(0)
    for at in range(0, _DEPTH, size):
        marks = builder().bitcast((load(row, at, None if count is None else count - at) != 0).ir, ir.IntType(size))
        word |= Value(builder().zext(marks, word.ir.type), INDEX) << at
    return word


@Kernel
def _mark(task: Any, left: Matrix, rows: Value, depth: Value, blocks: Pointer, marks: Pointer) -> None:
    """Copy `left` into `blocks[block, row]`, and mark its non-zero numbers in `marks[block, row]`."""
    groups, count, by_row = (rows + 15) // 16, (depth + _DEPTH - 1) // _DEPTH, left.column_stride == 1
    inner_count = where(by_row, count, groups)  # in the order of the operand's memory
    for item in loop(*share(task, groups * count)):
        outer = quotient(item, inner_count)
        inner = item - outer * inner_count
        group, block = where(by_row, (outer, inner), (inner, outer))
        top, bottom, length = 16 * group, minimum(rows, 16 * group + 16), minimum(depth - block * _DEPTH, _DEPTH)
        left.pack(blocks + (block * rows + top) * _DEPTH, _DEPTH, block * _DEPTH, length, top, bottom)
        for rest in whole_or_masked(length, _DEPTH):
            for row in loop(block * rows + top, block * rows + bottom):
                marks[row] = _non_zeros(blocks + row * _DEPTH, None if rest is None else length)


@Kernel
def _add_rows(_task: Any, vectors: int, left: Any, panel: Pointer, start: Any, sums: Pointer, ahead: Any) -> None:
    """`sums = start + left @ panel`, while fetching the lines that the next panel is packed from."""
    (blocks, marks, rows), (start_base, start_stride) = left, start
    ahead_base, rows_ahead, row_stride, half_stride = ahead
    size, line = lanes(panel), LINE_BYTES // panel.dtype.itemsize
    for row in loop(0, rows):
        with when(row < rows_ahead):
            for index in range(_WIDEST * size // line):
                prefetch(ahead_base + row * row_stride + index // 4 * half_stride, index % 4 * line, locality=2)
        numbers, source, target = blocks + row * _DEPTH, start_base + row * start_stride, sums + row * (vectors * size)
        for at in range(0, _DEPTH, line):
            prefetch(numbers, 4 * _DEPTH + at)
        totals = [Variable(load(source, v * size)) for v in range(vectors)]
        for step in set_bits(marks[row]):
            number, across = numbers[step].splat(size), panel + step * (vectors * size)
            for v, total in enumerate(totals):
                total.value = number.intrinsic("fmuladd", load(across, v * size), total.value)
        for v, total in enumerate(totals):
            store(target, v * size, total.value)


def _add_rows_code(dtype: np.dtype, vectors: int) -> Code:
    ahead = dtype, INTEGER, INTEGER, INTEGER
    return _add_rows.code(Fixed(vectors), (dtype, INDEX, INTEGER), dtype, (dtype, INTEGER), dtype, ahead)


def _claim(rows: Value, vectors: Value, slots: Pointer, out: Any) -> None:
    base, out_rows, column_stride = out
    for v in loop(0, vectors):
        first = base + slots[4 * v + 3]
        with when(column_stride == 1):
            for row in loop(0, rows):
                prefetch_to_write(first, out_rows[row])
        with otherwise():
            top = first + out_rows[0]
            for column in loop(0, slots[4 * v]):
                prefetch_to_write(top, column * column_stride)


@Kernel
def _write(
    _task: Any, how: Any, sums: Pointer, rows: Value, vectors: Value, slots: Pointer, out: Any, slope: Value
) -> None:
    """`how` is "transposed", "added", an activation or None."""
    (base, out_rows, column_stride), size = out, lanes(sums)
    for row in loop(0, rows, size if how == "transposed" else 1):
        first = base + out_rows[row]
        for v in loop(0, vectors):
            count, source, target = slots[4 * v], sums + (row * vectors + v) * size, first + slots[4 * v + 3]
            if how == "transposed":
                transpose_square(source, vectors * size, rows - row, count, target, column_stride, rows - row)
            elif how == "added":
                for mask in whole_or_masked(count, size):
                    store(target, 0, load(target, 0, mask) + load(source, 0), mask)
            else:
                store(target, 0, how(load(source, 0), broadcast(base, slope)) if how else load(source, 0), count)


def _pack_slots(panel: Pointer, right: Matrix, slots: Pointer, vectors: Value, start: Value, stop: Value) -> None:
    """Neighbours in memory are packed together."""
    size, v = lanes(panel), Variable(0)

    def continues() -> Value:  # there is always a slot after the last
        follows = slots[4 * v.value + 2] == slots[4 * v.value - 2] + size * right.column_stride
        return (v.value < vectors) & follows

    for _ in repeat_while(lambda: v.value < vectors):
        begun = v.value
        v.value += 1
        for _ in repeat_while(continues):
            v.value += 1
        columns = (v.value - 1 - begun) * size + slots[4 * v.value - 4]
        source = right._replace(base=right.base + slots[4 * begun + 2])
        source.pack(panel + begun * size, vectors * size, 0, columns, start, stop)


@Kernel
def _multiply(
    task: Any, codes: Any, left: Any, right: Matrix, out: Any, slots: Pointer, sizes: Any, finish: Any
) -> None:
    (add_widest, add_rest, write), (blocks, marks), (bias, slope) = codes, left, finish
    out_base, out_rows, out_stride, split_stride, together = out
    rows, depth, splits, slot_count, widest, block_rows = sizes
    size, steps, column_stride, slope = lanes(out_base), right.steps, right.column_stride, slope[0].astype(np.float64)
    panel, biases, sums, finished = (
        stack_array(out_base.dtype, n * _WIDEST * size) for n in (_DEPTH, 1, _MOST_ROWS, _GROUP)
    )
    columns, by_split = where(together != 0, 1, slot_count * size), splits > 1
    (top, bottom), edges = own_block(where(by_split, (0, 1), task), rows, maximum(together, 16), columns, widest * size)
    leftmost, rightmost = where(together != 0, (0, slot_count), (edges[0] // size, edges[1] // size))
    strides = where(column_stride == 1, (steps[1] - steps[0], 4 * size), (2 * column_stride, column_stride))

    def multiply_block(target: Pointer, row: Value, count: Value, own: Pointer, vectors: Value, span: Any) -> None:
        (first, last), stride, add_rows = span, vectors * size, where(vectors == widest, add_widest, add_rest)
        for v in loop(0, vectors):
            store(biases, v * size, load(bias, own[4 * v + 1], own[4 * v]))
        for start in loop(first, last, _DEPTH):
            stop, at = minimum(start + _DEPTH, last), start // _DEPTH * rows + row
            _pack_slots(panel, right, own, vectors, start, stop)
            coming = right.base + where(stop < last, steps[stop] + own[2], steps[first] + own[4 * vectors + 2])
            # After the last block, a few rows at a time go to the output while they are in the cache.
            group = where(stop < last, count, _GROUP)
            for done in loop(0, count, group):
                height, result = minimum(group, count - done), (target, out_rows + (row + done), out_stride)
                with when(stop == last):
                    _claim(height, vectors, own, result)
                marked = blocks + (at + done) * _DEPTH, marks + (at + done), height
                begin = where(start == first, (biases, 0), (sums + done * stride, stride))
                ahead = coming + done * strides[0], _DEPTH - done, *strides
                invoke(add_rows, marked, panel, begin, where(stop < last, sums, finished), ahead)
                with when(stop == last):
                    invoke(write, finished, height, vectors, own, result, slope)

    for split in loop(*share(where(by_split, task, (0, 1)), splits)):
        span, target = share((split, splits), depth, _DEPTH), out_base + split * split_stride
        for aligned in loop(quotient(top, block_rows) * block_rows, bottom, block_rows):
            row = maximum(aligned, top)
            count = minimum(aligned + block_rows, bottom) - row
            for slot in loop(leftmost, rightmost, widest):
                multiply_block(target, row, count, slots + 4 * slot, minimum(widest, rightmost - slot), span)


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
    slope: Setting = 0.0,
) -> np.ndarray:
    """`out = activation(left @ right + bias)`, for a matrix `left` and views with `column_axes` last axes.

    With `overlapping_rows` the result is added to `out`, whose rows may share memory in groups of that many.
    A zero times an infinity counts as zero.
    """
    if not left.dtype == right.dtype == out.dtype:
        raise ValueError(f"cannot multiply {left.dtype} by {right.dtype} into {out.dtype}")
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
    dtype, how = out.dtype, "transposed" if out_stride != 1 else "added" if overlapping_rows else activation
    write = _write.code(how, dtype, INTEGER, INTEGER, INDEX, (dtype, INDEX, INTEGER), FLOAT)
    run, steps = right.shape[-column_axes - 1], offsets(right, slice(-column_axes))
    launch(
        _multiply,
        (_add_rows_code(dtype, widest), _add_rows_code(dtype, vectors % widest or widest), write),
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
