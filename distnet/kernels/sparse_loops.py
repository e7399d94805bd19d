"""The loops of a sparse product: marking the left operand, adding up its rows, and writing them out."""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir

from .panels import Matrix, own_block, transpose_square
from .runtime.arguments import INTEGER, Fixed
from .runtime.cache import Code
from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES, VECTOR_BYTES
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

DEPTH, MOST_ROWS, _GROUP = 64, 512, 16
WIDEST = 8 if VECTOR_BYTES == 64 else 12  # vectors of a panel, which must stay in the first-level cache


def _non_zeros(row: Pointer, count: Value | None) -> Value:
    size, word = lanes(row), constant(0)
    for at in range(0, DEPTH, size):
        marks = builder().bitcast((load(row, at, None if count is None else count - at) != 0).ir, ir.IntType(size))
        word |= Value(builder().zext(marks, word.ir.type), INDEX) << at
    return word


@Kernel
def mark(task: Any, left: Matrix, rows: Value, depth: Value, blocks: Pointer, marks: Pointer) -> None:
    """Copy `left` into `blocks[block, row]`, and mark its non-zero numbers in `marks[block, row]`."""
    groups, count, by_row = (rows + 15) // 16, (depth + DEPTH - 1) // DEPTH, left.column_stride == 1
    inner_count = where(by_row, count, groups)  # in the order of the operand's memory
    for item in loop(*share(task, groups * count)):
        outer = quotient(item, inner_count)
        inner = item - outer * inner_count
        group, block = where(by_row, (outer, inner), (inner, outer))
        top, bottom, length = 16 * group, minimum(rows, 16 * group + 16), minimum(depth - block * DEPTH, DEPTH)
        left.pack(blocks + (block * rows + top) * DEPTH, DEPTH, block * DEPTH, length, top, bottom)
        for rest in whole_or_masked(length, DEPTH):
            for row in loop(block * rows + top, block * rows + bottom):
                marks[row] = _non_zeros(blocks + row * DEPTH, None if rest is None else length)


@Kernel
def _add_rows(_task: Any, vectors: int, left: Any, panel: Pointer, start: Any, sums: Pointer, ahead: Any) -> None:
    """`sums = start + left @ panel`, while fetching the lines that the next panel is packed from."""
    (blocks, marks, rows), (start_base, start_stride) = left, start
    ahead_base, done, row_stride, column_stride = ahead
    size, line = lanes(panel), LINE_BYTES // panel.dtype.itemsize
    columns_a_row = -(-vectors * size // DEPTH)
    fetching_rows = where(column_stride == 1, DEPTH, -(-vectors * size // columns_a_row)) - done
    for row in loop(0, rows):
        with when(row < fetching_rows):
            with when(column_stride == 1):
                for at in range(0, vectors * size, line):
                    prefetch(ahead_base + (done + row) * row_stride, at, locality=2)
            with otherwise():
                for column, at in itertools.product(range(columns_a_row), range(0, DEPTH, line)):
                    prefetch(ahead_base + ((done + row) * columns_a_row + column) * column_stride, at, locality=2)
        numbers, source, target = blocks + row * DEPTH, start_base + row * start_stride, sums + row * (vectors * size)
        for at in range(0, DEPTH, line):
            prefetch(numbers, 4 * DEPTH + at)
        totals = [Variable(load(source, v * size)) for v in range(vectors)]
        for step in set_bits(marks[row]):
            number, across = numbers[step].splat(size), panel + step * (vectors * size)
            for v, total in enumerate(totals):
                total.value = number.intrinsic("fmuladd", load(across, v * size), total.value)
        for v, total in enumerate(totals):
            store(target, v * size, total.value)


def add_rows_code(dtype: np.dtype, vectors: int) -> Code:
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
def write_rows(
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
def multiply(
    task: Any, codes: Any, left: Any, right: Matrix, out: Any, slots: Pointer, sizes: Any, finish: Any
) -> None:
    (add_widest, add_rest, write), (blocks, marks), (bias, slope) = codes, left, finish
    out_base, out_rows, out_stride, split_stride, together = out
    rows, depth, splits, slot_count, widest, block_rows = sizes
    size, steps, column_stride, slope = lanes(out_base), right.steps, right.column_stride, slope[0].astype(np.float64)
    panel, biases, sums, finished = (
        stack_array(out_base.dtype, n * WIDEST * size) for n in (DEPTH, 1, MOST_ROWS, _GROUP)
    )
    columns, by_split = where(together != 0, 1, slot_count * size), splits > 1
    (top, bottom), edges = own_block(where(by_split, (0, 1), task), rows, maximum(together, 16), columns, widest * size)
    leftmost, rightmost = where(together != 0, (0, slot_count), (edges[0] // size, edges[1] // size))

    def multiply_block(target: Pointer, row: Value, count: Value, own: Pointer, vectors: Value, span: Any) -> None:
        (first, last), stride, add_rows = span, vectors * size, where(vectors == widest, add_widest, add_rest)
        for v in loop(0, vectors):
            store(biases, v * size, load(bias, own[4 * v + 1], own[4 * v]))
        for start in loop(first, last, DEPTH):
            stop, at = minimum(start + DEPTH, last), start // DEPTH * rows + row
            _pack_slots(panel, right, own, vectors, start, stop)
            coming = right.base + where(stop < last, steps[stop] + own[2], steps[first] + own[4 * vectors + 2])
            # After the last block, a few rows at a time go to the output while they are in the cache.
            group = where(stop < last, count, _GROUP)
            for done in loop(0, count, group):
                height, result = minimum(group, count - done), (target, out_rows + (row + done), out_stride)
                with when(stop == last):
                    _claim(height, vectors, own, result)
                marked = blocks + (at + done) * DEPTH, marks + (at + done), height
                begin = where(start == first, (biases, 0), (sums + done * stride, stride))
                ahead = coming, done, steps[1] - steps[0], column_stride
                invoke(add_rows, marked, panel, begin, where(stop < last, sums, finished), ahead)
                with when(stop == last):
                    invoke(write, finished, height, vectors, own, result, slope)

    for split in loop(*share(where(by_split, task, (0, 1)), splits)):
        span, target = share((split, splits), depth, DEPTH), out_base + split * split_stride
        for aligned in loop(quotient(top, block_rows) * block_rows, bottom, block_rows):
            row = maximum(aligned, top)
            count = minimum(aligned + block_rows, bottom) - row
            for slot in loop(leftmost, rightmost, widest):
                multiply_block(target, row, count, slots + 4 * slot, minimum(widest, rightmost - slot), span)
