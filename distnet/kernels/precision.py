"""Operands for bfloat16 products.

The processor multiplies two neighbours along the summed axis at once. Packed into one 32-bit word
they make an array with half that axis, which `product` walks exactly as it does float32.
"""

import math
from typing import Any

import numpy as np

from .runtime.launch import Kernel
from .runtime.tape import empty, launch
from .runtime.tracing import Pointer, Value, loop, quotient, share
from .tile import PAIRS
from .vectors import lanes, load, store, where

COST = 0.7  # of a product with its conversions, as a share of its time in float32


def round_to_bfloat16(x: Value) -> Value:
    """The bits of a float32 whose upper half is the nearest bfloat16, ties to even."""
    bits = x.view(PAIRS)
    return where(x != x, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))


def _pair(first: Value, second: Value) -> Value:
    return (round_to_bfloat16(first) >> 16) | (round_to_bfloat16(second) & 0xFFFF0000)


@Kernel
def _pair_last_axis(task: Any, x: Pointer, out: Pointer, rows: Value, length: Value) -> None:
    size, words, picks = lanes(x), (length + 1) // 2, list(range(2 * lanes(x)))
    for row in loop(*share(task, rows)):
        for at in loop(0, words, size):
            source, left = x + (row * length + 2 * at), length - 2 * at
            low, high = load(source, 0, left), load(source, size, left - size)
            paired = _pair(low.shuffle(picks[::2], high), low.shuffle(picks[1::2], high))
            store(out, row * words + at, paired, words - at)


@Kernel
def _pair_inner_axis(task: Any, x: Pointer, out: Pointer, outer: Value, length: Value, inner: Value) -> None:
    words = (length + 1) // 2
    for row in loop(*share(task, outer * words)):
        block = quotient(row, words)
        place = 2 * (row - block * words)
        source, second_length = x + (block * length + place) * inner, where(place + 1 < length, inner, 0)
        for at in loop(0, inner, lanes(x)):
            paired = _pair(load(source, at, inner - at), load(source + inner, at, second_length - at))
            store(out, row * inner + at, paired, inner - at)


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
