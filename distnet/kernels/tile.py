"""The register tile: a few rows of a matrix product, summed without touching memory.

For each step along the depth, a tile loads up to `WIDEST` vectors from a row of the right operand
and multiplies them by one number from each of its rows of the left operand.
"""

import functools
import operator
from typing import Any

import numpy as np
from llvmlite import ir

from .activations import relu
from .runtime.arguments import INTEGER, Fixed
from .runtime.cache import Code
from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES, VECTOR_BYTES, VECTOR_REGISTERS, lanes_of
from .runtime.tracing import (
    INDEX,
    Pointer,
    Value,
    Variable,
    builder,
    call,
    constant,
    invoke,
    loop,
    minimum,
    otherwise,
    outline,
    quotient,
    when,
)
from .vectors import broadcast, in_order, load, prefetch, stack_array, store, where, whole_or_masked

WIDEST = VECTOR_REGISTERS // 8
# Rows for 0, 1, 2... vectors: three quarters of the registers hold sums, and each row needs a pointer.
HEIGHTS = tuple(min(10, VECTOR_REGISTERS * 3 // 4 // max(1, vectors)) for vectors in range(WIDEST + 1))
_SHARES_LAST_ROWS = 2 * WIDEST < 8  # as 4 and 4, not 6 and 2: fewer than 8 sums wait for each other
DEEPEST = 512
STEPS_IN_TURN = 4 // WIDEST  # of a tile's loop, whose own instructions would else hold up a narrow one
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
def _tile(_task: Any, height: int, vectors: int, count: Value, left: Any, right: Any, out: Any, *others: Any) -> None:
    """`count` tiles, one below the other."""
    start, (ahead_base, ahead_lines, lines_per_tile) = others
    emit = outline if STEPS_IN_TURN == 1 else operator.call  # a short turn has no time for spilled pointers
    for tile in loop(0, count):
        own_left, own_out = ((base, rows + tile * height, *rest) for base, rows, *rest in (left, out))
        emit(
            _emit_tile,
            height,
            vectors,
            own_left,
            right,
            own_out,
            start,
            (ahead_base, ahead_lines + tile * lines_per_tile),
        )


def _emit_tile(height: int, vectors: int, left: Any, right: Any, out: Any, start: Any, ahead: Any) -> None:
    left_base, left_rows, left_steps, depth = left
    (panel, panel_stride), (out_base, out_rows, columns, rectifies) = right, out
    (start_base, start_is_out), (ahead_base, ahead_lines) = start, ahead
    width, last = lanes_of(out_base.dtype), vectors - 1

    sums = [[Variable(broadcast(out_base, 0)) for _ in range(vectors)] for _ in range(height)]

    def begin(source: Pointer, rows: list[list[Variable]], mask: Value | None) -> None:
        for v in range(vectors):
            first = load(source, v * width, mask if v == last else None)
            for row_sums in rows:
                row_sums[v].value = first

    def add(step: Value) -> None:
        source, offset = panel + step * panel_stride, left_steps[step]
        across = [load(source, v * width) for v in range(vectors)]
        for row_start, row_sums in zip(row_starts, sums, strict=True):
            number = row_start[offset].splat(width)
            for vector, total in zip(across, row_sums, strict=True):
                summed = _multiply_add(number, vector, total.value)
                total.value = in_order(summed) if STEPS_IN_TURN > 1 else summed

    for mask in whole_or_masked(columns - last * width, width):
        with when(start_is_out != 0):
            for row, row_sums in enumerate(sums):
                begin(out_base + out_rows[row], [row_sums], mask)
        with otherwise():
            begin(start_base, sums, mask)
    for row in range(height):
        target = out_base + out_rows[row]
        for v in range(0, vectors, LINE_BYTES // VECTOR_BYTES):
            prefetch(target, v * width, write=True)
    row_starts, turns = [left_base + left_rows[row] for row in range(height)], depth // STEPS_IN_TURN
    for turn in loop(0, turns):
        if vectors == WIDEST:
            prefetch(ahead_base, ahead_lines[turn], locality=2)
        for within in range(STEPS_IN_TURN):
            add(turn * STEPS_IN_TURN + within)
    for step in loop(turns * STEPS_IN_TURN, depth) if STEPS_IN_TURN > 1 else ():
        add(step)
    with when(rectifies != 0):
        for total in (total for row_sums in sums for total in row_sums):
            total.value = relu(total.value, None)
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
    operands = (dtype, INDEX, INDEX, INTEGER), (dtype, INTEGER), (out, INDEX, INTEGER, INTEGER), (out, INTEGER)
    return _tile.code(Fixed(height), Fixed(vectors), INTEGER, *operands, (dtype, INDEX, INTEGER))


@functools.lru_cache(maxsize=1024)
def tile_codes(dtype: np.dtype, columns: int, rows: int | None = None) -> tuple[Code | int, ...]:
    """The tiles that `Tiles` needs for a result so wide, and only those. Give `rows` if they are done in one run."""
    whole_panels, rest = divmod(-(-columns // lanes_of(dtype)), WIDEST)
    codes: list[Code | int] = []
    for vectors in (WIDEST if whole_panels else 0, rest):
        tallest = HEIGHTS[vectors] if vectors else 0
        used = range(tallest + 1) if rows is None or not vectors else (min(rows, tallest), rows % tallest)
        heights = {count + count % 2 for count in used}
        heights |= {4} if _SHARES_LAST_ROWS and vectors == WIDEST and {2, tallest} <= heights else set()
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
        out: base, row offsets, columns, and 1 to apply ReLU.
        start: one row of biases and 0, or the base of `out` and 1.
        ahead: base and offsets of cache lines to fetch meanwhile, one for each turn; how far on the next tile's begin.
        """
        tallest, done = self.height(vectors), Variable(0)
        whole = quotient(rows + 1, tallest)
        rest = ((rows + 1) & -2) - whole * tallest
        runs = (whole, tallest), (minimum(rest, 1), rest)
        if _SHARES_LAST_ROWS:
            is_short = (vectors == WIDEST) & (rest == 2) & (whole != 0)
            runs = where(is_short, ((whole - 1, tallest), (2, 4)), runs)
        for count, height in runs:
            with when(count != 0):
                place = where(vectors == WIDEST, 0, _HEIGHT_COUNT) + ((height - 1) >> 1)
                own_left, own_out = ((base, offsets + done.value, *more) for base, offsets, *more in (left, out))
                invoke(self._addresses[place], count, own_left, right, own_out, start, ahead)
                done.value += count * height
