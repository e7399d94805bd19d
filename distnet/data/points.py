"""Points that are drawn as they are needed."""

import copy
from typing import Any

import numpy as np

from ..core.arguments import whole_number
from ..kernels.randomness import derive_key
from .protocol import Source


def _mixed(key: Any, counters: np.ndarray) -> np.ndarray:
    """SplitMix64 in NumPy, since rows are read in a thread that may not launch kernels."""
    x = key + (counters.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


class RandomPoints(Source):
    """`count` points, uniform in the box from `low` to `high`, which training draws anew for each pass over them.

    They follow from the seeds, the pass and the row's number. Validation, `evaluate` and `predict` always see the same.
    """

    _reads_any_rows = True

    def __init__(self, low: Any, high: Any, count: int, *, seed: int = 0) -> None:
        if np.ndim(low) and np.ndim(high) and np.shape(low) != np.shape(high):
            raise ValueError(f"low has shape {np.shape(low)}, but high has {np.shape(high)}; give both for each axis")
        self.low, self.high = (np.array(each, np.float64) for each in np.broadcast_arrays(*np.atleast_1d(low, high)))
        if not (np.isfinite(np.stack([self.low, self.high])).all() and (self.low <= self.high).all()):
            raise ValueError(f"low and high must be finite, with low at most high, not {low} and {high}")
        self.shape, self.dtype = (whole_number("count", count), *self.low.shape), np.dtype(np.float64)
        self._key, self._origin = derive_key("points", whole_number("seed", seed, least=0)), self

    def redrawn(self, key: int) -> Source:
        other = copy.copy(self)
        other._key = derive_key(self._key, key)
        return other

    def read(self, rows: np.ndarray) -> np.ndarray:
        low, high = np.asarray(self._origin.low), np.asarray(self._origin.high)  # a callback may move them
        bits = _mixed(_mixed(np.uint64(self._key), rows)[:, None], np.arange(low.size))
        return low + (high - low) * ((bits >> 11) * 2.0**-53).reshape(len(rows), *low.shape)

    def needs_main_thread(self) -> bool:
        return False
