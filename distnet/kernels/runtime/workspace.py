"""Scratch memory that is reused as soon as Python lets go of it."""

import math
import mmap
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .processor import LINE_BYTES

_HUGE_PAGE = 1 << 21


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, allocate: Any = np.empty) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= 4 * _HUGE_PAGE else LINE_BYTES
    raw = allocate(size + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % alignment)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return aligned_empty(shape, dtype, np.zeros)


@dataclass
class _Block:
    memory: np.ndarray
    lease: weakref.ref[np.ndarray]


class Workspace:
    """Hands out arrays; a block is free again once its array and all views of it are gone.

    A replayed tape repeats the order of the recording, so the same reuse is safe in it. Tapes may
    share a workspace, since none expects scratch memory to keep its content between runs.
    """

    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        fitting = (b for b in self._blocks if size <= len(b.memory) <= 4 * size + mmap.PAGESIZE)
        block = min((b for b in fitting if b.lease() is None), key=lambda b: len(b.memory), default=None)
        memory = block.memory if block else aligned_zeros((size,), np.uint8)
        # Behind a memoryview, so that NumPy makes the lease the base of every view.
        lease = np.frombuffer(memory.data, np.uint8)
        if block:
            block.lease = weakref.ref(lease)
        else:
            self._blocks.append(_Block(memory, weakref.ref(lease)))
        return np.ndarray(shape, dtype, lease)

    def holds(self, array: np.ndarray) -> bool:
        return array.base is not None and any(block.lease() is array.base for block in self._blocks)
