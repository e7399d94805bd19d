"""Tables of offsets, which let one kernel walk any strided view: transposed, padded or windowed."""

import functools
import math

import numpy as np

_LARGEST_CACHED = 1 << 16


def offsets(array: np.ndarray, axes: slice) -> np.ndarray:
    """Where each index along `axes` lies, in elements. The last entry is repeated once."""
    shape, strides = array.shape[axes], array.strides[axes]
    steps = tuple(stride // array.itemsize for stride in strides)
    return (_cached_table if math.prod(shape) <= _LARGEST_CACHED else _table)(shape, steps)


def _table(shape: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
    table = np.zeros(1, np.int64)
    for size, step in zip(shape, steps, strict=True):
        table = np.add.outer(table, np.arange(size) * step).ravel()
    return np.append(table, table[-1:])


_cached_table = functools.lru_cache(maxsize=256)(_table)


def strided(array: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> np.ndarray:
    """Another view of a contiguous array's memory. NumPy checks that it stays inside."""
    return np.ndarray(shape, array.dtype, array, offset, strides) if array.size else np.empty(shape, array.dtype)
