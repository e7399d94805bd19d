"""Matrix products of strided views, which makes convolution a product too: no patch is copied."""

import math
from typing import Any

import numpy as np

from .activations import FUSABLE, activate
from .offsets import offsets
from .panels import add_up, own_block, pack, packable, partial_sums
from .runtime.launch import NumbaKernel
from .runtime.processor import LINE_BYTES, lanes_of
from .runtime.tape import empty, launch
from .runtime.threads import share
from .runtime.tracing import inlined
from .runtime.workspace import aligned_zeros
from .tile import DEEPEST, HEIGHTS, PAIRS, WIDEST, new_offsets, new_panel, tile
from .vectors import broadcast, lanes, load, shifted, store

_LEFT_BLOCK_BYTES = 384 << 10  # stays in the second-level cache while panels pass it


@inlined
def _list_lines(lines: Any, right: Any, start: int, stop: int, line: int, wanted: bool) -> int:
    """The offsets of the cache lines that packing a full panel reads, and their number."""
    base, steps, column_stride, _ = right
    count = 0
    if wanted and column_stride == 1:
        for step in range(start, stop):
            for column in range(0, WIDEST * lanes(base) // line):
                lines[count] = steps[step] + column * line
                count += 1
    elif wanted:
        for column in range(WIDEST * lanes(base)):
            for step in range((stop - start) // line):
                lines[count] = steps[start + step * line] + column * column_stride
                count += 1
    for index in range(count, count + stop - start):
        lines[index] = 0
    return count


@inlined
def _activate_tile(out: Any, out_rows: Any, rows: int, columns: int, activation: int, slope: Any) -> None:
    if out_rows[rows - 1] - out_rows[0] == (rows - 1) * columns:  # one run needs fewer, and whole, vectors
        rows, columns = 1, rows * columns
    for row in range(rows):
        target = shifted(out, out_rows[row])
        at = 0
        while at < columns:
            store(target, at, activate(activation, load(target, at, columns - at), slope), columns - at)
            at += lanes(out)


@NumbaKernel
def _multiply(task: Any, left: Any, right: Any, out: Any, sizes: Any, blocking: Any, finish: Any) -> None:
    left_base, left_rows, left_steps = left
    out_base, out_rows, split_stride = out
    rows, columns, depth, splits = sizes
    block_rows, block_depth, direct_stride, line = blocking
    bias, activation, slope = finish
    size = lanes(out_base)
    packed, lines = new_panel(right[0]), new_offsets()
    (top, bottom), (leftmost, rightmost) = own_block(task if splits == 1 else (0, 1), rows, 2, columns, WIDEST * size)

    for split in range(*share(task if splits > 1 else (0, 1), splits)):
        first, last = share((split, splits), depth)
        for start in range(first, max(last, first + 1), block_depth):
            stop = min(start + block_depth, last)
            line_count = _list_lines(
                lines, right, start, stop, line, not direct_stride and rightmost - leftmost > WIDEST * size
            )
            for block in range(top, bottom, block_rows):
                block_end = min(block + block_rows, bottom)
                for column in range(leftmost, rightmost, WIDEST * size):
                    width = min(WIDEST * size, rightmost - column)
                    vectors = (width + size - 1) // size
                    if direct_stride and width % size == 0:
                        panel = shifted(right[0], right[1][start] + column), direct_stride
                    else:
                        pack(packed, vectors * size, right, column, width, start, stop)
                        panel = packed, vectors * size
                    target = shifted(out_base, split * split_stride + column)
                    begin = (shifted(bias, column), 0) if start == first else (target, 1)
                    next_panel = shifted(right[0], (column + width) * right[2])
                    fetched = 0 if column + width < rightmost else line_count
                    row = block
                    while row < block_end:
                        height = min(HEIGHTS[vectors], block_end - row)
                        sources = left_base, shifted(left_rows, row), shifted(left_steps, start), stop - start
                        ahead = next_panel, shifted(lines, min(fetched, line_count))
                        tile(height, vectors, sources, panel, (target, shifted(out_rows, row), width), begin, ahead)
                        if activation and stop == last:
                            _activate_tile(
                                target, shifted(out_rows, row), height, width, activation, broadcast(target, slope)
                            )
                        fetched += stop - start
                        row += height


def product(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: float = 0.0,
) -> np.ndarray:
    """`activation(tensordot(left, right, right.ndim - 1) + bias)` for views with any strides.

    The last axis of `out` must be contiguous. Operands from `precision.pairs` give float32.
    """
    summed_axes = right.ndim - 1
    if left.shape[-summed_axes:] != right.shape[:-1] or left.dtype != right.dtype:
        raise ValueError(f"cannot multiply {left.dtype} {left.shape} by {right.dtype} {right.shape}")
    dtype = np.dtype(np.float32) if left.dtype == PAIRS else left.dtype
    if out is None:
        out = empty((*left.shape[:-summed_axes], right.shape[-1]), dtype)
    rows, columns, depth = math.prod(out.shape[:-1]), out.shape[-1], math.prod(right.shape[:-1])
    if rows * columns == 0:
        return out
    matrix = packable(right)
    parts = partial_sums(out, depth) if bias is None and activation is None else out[None]
    launch(
        _multiply,
        (left, offsets(left, slice(-summed_axes)), offsets(left, slice(-summed_axes, None))),
        matrix,
        (parts, offsets(parts, slice(1, -1)), parts.strides[0] // parts.itemsize),
        (rows, columns, depth, len(parts)),
        _blocking(matrix[0], rows, -(-depth // len(parts))),
        (aligned_zeros((columns,), dtype) if bias is None else bias, FUSABLE.index(activation), slope),
        work=(rows + 8) * -(-columns // lanes_of(dtype)) * depth // 2,
    )
    return add_up(parts, out)


def _blocking(right: np.ndarray, rows: int, depth: int) -> tuple[int, int, int, int]:
    """Rows and depth of a block; the right operand's stride if it needs no packing; a line's size."""
    columns, panel_width = right.shape[-1], WIDEST * lanes_of(right.dtype)
    few_rows = rows <= HEIGHTS[WIDEST]
    direct = right.flags.c_contiguous and (columns <= panel_width or few_rows)
    # With few rows the right operand is read once, and a shallow block streams it row by row.
    deepest = 16 if direct and columns > 2 * panel_width else DEEPEST
    block_depth = max(1, -(-depth // max(1, -(-depth // deepest))))
    block_rows = rows if columns <= panel_width else _LEFT_BLOCK_BYTES // (block_depth * right.itemsize)
    blocks = -(-rows // block_rows)
    block_rows = -(-rows // (24 * blocks)) * 24
    return block_rows, block_depth, columns if direct else 0, LINE_BYTES // right.itemsize
