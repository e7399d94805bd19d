"""Weights of targets: those that users give, and the zeros that masks stand for."""

from typing import Any

import numpy as np

from .arrays import is_several, numeric_or_masked
from .errors import ShapeError
from .matching import known_names, matched
from .names import as_table
from .stored import is_xarray

Shape = tuple[int, ...]


def _fits(weights: Shape, targets: Shape) -> bool:
    return len(weights) <= len(targets) and all(
        size in (1, wanted) for size, wanted in zip(weights, targets, strict=False)
    )


def shape_with_rows(weights: Shape, targets: Shape, name: str) -> Shape:
    """The weights' shape with the batch axis first. A map such as (height, width) gets one of size 1."""
    if sum(size > 1 for size in weights) < 2 or weights[0] == 1:
        return weights
    starts = [start for start in range(len(targets)) if _fits(weights, targets[start:])]
    if len(starts) > 1:
        raise ShapeError(
            f"{name} of shape {weights} fits the targets' {targets} in more than one way; give it axes of size 1, "
            f"as in {name}[None] for one map that all rows share, or {name}[..., None] for weights of each row"
        )
    return (1,) * starts[0] + weights if starts else weights


def masked_where_nan(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f" and (gaps := np.isnan(np.ma.getdata(array))).any():
        return np.ma.MaskedArray(array, gaps | np.ma.getmask(array))
    return array


def collapsed(array: np.ndarray, least_axes: int = 1) -> np.ndarray:
    """Without the last axes along which nothing changes, so that a pixel's classes share one weight."""
    while array.ndim > least_axes and array.shape[-1] and (array == array[..., :1]).all():
        array = array[..., 0]
    return array


def _padded(array: np.ndarray, axes: int) -> np.ndarray:
    return array.reshape(array.shape + (1,) * (axes - array.ndim))


def without_masks(y: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Plain arrays, in which a masked target or weight is 0 and has weight 0."""
    if isinstance(weights, np.ma.MaskedArray):
        weights = weights.filled(0)
    if not isinstance(y, np.ma.MaskedArray):
        return y, weights
    if not np.ma.is_masked(y):
        return y.data, weights
    kept = collapsed(~np.ma.getmaskarray(y))
    if weights is None:
        return y.filled(0), kept
    axes = max(kept.ndim, weights.ndim)
    if not _fits(weights.shape, _padded(y, axes).shape):
        raise ShapeError(f"sample_weight's shape {weights.shape} does not start that of the masked targets, {y.shape}")
    return y.filled(0), np.where(_padded(kept, axes), _padded(weights, axes), 0)


def weights_like(weights: np.ndarray, targets: Shape) -> np.ndarray:
    """With the targets' number of axes. Where a loss weighs other things than its targets, each row's mean."""
    if not _fits(weights.shape, targets + (1,) * (weights.ndim - len(targets))):
        weights = weights.reshape(len(weights), -1).mean(1)
    return _padded(weights.reshape(weights.shape[: len(targets)]), len(targets))


def cleared(y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """With 0 in place of whatever the targets of weight 0 hold."""
    return y if weights is None or weights.all() else np.where(weights_like(weights, y.shape) != 0, y, y.dtype.type(0))


def only_weighted(y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """For checks: `y` with a target that counts in place of each that does not, or no rows if none counts."""
    if weights is None or weights.all():
        return y
    kept = collapsed(weights_like(weights, y.shape) != 0)
    kept = np.broadcast_to(kept, y.shape[: kept.ndim])
    if not kept.any():
        return y[:0]
    return np.where(_padded(kept, y.ndim), y, y[np.unravel_index(kept.argmax(), kept.shape)])


def _with_gaps(data: Any, name: str) -> np.ndarray:
    array = numeric_or_masked(data, name)
    return masked_where_nan(array) if is_xarray(data) else array


def plain_batch(model: Any, x: Any, y: Any, sample_weight: Any = None) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Users' batch as `x` in the order that `model` knows, plain targets, and weights with a row for each target."""
    if type(x) is not np.ndarray or type(y) is not np.ndarray or not isinstance(sample_weight, np.ndarray | None):
        inputs = [as_table(item) for item in (x if is_several(x) else (x,))]
        inputs, y, sample_weight = matched(inputs, y, sample_weight, known_names(model, inputs))
        x = tuple(inputs) if is_several(x) else inputs[0]
    y = _with_gaps(y, "y")
    if sample_weight is None:
        return x, *without_masks(y, None)
    weights = np.ma.filled(_with_gaps(sample_weight, "sample_weight"), 0)
    weights = weights.reshape(shape_with_rows(weights.shape, y.shape, "sample_weight"))
    if len(weights) not in (1, len(y)):
        raise ShapeError(f"y has {len(y)} rows, but sample_weight has {len(weights)}; they must match")
    return x, *without_masks(
        y, np.broadcast_to(weights, (len(y), *weights.shape[1:])) if len(weights) == 1 else weights
    )
