"""Augmentation whose randomness belongs to each row's place in the global batch, not to a rank."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from ..core.arrays import like_batch, map_batch, members, numeric_batch, numeric_or_masked
from ..core.form import weights_of_each
from ..core.opaque import ForwardContext
from ..core.weights import cleared, collapsed, weights_like, without_masks
from ..kernels.randomness import derive_key
from ..tensor.opaque import RowsHere
from .dataset import Dataset
from .moving import moved_weights
from .parts import Part

# (x, y, random) -> (x, y), or (x, y, weights, random) -> (x, y, weights), or without targets (x, random) -> x
Transform = Callable[..., Any]


class RowRandom:
    """Each call draws for every row at once: the result has shape `(rows, *shape)`."""

    def __init__(self, seed: int, step: int, first_row: int, rows: int, stream: tuple[str, ...] = ()) -> None:
        here, key = RowsHere(rows, rows, 0, first_row, None), derive_key("transform", seed, *stream)
        self._context, self._rows = ForwardContext(np.dtype(np.float64), here, key=key, step=step), rows

    def uniform(self, low: float = 0.0, high: float = 1.0, shape: tuple[int, ...] = ()) -> np.ndarray:
        return low + (high - low) * self._context.random((self._rows, *np.atleast_1d(shape).astype(int).tolist()))

    def integers(self, low: int, high: int, shape: tuple[int, ...] = ()) -> np.ndarray:
        """From `low` to `high - 1`."""
        return low + (self.uniform(shape=shape) * (high - low)).astype(np.int64)

    def normal(self, mean: float = 0.0, scale: float = 1.0, shape: tuple[int, ...] = ()) -> np.ndarray:
        radius = np.sqrt(-2 * np.log1p(-self.uniform(shape=shape)))
        return mean + scale * radius * np.cos(self.uniform(0, 2 * np.pi, shape))


def _arguments_needed(transform: Transform) -> int:
    if type(transform) is FunctionType and not hasattr(transform, "__wrapped__"):  # much quicker than a signature
        return transform.__code__.co_argcount - len(transform.__defaults__ or ())
    parameters = inspect.signature(transform).parameters.values()
    return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters)


def _without_single_target(part: Part, dataset: Dataset, transform: Transform, random: RowRandom) -> Part:
    """With no targets, or a tuple of them. Weights stay where they are."""
    x, y, weights = dataset.unpack(part.arrays)
    pairs, rows = weights_of_each(y, weights), len(part.arrays[0])
    given = [np.array(cleared(*pair)) for pair in pairs]
    if y is None and _arguments_needed(transform) == 2:
        result = transform(map_batch(np.array, x), random), None
    else:
        result = transform(map_batch(np.array, x), None if y is None else like_batch(y, given), random)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("transform(x, y, random) must return (x, y)")
    inputs = members(numeric_batch(result[0], "the transform's x"))
    targets = () if y is None else members(numeric_batch(result[1], "the transform's targets"))
    is_alike = (len(inputs), len(targets)) == (dataset.input_count, len(given))
    if not is_alike or any(len(array) != rows for array in (*inputs, *targets)):
        raise ValueError("a transform must return as many arrays, and as many rows, as it was given")
    for (old, own), new in zip(pairs, targets, strict=True):
        if own is not None and own.size > rows and not np.array_equal(cleared(old, own), new):
            raise ValueError(
                "the transform changed one of several arrays of targets whose elements have masks or weights, and "
                "those cannot follow; join the targets into one array"
            )
    return part._replace(arrays=[*inputs, *targets, *(() if weights is None else members(weights))])


def transformed(part: Part, dataset: Dataset, transform: Transform, seed: int, step: int) -> Part:
    """The transform gets copies of this rank's rows. Weights of pixels go where it moves their targets."""
    x, y, weights = dataset.unpack(part.arrays)
    if y is None or isinstance(y, tuple):
        random = RowRandom(seed, step, part.first_row, len(part.arrays[0]), (dataset.names[0],))
        return _without_single_target(part, dataset, transform, random)

    def call(*targets: np.ndarray) -> tuple[tuple[np.ndarray, ...], list[np.ndarray]]:
        random = RowRandom(seed, step, part.first_row, len(y))
        result = transform(map_batch(np.array, x), *map(np.array, targets), random)
        if not (isinstance(result, tuple) and len(result) == 1 + len(targets)):
            given = "x, y" if len(targets) == 1 else "x, y, weights"
            raise TypeError(f"transform({given}, random) must return ({given})")
        inputs = members(numeric_batch(result[0], "the transform's x"))
        rest = [numeric_or_masked(item, "the transform's targets") for item in result[1:]]
        if len(inputs) != dataset.input_count or any(len(array) != len(y) for array in (*inputs, *rest)):
            raise ValueError("a transform must return as many inputs, and as many rows, as it was given")
        return inputs, rest

    def again(targets: np.ndarray) -> tuple[bool, np.ndarray]:
        other_inputs, (found,) = call(targets)
        pairs = zip(inputs, other_inputs, strict=True)
        return all(np.array_equal(*pair) or np.array_equal(*pair, equal_nan=True) for pair in pairs), np.asarray(found)

    is_valid = weights is None or 0 <= weights.min(initial=0) <= weights.max(initial=0) < np.inf
    if _arguments_needed(transform) == 4:
        spread = weights_like(np.ones(len(y)) if weights is None else weights.astype(np.float64), y.shape)
        inputs, (result, weights) = call(cleared(y, spread), np.broadcast_to(spread, y.shape))
        weights = collapsed(np.ma.filled(weights, 0))
    elif weights is None or weights.ndim == 1 or (spread := weights_like(weights, y.shape)).size == len(y):
        inputs, (result,) = call(y if weights is None else cleared(y, weights_like(weights, y.shape)))
    else:
        inputs, (result,) = call(y := cleared(y, spread))
        weights = collapsed(moved_weights(again, y, spread, np.asarray(result))) if is_valid else None
    if not is_valid:
        weights = np.full(len(y), np.nan)  # whatever the transform made of them, the step is refused
    result, weights = without_masks(result, weights)
    return part._replace(arrays=[*inputs, result] if weights is None else [*inputs, result, weights])
