"""The register tile: a few rows of a matrix product, summed without touching memory.

For each step along the depth, a tile loads up to `WIDEST` vectors from a row of the right operand
and multiplies them by one number from each of its rows of the left operand.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir

from .runtime.arguments import INTEGER, Fixed
from .runtime.cache import Code
from .runtime.launch import Kernel
from .runtime.processor import VECTOR_REGISTERS, lanes_of
from .runtime.tracing import INDEX, Value, Variable, builder, call, constant, invoke, loop
from .vectors import broadcast, load, prefetch, stack_array, store, where, whole_or_masked

WIDEST = VECTOR_REGISTERS // 8
# Rows for 0, 1, 2... vectors: three quarters of the registers hold sums, and each row needs a pointer.
HEIGHTS = tuple(min(10, VECTOR_REGISTERS * 3 // 4 // max(1, vectors)) for vectors in range(WIDEST + 1))
DEEPEST = 512
_HEIGHT_COUNT = max(HEIGHTS) // 2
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


@Kernel
def _tile(_task: Any, height: int, vectors: int, left: Any, right: Any, out: Any, start: Any, ahead: Any) -> None:
    left_base, left_rows, left_steps, depth = left
    (panel, panel_stride), (out_base, out_rows, columns) = right, out
    (start_base, start_is_out), (ahead_base, ahead_lines) = start, ahead
    width, last = lanes_of(out_base.dtype), vectors - 1

    sources = [start_base + out_rows[row] * start_is_out for row in range(height)]
    sums = [[Variable(load(source, v * width)) for v in range(last)] for source in sources]
    for row_sums in sums:
        row_sums.append(Variable(broadcast(out_base, 0)))
    for mask in whole_or_masked(columns - last * width, width):
        for source, row_sums in zip(sources, sums, strict=True):
            row_sums[last].value = load(source, last * width, mask)
    for row in range(height):
        target = out_base + out_rows[row]
        for v in range(vectors):
            prefetch(target, v * width, write=True)
    row_starts = [left_base + left_rows[row] for row in range(height)]
    for step in loop(0, depth):
        source, offset = panel + step * panel_stride, left_steps[step]
        across = [load(source, v * width) for v in range(vectors)]
        if vectors == WIDEST:
            prefetch(ahead_base, ahead_lines[step], locality=2)
        for row_start, row_sums in zip(row_starts, sums, strict=True):
            number = row_start[offset].splat(width)
            for vector, total in zip(across, row_sums, strict=True):
                total.value = _multiply_add(number, vector, total.value)
    for mask in whole_or_masked(columns - last * width, width):
        for row, row_sums in enumerate(sums):
            target = out_base + out_rows[row]
            for v, total in enumerate(row_sums):
                store(target, v * width, total.value, mask if v == last else None)


def result_dtype(operands: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if operands == PAIRS else operands


@functools.cache
def _tile_code(dtype: np.dtype, height: int, vectors: int) -> Code:
    out = result_dtype(dtype)
    operands = (dtype, INDEX, INDEX, INTEGER), (dtype, INTEGER), (out, INDEX, INTEGER), (out, INTEGER), (dtype, INDEX)
    return _tile.code(Fixed(height), Fixed(vectors), *operands)


@functools.lru_cache(maxsize=1024)
def tile_codes(dtype: np.dtype, columns: int, rows: int | None = None) -> tuple[Code | int, ...]:
    """The tiles that `Tiles` needs for a result so wide, and only those. Give `rows` if they are done in one run."""
    whole_panels, rest = divmod(-(-columns // lanes_of(dtype)), WIDEST)
    codes: list[Code | int] = []
    for vectors in (WIDEST if whole_panels else 0, rest):
        tallest = HEIGHTS[vectors] if vectors else 0
        used = range(tallest + 1) if rows is None or not vectors else (min(rows, tallest), rows % tallest)
        heights = {count + count % 2 for count in used}
        codes += [_tile_code(dtype, h, vectors) if h in heights else 0 for h in range(2, max(HEIGHTS) + 1, 2)]
    return tuple(codes)


class Tiles:
    """Inside a kernel, the tiles whose `tile_codes` it was given."""

    def __init__(self, addresses: tuple[Value, ...]) -> None:
        self._addresses = stack_array(INDEX, len(addresses))
        for place, address in enumerate(addresses):
            self._addresses[place] = address

    @staticmethod
    def height(vectors: Value) -> Value:
        """The most rows of a tile that is so wide."""
        height = constant(HEIGHTS[WIDEST])
        for width in range(1, WIDEST):
            height = where(vectors == width, HEIGHTS[width], height)
        return height

    def run(self, rows: Value, vectors: Value, left: Any, right: Any, out: Any, start: Any, ahead: Any) -> None:
        """`out = start + left @ right` for `rows` rows, rounded up to an even number.

        left: base, row offsets, depth offsets, depth.  right: panel, row stride.
        out: base, row offsets, columns.  start: one row of biases and 0, or the base of `out` and 1.
        ahead: base and offsets of cache lines to fetch meanwhile, one for each step.
        """
        place = where(vectors == WIDEST, 0, _HEIGHT_COUNT) + ((rows - 1) >> 1)
        invoke(self._addresses[place], left, right, out, start, ahead)
