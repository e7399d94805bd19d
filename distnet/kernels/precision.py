"""Operands for bfloat16 products.

The processor multiplies two neighbours along the summed axis at once. Packed into one 32-bit word
they make an array with half that axis, which `product` walks exactly as it does float32.
"""

import math
from typing import Any

import numpy as np

from .runtime.launch import NumbaKernel
from .runtime.tape import empty, launch
from .runtime.threads import share
from .runtime.tracing import Value, traced
from .tile import PAIRS
from .vectors import lanes, load, store, where

COST = 0.55  # of a product, as a share of its time in float32


def round_to_bfloat16(x: Value) -> Value:
    """The bits of a float32 whose upper half is the nearest bfloat16, ties to even."""
    bits = x.view(PAIRS)
    return where(x != x, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))


@traced
def _pair(first: Any, second: Any) -> Any:
    return (round_to_bfloat16(first) >> 16) | (round_to_bfloat16(second) & 0xFFFF0000)


@traced
def _pair_neighbours(low: Any, high: Any) -> Any:
    picks = list(range(2 * low.lanes))
    return _pair(low.shuffle(picks[::2], high), low.shuffle(picks[1::2], high))


@NumbaKernel
def _pair_last_axis(task: Any, x: Any, out: Any, rows: int, length: int) -> None:
    size, words = lanes(x), (length + 1) // 2
    for row in range(*share(task, rows)):
        for at in range(0, words, size):
            source, left = row * length + 2 * at, length - 2 * at
            paired = _pair_neighbours(load(x, source, left), load(x, source + size, left - size))
            store(out, row * words + at, paired, words - at)


@NumbaKernel
def _pair_inner_axis(task: Any, x: Any, out: Any, outer: int, length: int, inner: int) -> None:
    words = (length + 1) // 2
    for row in range(*share(task, outer * words)):
        source = (row // words * length + row % words * 2) * inner
        has_second = row % words * 2 + 1 < length
        for at in range(0, inner, lanes(x)):
            second = load(x, source + inner + at, inner - at if has_second else 0)
            store(out, row * inner + at, _pair(load(x, source + at, inner - at), second), inner - at)


def pairs(x: np.ndarray, axis: int) -> np.ndarray:
    """Round contiguous float32 to bfloat16, in pairs along `axis`. An odd length gains a zero."""
    axis %= x.ndim
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    out = empty((*x.shape[:axis], (length + 1) // 2, *x.shape[axis + 1 :]), PAIRS)
    if inner == 1:
        launch(_pair_last_axis, x, out, outer, length, work=x.size // 4)
    else:
        launch(_pair_inner_axis, x, out, outer, length, inner, work=x.size // 4)
    return out
