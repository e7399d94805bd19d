"""Augmentation whose randomness belongs to each row's place in the global batch, not to a rank."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import map_batch, members, numeric, numeric_batch
from ..core.context import Context
from ..kernels.randomness import derive_key
from .dataset import Dataset
from .feed import Part

Transform = Callable[[Any, Any, "RowRandom"], Any]


class RowRandom:
    """Each call draws for every row at once: the result has shape `(rows, *shape)`."""

    def __init__(self, seed: int, step: int, first_row: int, rows: int) -> None:
        place = np.array([derive_key("transform", seed), step, first_row])
        self._context, self._rows = Context(np.dtype(np.float64), place=place, local_rows=rows), rows

    def uniform(self, low: float = 0.0, high: float = 1.0, shape: tuple[int, ...] = ()) -> np.ndarray:
        return low + (high - low) * self._context.random((self._rows, *np.atleast_1d(shape).astype(int).tolist()))

    def integers(self, low: int, high: int, shape: tuple[int, ...] = ()) -> np.ndarray:
        """From `low` to `high - 1`."""
        return low + (self.uniform(shape=shape) * (high - low)).astype(np.int64)

    def normal(self, mean: float = 0.0, scale: float = 1.0, shape: tuple[int, ...] = ()) -> np.ndarray:
        radius = np.sqrt(-2 * np.log1p(-self.uniform(shape=shape)))
        return mean + scale * radius * np.cos(self.uniform(0, 2 * np.pi, shape))


def transformed(part: Part, dataset: Dataset, transform: Transform, seed: int, step: int) -> Part:
    """`transform(x, y, random)` gets copies of this rank's rows, and returns `(x, y)`."""
    x, y, weights = dataset.unpack(part.arrays)
    result = transform(map_batch(np.array, x), np.array(y), RowRandom(seed, step, part.first_row, len(y)))
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("transform(x, y, random) must return (x, y)")
    arrays = [*members(numeric_batch(result[0], "the transform's x")), numeric(result[1], "the transform's y")]
    if len(arrays) != dataset.input_count + 1 or any(len(array) != len(y) for array in arrays):
        raise ValueError("a transform must return as many inputs, and as many rows, as it was given")
    return part._replace(arrays=arrays if weights is None else [*arrays, weights])
