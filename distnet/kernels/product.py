"""Matrix products of strided views, which makes convolution a product too: no patch is copied."""

import math
from typing import Any, NamedTuple

import numpy as np

from .elementwise import add, assign, update
from .offsets import offsets
from .panels import Matrix, add_up, is_contiguous, own_block, packable, partial_sums
from .runtime.arguments import FLOAT, INTEGER, Setting, setting
from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES, lanes_of
from .runtime.tape import empty, is_shared_out, launch
from .runtime.tracing import INDEX, Pointer, Value, Variable, invoke, loop, otherwise, quotient, share, when
from .runtime.workspace import aligned_zeros
from .tile import DEEPEST, HEIGHTS, WIDEST, Tiles, result_dtype, tile_codes
from .vectors import broadcast, chunks, lanes, load, maximum, minimum, stack_array, store, where

_LEFT_BLOCK_BYTES = 384 << 10  # stays in the second-level cache while panels pass it


class _Finish(NamedTuple):
    bias: Any
    accumulate: Any
    activate: Any  # the code of `_activate`, or 0
    slope: Any


@Kernel
def _activate(_task: Any, activation: Any, tile: Any, rows: Value, slope: Value) -> None:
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

    def __init__(self, tiles: Tiles, like: Pointer, block: Any, blocking: Any, finish: _Finish) -> None:
        self._tiles, self._finish, self._size = tiles, finish, lanes(like)
        (self._top, self._bottom), (self._leftmost, self._rightmost) = block
        self._block_rows, self._block_depth, self._direct_stride = blocking
        self._packed = stack_array(like.dtype, (DEEPEST + 16) * WIDEST * self._size)
        self._lines, self._no_lines = stack_array(INDEX, (WIDEST + 1) * DEEPEST), stack_array(INDEX, DEEPEST)
        self._clear(self._no_lines)

    def _clear(self, lines: Pointer) -> None:
        for at, count in chunks(0, self._block_depth, lanes(lines)):
            store(lines, at, broadcast(lines, 0), count)

    def emit(self, left: Any, right: Matrix, out: Any, first: Value, last: Value) -> None:
        """Sum over the depth from `first` to `last`."""
        panel_width = WIDEST * self._size
        for start in loop(first, maximum(last, first + 1), self._block_depth):
            stop, line_count = minimum(start + self._block_depth, last), Variable(0)
            with when((self._direct_stride == 0) & (self._rightmost - self._leftmost > panel_width)):
                line_count.value = _list_lines(self._lines, right, start, stop)
                self._clear(self._lines + line_count.value)
            operand = left[0], left[1], left[2] + start, stop - start
            ends = (start == first) & (self._finish.accumulate == 0), stop == last
            for block in loop(self._top, self._bottom, self._block_rows):
                rows = block, minimum(block + self._block_rows, self._bottom)
                for column in loop(self._leftmost, self._rightmost, panel_width):
                    width = minimum(self._rightmost - column, panel_width)
                    panel = self._panel(right, column, width, start, stop)
                    lines_left = where(column + width < self._rightmost, line_count.value, 0)
                    ahead = right.base + (column + width) * right.column_stride, lines_left
                    self._pass_panel(operand, panel, (*out, column, width), rows, ends, ahead)

    def _panel(self, right: Matrix, column: Value, width: Value, start: Value, stop: Value) -> tuple[Pointer, Value]:
        padded = (width + self._size - 1) & -self._size
        panel, stride = Variable(self._packed), Variable(padded)
        with when((self._direct_stride != 0) & (width == padded)):
            panel.value, stride.value = right.base + (right.steps[start] + column), self._direct_stride
        with otherwise():
            right.pack(self._packed, padded, column, width, start, stop)
        return panel.value, stride.value

    def _pass_panel(self, left: Any, panel: Any, out: Any, rows: Any, ends: Any, ahead: Any) -> None:
        left_base, left_rows, left_steps, depth = left
        (out_base, out_rows, column, width), (is_first, is_last), (next_panel, line_count) = out, ends, ahead
        target, vectors, fetched = out_base + column, (width + self._size - 1) // self._size, Variable(0)
        begin, tallest = where(is_first, (self._finish.bias + column, 0), (target, 1)), self._tiles.height(vectors)
        for row in loop(*rows, tallest):
            height, tile = minimum(tallest, rows[1] - row), (target, out_rows + row, width)
            lines = where(fetched.value < line_count, self._lines + fetched.value, self._no_lines)
            sources = left_base, left_rows + row, left_steps, depth
            self._tiles.run(height, vectors, sources, panel, tile, begin, (next_panel, lines))
            with when(is_last & (self._finish.activate != 0)):
                invoke(self._finish.activate, tile, height, self._finish.slope)
            fetched.value += depth


@Kernel
def _multiply(
    task: Any, tiles: Any, left: Any, right: Matrix, out: Any, batch: Any, sizes: Any, blocking: Any, finish: _Finish
) -> None:
    """Tasks take whole matrices of a batch, or else parts of a long sum, or else blocks of each result."""
    (out_base, out_rows, split_stride), (count, left_at, right_at, out_at) = out, batch
    rows, columns, depth, splits = sizes
    by_matrix = (count >= 4 * task[1]) | (quotient(count, task[1]) * task[1] == count)
    within = where(by_matrix, (0, 1), task)
    block = own_block(where(splits > 1, (0, 1), within), rows, 2, columns, WIDEST * lanes(out_base))
    finish = finish._replace(slope=finish.slope[0].astype(np.float64))
    multiplication = _Multiplication(Tiles(tiles), right.base, block, blocking, finish)
    for split in loop(*share(where(splits > 1, within, (0, 1)), splits)):
        first, last = share((split, splits), depth)
        for index in loop(*share(where(by_matrix, task, (0, 1)), count)):
            target = out_base + (split * split_stride + out_at[index]), out_rows
            operands = (left[0] + left_at[index], *left[1:]), right._replace(base=right.base + right_at[index])
            multiplication.emit(*operands, target, first, last)


def _launch(left: np.ndarray, right: Matrix, parts: np.ndarray, batch_axes: int, finish: _Finish) -> None:
    """`parts` has one more axis than the result, in front."""
    one_right = right.base[(0,) * batch_axes]
    (*summed, columns), dtype = one_right.shape, left.dtype
    count, rows = math.prod(left.shape[:batch_axes]), math.prod(parts.shape[1 + batch_axes : -1])
    depth = math.prod(summed)
    blocking = _blocking(one_right, rows, -(-depth // len(parts)))
    work = count * (rows + 8) * -(-columns // lanes_of(dtype)) * depth // 2
    launch(
        _multiply,
        tile_codes(dtype, columns, None if is_shared_out(work) or rows > blocking[0] else rows),
        (left, offsets(left, slice(batch_axes, -len(summed))), offsets(left, slice(-len(summed), None))),
        right,
        (parts, offsets(parts, slice(1 + batch_axes, -1)), parts.strides[0] // parts.itemsize),
        (count, *(offsets(array, slice(batch_axes)) for array in (left, right.base, parts[0]))),
        (rows, columns, depth, len(parts)),
        blocking,
        finish,
        work=work,
    )


def product(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: Setting = 0.0,
    accumulate: bool = False,
) -> np.ndarray:
    """`activation(tensordot(left, right, right.ndim - 1) + bias, slope)` for views with any strides.

    It is written to `out`, whose last axis must be contiguous, or with `accumulate` added to it.
    Operands from `precision.pairs` give float32.
    """
    summed_axes, dtype = right.ndim - 1, result_dtype(left.dtype)
    if left.shape[-summed_axes:] != right.shape[:-1] or left.dtype != right.dtype:
        raise ValueError(f"cannot multiply {left.dtype} {left.shape} by {right.dtype} {right.shape}")
    if out is None:
        out, accumulate = empty((*left.shape[:-summed_axes], right.shape[-1]), dtype), False
    if out.size == 0:
        return out
    if out.dtype != dtype or not is_contiguous(out, -1):
        raise ValueError(f"a product needs an output of {dtype} whose last axis is contiguous")
    is_plain_sum = bias is None and activation is None
    if accumulate and not is_plain_sum:
        update(add, (out,), out, product(left, right, empty(out.shape, dtype), bias, activation, slope))
        return out
    parts = partial_sums(out, math.prod(right.shape[:-1])) if is_plain_sum else out[None]
    activate = _activate.code(activation, (dtype, INDEX, INTEGER), INTEGER, FLOAT) if activation else 0
    bias = aligned_zeros(out.shape[-1:], dtype) if bias is None else bias
    _launch(left, packable(right), parts, 0, _Finish(bias, accumulate and len(parts) == 1, activate, setting(slope)))
    return add_up(parts, out, accumulate)


def batched_product(
    left: np.ndarray, right: np.ndarray, out: np.ndarray | None = None, accumulate: bool = False
) -> np.ndarray:
    """`np.matmul` of views with two axes or more and any strides, written to `out` or added to it."""
    batch, dtype = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), result_dtype(left.dtype)
    shape = (*batch, left.shape[-2], right.shape[-1])
    if out is None:
        out, accumulate = empty(shape, dtype), False
    batch = np.broadcast_shapes(batch, out.shape[:-2])
    if (
        left.shape[-1] != right.shape[-2]
        or left.dtype != right.dtype
        or (out.dtype, out.shape) != (dtype, batch + shape[-2:])
    ):
        raise ValueError(f"{left.dtype} {left.shape} times {right.dtype} {right.shape} is not {out.dtype} {out.shape}")
    if out.size == 0:
        return out
    if is_contiguous(out, -2) and (
        not is_contiguous(out, -1) or (out.shape[-1] == 1 < out.shape[-2] and is_contiguous(left, -2))
    ):
        batched_product(right.mT, left.mT, out.mT, accumulate)
    elif not is_contiguous(out, -1):
        result = batched_product(left, right)
        update(add, (out,), out, result) if accumulate else assign(out, result)
    elif all(size == 1 or stride == 0 for size, stride in zip(right.shape[:-2], right.strides, strict=False)):
        left = np.broadcast_to(left, batch + left.shape[-2:])
        product(left, right[(0,) * (right.ndim - 2)], out, accumulate=accumulate)
    else:
        matrix = packable(right, right.ndim - 2)
        left, right = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (left, matrix.base))
        finish = _Finish(aligned_zeros(shape[-1:], dtype), accumulate, 0, setting(0.0))
        _launch(left, matrix._replace(base=right), out[None], len(batch), finish)
    return out


def _blocking(right: np.ndarray, rows: int, depth: int) -> tuple[int, int, int]:
    """Rows and depth of a block, and the right operand's stride if it needs no packing."""
    columns, panel_width = right.shape[-1], WIDEST * lanes_of(right.dtype)
    few_rows = rows <= HEIGHTS[WIDEST]
    direct = right.flags.c_contiguous and (columns <= panel_width or few_rows)
    # With few rows the right operand is read once, and a shallow block streams it row by row.
    deepest = 16 if direct and columns > 2 * panel_width else DEEPEST
    block_depth = max(1, -(-depth // max(1, -(-depth // deepest))))
    block_rows = rows if columns <= panel_width else _LEFT_BLOCK_BYTES // (block_depth * right.itemsize)
    blocks = -(-rows // block_rows)
    block_rows = -(-rows // (24 * blocks)) * 24
    return block_rows, block_depth, columns if direct else 0
