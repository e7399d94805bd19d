"""The loops of a matrix product, which pass panels of the right operand over blocks of the left."""

from typing import Any, NamedTuple

import numpy as np

from .fetching import fetch
from .panels import Matrix, own_block
from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES
from .runtime.tracing import (
    INDEX,
    Pointer,
    Value,
    Variable,
    invoke,
    loop,
    otherwise,
    quotient,
    repeat_while,
    share,
    when,
)
from .tile import DEEPEST, HEIGHTS, STEPS_IN_TURN, WIDEST, Tiles
from .vectors import broadcast, chunks, lanes, load, maximum, minimum, prefetch, stack_array, store, sum_lanes, where

_MOST_FETCHED_LINES = 32  # after one strip; more would wait for each other
_STRIP_STEPS, _MOST_TILES = 256, 8  # of a strip: shallow tiles share the cost of a call
_STEPS_AHEAD = 8  # of packing a left operand
LEFT_BLOCK_BYTES = 384 << 10  # stays in the second-level cache while panels pass it
_LEFT_ROOM_BYTES = LEFT_BLOCK_BYTES + (128 << 10)  # its rows are rounded up to whole tiles


class Blocking(NamedTuple):
    slab_rows: Any  # that go through all of the depth before the next
    rows: Any
    depth: Any
    direct_stride: Any  # of a right operand that needs no packing, or else 0
    panels_ahead: Any  # at which it is fetched, or else 0
    is_left_streamed: Any
    packed_left: Any  # the offsets of rows and of steps in a copy of a block, or None to read the operand in place


class Finish(NamedTuple):
    bias: Any
    accumulate: Any
    activate: Any  # the code of `activate_tile`, or 0
    slope: Any
    rectifies: Any  # which the tile itself does
    coming: Any  # a stack of `fetching`


@Kernel
def activate_tile(_task: Any, activation: Any, tile: Any, rows: Value, slope: Value) -> None:
    out, out_rows, columns = tile
    is_one_run = out_rows[rows - 1] - out_rows[0] == (rows - 1) * columns  # which needs fewer, and whole, vectors
    rows, columns = where(is_one_run, (1, rows * columns), (rows, columns))
    for row in loop(0, rows):
        target = out + out_rows[row]
        for at, count in chunks(0, columns, lanes(out)):
            store(target, at, activation(load(target, at, count), broadcast(out, slope)), count)


def _list_lines(lines: Pointer, right: Matrix, start: Value, stop: Value) -> Value:
    """Write the offsets of the cache lines that packing a full panel reads, and return their number."""
    count, width, line = Variable(0), WIDEST * lanes(right.base), LINE_BYTES // right.base.dtype.itemsize
    with when(right.column_stride == 1):
        for step in loop(start, stop):
            for column in range(0, width - line + 1, line):
                lines[count.value] = right.steps[step] + column
                count.value += 1
    with otherwise():
        for index in loop(0, width):
            for step in loop(start, stop - line + 1, line):
                lines[count.value] = right.steps[step] + index * right.column_stride
                count.value += 1
    return count.value


class _Multiplication:
    """Emits the loops over one task's block of a result."""

    def __init__(
        self, tiles: Tiles, like: Pointer, block: Any, blocking: Blocking, finish: Finish, is_alone: Value
    ) -> None:
        self._tiles, self._finish, self._size, self._is_alone = tiles, finish, lanes(like), is_alone
        self._rows, (self._leftmost, self._rightmost) = block
        self._slab_rows, self._block_rows, self._block_depth, self._direct_stride, self._panels_ahead = blocking[:5]
        self._is_left_streamed, self._packed_left = blocking.is_left_streamed, blocking.packed_left
        self._strip_tiles = minimum(maximum(quotient(_STRIP_STEPS, self._block_depth), 1), _MOST_TILES)
        self._packed = stack_array(like.dtype, (DEEPEST + 16) * WIDEST * self._size)
        self._lines, self._no_lines = stack_array(INDEX, (WIDEST + 2) * DEEPEST), stack_array(INDEX, 2 * DEEPEST)
        self._clear(self._no_lines)

    def _clear(self, lines: Pointer) -> None:
        for at, count in chunks(0, self._block_depth * (self._strip_tiles + 1), lanes(lines)):
            store(lines, at, broadcast(lines, 0), count)

    def emit(self, left: Any, right: Matrix, out: Any, first: Value, last: Value) -> None:
        """Sum over the depth from `first` to `last`."""
        for top in loop(self._rows[0], self._rows[1], self._slab_rows):
            self._emit_slab(left, right, out, first, last, (top, minimum(top + self._slab_rows, self._rows[1])))

    def _emit_slab(self, left: Any, right: Matrix, out: Any, first: Value, last: Value, slab: Any) -> None:
        panel_width = WIDEST * self._size
        for start in loop(first, maximum(last, first + 1), self._block_depth):
            stop, line_count = minimum(start + self._block_depth, last), Variable(0)
            with when((self._panels_ahead != 0) & (self._rightmost - self._leftmost > panel_width)):
                line_count.value = _list_lines(self._lines, right, start, stop)
                self._clear(self._lines + line_count.value)
            ends = (start == first) & (self._finish.accumulate == 0), stop == last
            for block in loop(slab[0], slab[1], self._block_rows):
                rows = block, minimum(block + self._block_rows, slab[1])
                operand = self._left_block(left, rows, start, stop)
                for column in loop(self._leftmost, self._rightmost, panel_width):
                    width = minimum(self._rightmost - column, panel_width)
                    panel = self._panel(right, column, width, start, stop)
                    lines_left = where(column + width < self._rightmost, line_count.value, 0)
                    ahead = right.base + (column + self._panels_ahead * width) * right.column_stride, lines_left
                    self._pass_panel(operand, panel, (*out, column, width), rows, ends, ahead)

    def _left_block(self, left: Any, rows: Any, start: Value, stop: Value) -> Any:
        (base, row_offsets, steps), (top, bottom), height = left, rows, HEIGHTS[WIDEST]
        if self._packed_left is None:
            return base, row_offsets, steps + start, stop - start
        copy_rows, copy_steps = self._packed_left
        copy = stack_array(base.dtype, _LEFT_ROOM_BYTES // base.dtype.itemsize)
        whole, line = quotient(bottom - top, height) * height, LINE_BYTES // base.dtype.itemsize
        for step in loop(start, stop):
            source, target = base + (steps[step] + top), copy + (step - start) * height
            coming = base + (steps[minimum(step + _STEPS_AHEAD, stop - 1)] + top)
            for at in loop(0, bottom - top + line - 1, line):
                prefetch(coming, at)
            for row in loop(0, whole, height):
                store(target, copy_rows[row], load(source, row, width=height))
            for row in loop(whole, (bottom - top + 1) & -2):
                target[copy_rows[row]] = source[minimum(row, bottom - top - 1)]
        return copy, copy_rows + -top, copy_steps, stop - start

    def _panel(self, right: Matrix, column: Value, width: Value, start: Value, stop: Value) -> tuple[Pointer, Value]:
        padded = (width + self._size - 1) & -self._size
        panel, stride = Variable(self._packed), Variable(padded)
        with when((self._direct_stride != 0) & ((width == padded) | (right.column_stride != 1))):  # or packed before
            panel.value = right.base + (right.steps[start] + column * right.column_stride)
            stride.value = self._direct_stride
        with otherwise():
            right.pack(self._packed, padded, column, width, start, stop)
        return panel.value, stride.value

    def _pass_panel(self, left: Any, panel: Any, out: Any, rows: Any, ends: Any, ahead: Any) -> None:
        left_base, left_rows, left_steps, depth = left
        (out_base, out_rows, column, width), (is_first, is_last), (next_panel, line_count) = out, ends, ahead
        target, vectors, fetched = out_base + column, (width + self._size - 1) // self._size, Variable(0)
        begin, tallest = where(is_first, (self._finish.bias + column, 0), (target, 1)), self._tiles.height(vectors)
        strip, next_row = tallest * self._strip_tiles, Variable(rows[0])
        for _ in repeat_while(lambda: next_row.value < rows[1]):
            row = next_row.value
            height = where(rows[1] - row <= strip + 2, rows[1] - row, strip)  # two rows would be a poor strip
            tile, next_row.value = (target, out_rows + row, width), row + height
            lines = where(fetched.value < line_count, self._lines + fetched.value, self._no_lines)
            with when((self._is_left_streamed != 0) & (column == self._leftmost)):
                near, far = (left_rows[minimum(row + strips * strip, self._rows[1] - 1)] for strips in (2, 3))
                line, end = LINE_BYTES // left_base.dtype.itemsize, left_base + left_steps[maximum(depth - 1, 0)]
                for at in loop(maximum(near, far - 2 * _MOST_FETCHED_LINES * line * self._strip_tiles), far, line):
                    prefetch(end, at, locality=2)
            sources = left_base, left_rows + row, left_steps, depth
            rectifies, turns = where(is_last, self._finish.rectifies, 0), depth // STEPS_IN_TURN
            self._tiles.run(height, vectors, sources, panel, (*tile, rectifies), begin, (next_panel, lines, turns))
            with when(is_last & (self._finish.activate != 0)):
                invoke(self._finish.activate, tile, height, self._finish.slope)
            fetched.value += turns * self._strip_tiles
            with when(self._is_alone):
                fetch(self._finish.coming, minimum(depth * self._strip_tiles, _MOST_FETCHED_LINES))


@Kernel
def multiply(
    task: Any,
    tiles: Any,
    left: Any,
    right: Matrix,
    out: Any,
    batch: Any,
    sizes: Any,
    blocking: Blocking,
    finish: Finish,
) -> None:
    """Tasks take whole matrices of a batch, or else parts of a long sum, or else blocks of each result."""
    (out_base, out_rows, split_stride), (count, left_at, right_at, out_at) = out, batch
    rows, columns, depth, splits = sizes
    by_matrix = (count >= 4 * task[1]) | (quotient(count, task[1]) * task[1] == count)
    within = where(by_matrix, (0, 1), task)
    block = own_block(where(splits > 1, (0, 1), within), rows, 2, columns, WIDEST * lanes(out_base))
    finish = finish._replace(slope=finish.slope[0].astype(np.float64))
    multiplication = _Multiplication(Tiles(tiles), right.base, block, blocking, finish, task[1] == 1)
    for split in loop(*share(where(splits > 1, within, (0, 1)), splits)):
        first, last = share((split, splits), depth)
        for index in loop(*share(where(by_matrix, task, (0, 1)), count)):
            target = out_base + (split * split_stride + out_at[index]), out_rows
            operands = (left[0] + left_at[index], *left[1:]), right._replace(base=right.base + right_at[index])
            multiplication.emit(*operands, target, first, last)


@Kernel
def pack_panels(task: Any, right: Matrix, panels: Pointer, depth: Value, columns: Value) -> None:
    width = WIDEST * lanes(panels)
    for column in loop(*share(task, columns, width), width):
        right.pack(panels + column * depth, width, column, minimum(columns - column, width), depth * 0, depth)


@Kernel
def dot_rows(task: Any, left: Any, right: Any, out: Any, sizes: Any, accumulate: Value) -> None:
    """A matrix times one column, which would leave all but one lane of a tile idle. Each operand has offsets."""
    count, rows, depth = sizes
    for index in loop(*share(task, count)):
        (matrix, row_stride), (column, _), (target, target_stride) = (
            (base + places[index], stride) for base, places, stride in (left, right, out)
        )
        for row in loop(0, rows):
            sums = Variable(broadcast(column, 0))
            for at, mask in chunks(0, depth, lanes(column)):
                sums.value += load(matrix + row * row_stride, at, mask) * load(column, at, mask)
            place = row * target_stride
            target[place] = sum_lanes(sums.value) + where(accumulate != 0, target[place], 0)
