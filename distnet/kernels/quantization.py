"""float32 numbers in 4 bits each, for local SGD on a slow network.

A tile is 64 rows of 16 numbers. Each column becomes a step size and 8 words, which hold 64 multiples of it
from -7 to 7. The layout does not depend on the width of the processor's vectors.
"""

from typing import Any

import numpy as np

from .runtime.launch import Kernel
from .runtime.tape import launch
from .runtime.tracing import Pointer, Value, Variable, loop, share
from .vectors import broadcast, lanes, load, maximum, store, where

_COLUMNS, _WORDS, _CODES_IN_WORD, _LARGEST_MULTIPLE = 16, 8, 8, 7
TILE, _TILE_WORDS = _COLUMNS * _WORDS * _CODES_IN_WORD, _COLUMNS * (1 + _WORDS)


def _pack_word(x: Pointer, residual: Pointer, at: Value, size: Value, step: Value) -> Value:
    word, inverse = step.view(np.uint32) & 0, where(step > 1e-30, 1 / step, 0)
    for code in range(_CODES_IN_WORD):
        place = at + code * _COLUMNS
        wanted = load(x, place, size - place) + load(residual, place, size - place)
        shifted = (wanted * inverse + 8.5).astype(np.int32)
        store(residual, place, wanted - (shifted - 8).astype(np.float32) * step, size - place)
        word = word | (shifted.view(np.uint32) << 4 * code)
    return word


def _unpack_word(word: Value, step: Value, out: Pointer, at: Value, size: Value) -> None:
    for code in range(_CODES_IN_WORD):
        multiple, place = ((word >> 4 * code) & 15).view(np.int32) - 8, at + code * _COLUMNS
        store(out, place, multiple.astype(np.float32) * step, size - place)


@Kernel
def _quantize(task: Any, x: Pointer, residual: Pointer, out: Pointer, size: Value) -> None:
    for tile in loop(*share(task, (size + TILE - 1) // TILE)):
        for column in loop(0, _COLUMNS, lanes(x)):
            first, target, largest = tile * TILE + column, out + tile * _TILE_WORDS + column, Variable(broadcast(x, 0))
            for at in loop(first, first + TILE, _COLUMNS):
                largest.value = maximum(abs(load(x, at, size - at) + load(residual, at, size - at)), largest.value)
            step = largest.value / _LARGEST_MULTIPLE
            store(target, 0, step.view(np.uint32))
            for word in loop(0, _WORDS):
                packed = _pack_word(x, residual, first + word * (_CODES_IN_WORD * _COLUMNS), size, step)
                store(target, (1 + word) * _COLUMNS, packed)


@Kernel
def _restore(task: Any, words: Pointer, out: Pointer, size: Value) -> None:
    for tile in loop(*share(task, (size + TILE - 1) // TILE)):
        for column in loop(0, _COLUMNS, lanes(out)):
            first, source = tile * TILE + column, words + tile * _TILE_WORDS + column
            step = load(source, 0).view(np.float32)
            for word in loop(0, _WORDS):
                packed = load(source, (1 + word) * _COLUMNS)
                _unpack_word(packed, step, out, first + word * (_CODES_IN_WORD * _COLUMNS), size)


def words_for(size: int) -> int:
    """How many `uint32` hold so many numbers."""
    return -(-size // TILE) * _TILE_WORDS


def quantize(x: np.ndarray, residual: np.ndarray, out: np.ndarray) -> None:
    """Round `x + residual`, which must be finite, and keep in `residual` what the rounding lost."""
    launch(_quantize, x, residual, out, x.size, work=x.size)


def restore(words: np.ndarray, out: np.ndarray) -> None:
    launch(_restore, words, out, out.size, work=out.size // 2)
