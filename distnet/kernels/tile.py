"""The register tile: a few rows of a matrix product, summed without touching memory.

For each step along the depth, a tile loads up to `WIDEST` vectors from a row of the right operand
and multiplies them by one number from each of its rows of the left operand.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from .runtime.processor import VECTOR_REGISTERS, lanes_of
from .runtime.tracing import Pointer, Value, Variable, builder, call, loop, outline, traced, when
from .vectors import load, prefetch, stack_array, store

WIDEST = VECTOR_REGISTERS // 8
# Rows for 0, 1, 2... vectors: three quarters of the registers hold sums, and each row needs a pointer.
HEIGHTS = tuple(min(10, VECTOR_REGISTERS * 3 // 4 // max(1, vectors)) for vectors in range(WIDEST + 1))
DEEPEST = 512
PAIRS = np.dtype(np.uint32)  # two bfloat16 numbers that are neighbours along the depth


class _BFloat16(ir.Type):
    """LLVM's bfloat type, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16)

    def __hash__(self) -> int:
        return hash("bfloat")


def _multiply_add(left: Value, right: Value, total: Value) -> Value:
    if left.dtype != PAIRS:
        return left.intrinsic("fmuladd", right, total)
    halves = ir.VectorType(_BFloat16(), 2 * left.lanes)
    operands = (builder().bitcast(operand.ir, halves) for operand in (left, right))
    return total.like(call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, total.ir, *operands))


def _emit_tile(height: int, vectors: int, *arguments: Any) -> None:
    left_base, left_rows, left_steps, depth, panel, panel_stride = arguments[:6]
    out_base, out_rows, columns, start_base, start_is_out, ahead_base, ahead_lines = arguments[6:]
    width = lanes_of(out_base.dtype)
    counts = [None] * (vectors - 1) + [columns - (vectors - 1) * width]

    sums = []
    for row in range(height):
        source = start_base + out_rows[row] * start_is_out
        sums.append([Variable(load(source, v * width, counts[v])) for v in range(vectors)])
        for v in range(vectors):
            prefetch(out_base + out_rows[row], v * width, write=True)
    row_starts = [left_base + left_rows[row] for row in range(height)]
    for step in loop(0, depth):
        across = [load(panel + step * panel_stride, v * width) for v in range(vectors)]
        offset = left_steps[step]
        if vectors == WIDEST:
            prefetch(ahead_base, ahead_lines[step], locality=2)
        for row_start, row_sums in zip(row_starts, sums, strict=True):
            number = row_start[offset].splat(width)
            for vector, total in zip(across, row_sums, strict=True):
                total.value = _multiply_add(number, vector, total.value)
    for row, row_sums in enumerate(sums):
        target = out_base + out_rows[row]
        for v, total in enumerate(row_sums):
            store(target, v * width, total.value, counts[v])


@traced
def tile(rows: Any, vectors: Any, left: Any, right: Any, out: Any, start: Any, ahead: Any) -> None:
    """`out = start + left @ right` for `rows` rows, rounded up to an even number.

    left: base, row offsets, depth offsets, depth.  right: panel, row stride.
    out: base, row offsets, columns.  start: one row of biases and 0, or the base of `out` and 1.
    ahead: base and offsets of cache lines to fetch meanwhile, one for each step.
    """
    for width in range(1, WIDEST + 1):
        with when(vectors == width):
            for height in range(2, HEIGHTS[width] + 1, 2):
                with when((rows + 1) >> 1 == height // 2):
                    outline(partial(_emit_tile, height, width), *left, *right, *out, *start, *ahead)


@traced
def new_panel(right: Pointer) -> Any:
    """Room for a copy of the columns of the right operand that one tile spans."""
    return stack_array(right.dtype, (DEEPEST + 16) * WIDEST * lanes_of(right.dtype))


@traced
def new_offsets() -> Any:
    return stack_array(np.dtype(np.int64), (WIDEST + 1) * DEEPEST)
