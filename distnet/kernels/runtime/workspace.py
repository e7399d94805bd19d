"""Scratch memory that is reused as soon as Python lets go of it."""

import math
import mmap
import weakref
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


class Workspace:
    """Hands out arrays; a block is free again once its array and all views of it are gone.

    A replayed tape repeats the order of the recording, so the same reuse is safe in it. Tapes may
    share a workspace, since none expects scratch memory to keep its content between runs.
    """

    def __init__(self) -> None:
        self.size = 0  # in bytes, of all blocks
        self._free: dict[int, list[np.ndarray]] = {}  # by size
        self._leases: dict[int, weakref.ref[np.ndarray]] = {}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size, leases = max(1, math.prod(shape) * np.dtype(dtype).itemsize), self._leases
        fitting = (each for each, blocks in self._free.items() if blocks and size <= each <= 4 * size + mmap.PAGESIZE)
        blocks = self._free.setdefault(min(fitting, default=size), [])
        block = blocks.pop() if blocks else self.new_block(size)
        # Behind a memoryview, so that NumPy makes the lease the base of every view.
        lease = np.frombuffer(block.data, np.uint8)
        key = id(lease)

        def give_back(_lease: object) -> None:
            del leases[key]
            blocks.append(block)

        leases[key] = weakref.ref(lease, give_back)
        return np.ndarray(shape, dtype, lease)

    def new_block(self, size: int) -> np.ndarray:
        self.size += size
        return aligned_zeros((size,), np.uint8)

    def leases(self) -> list[np.ndarray | None]:
        """Whoever keeps this list keeps every block that is now in use from being handed out again."""
        return [lease() for lease in self._leases.copy().values()]

    def holds(self, array: np.ndarray) -> bool:
        return id(array.base) in self._leases
