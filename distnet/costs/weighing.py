"""Hand weights to the metrics that take them, and show the others only the targets that count."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.weights import cleared, collapsed, weights_like
from ..tensor.graph import Shape
from .loss import Loss
from .metrics import Metric


def _weights_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # written in C
        return None
    return parameters.get("sample_weight") or parameters.get("weights")


_weights_parameter_of_method = functools.lru_cache(64)(_weights_parameter)


def _with_weights(function: Any, wanted: inspect.Parameter, prediction: Any, y: np.ndarray, weights: Any) -> Any:
    if weights is None and wanted.default is not wanted.empty:
        return function(prediction, y)
    weights = weights_like(np.ones(len(y)) if weights is None else weights.astype(np.float64), y.shape)
    return function(prediction, cleared(y, weights), **{wanted.name: np.broadcast_to(weights, y.shape)})


def _select(kept: np.ndarray, prediction: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places that `kept` marks, as rows. Single elements become a column."""
    if prediction.shape[: kept.ndim] != y.shape[: kept.ndim]:
        raise ValueError(
            "these outputs cannot be paired with the weights of single targets; take `weights` in the metric"
        )
    kept = np.broadcast_to(kept, y.shape[: kept.ndim])
    if kept.ndim == prediction.ndim > 1:
        return prediction[kept][:, None], y[kept][:, None]
    return prediction[kept], y[kept]


def _as_array(sums: Any) -> np.ndarray:
    """A count may stand beside a vector of totals."""
    is_ragged = isinstance(sums, tuple) and len({np.shape(each) for each in sums}) > 1
    return np.array(np.broadcast_arrays(*sums) if is_ragged else sums, np.float64)


def for_metrics(loss: Loss, estimate: Shape, y: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, Any]:
    """The targets in a shape that no metric broadcasts, and weights of 0 for those that the loss leaves out."""
    estimate = (len(y), *estimate[1:])
    y = y.reshape(loss.target_shape(estimate, y.shape))
    return y, loss.weights_of(y, weights, estimate)


def metric_sums(metric: Metric, prediction: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
    """The sums of some rows, or `None` if the metric is shown none of them."""
    if wanted := _weights_parameter_of_method(type(metric).sums):
        return _as_array(_with_weights(metric.sums, wanted, prediction, y, weights))
    if weights is None or weights.all():
        return _as_array(metric.sums(prediction, y))
    kept = weights_like(weights, y.shape) > 0
    is_whole, has_any = kept.reshape(len(y), -1).all(1), kept.reshape(len(y), -1).any(1)
    found = [metric.sums(prediction[is_whole], y[is_whole])] if is_whole.any() else []
    # A row stays one row, whichever others share its block: its pixels that count are laid in a line.
    for row in (slice(index, index + 1) for index in np.flatnonzero(has_any & ~is_whole)):
        pixels = collapsed(kept[row])
        shown = (
            part.reshape(1, *(1,) * (pixels.ndim - 2), -1, *whole.shape[pixels.ndim :])
            for part, whole in zip(_select(pixels, prediction[row], y[row]), (prediction, y), strict=True)
        )
        found.append(metric.sums(*shown))
    sums = [_as_array(each) for each in found]
    if has_any.sum() > is_whole.sum() and any(each.ndim > 1 for each in sums):
        usual = _as_array(metric.sums(prediction[:1], cleared(y, weights)[:1])).shape
        if any(each.shape != usual for each in sums):
            raise ValueError(
                f"{type(metric).__name__} keeps a sum for each output, and some outputs have weight 0; "
                "write sums(self, prediction, target, weights)"
            )
    return functools.reduce(metric.merge, sums) if sums else None


def function_result(name: str, function: Any, prediction: np.ndarray, y: np.ndarray, weights: Any) -> Any:
    """A function's number, or array, for all rows. `sample_weight` is scikit-learn's, with one for each row."""
    wanted = _weights_parameter(function)
    if weights is not None and not weights.any():
        return float("nan")
    if wanted and (weights is None or wanted.name == "weights"):
        if weights is None and wanted.name == "sample_weight" and wanted.default is wanted.empty:
            result = function(prediction, y, sample_weight=np.ones(len(y)))
        else:
            result = _with_weights(function, wanted, prediction, y, weights)
    elif weights is None:
        result = function(prediction, y)
    else:
        weights = weights_like(weights, y.shape)
        weights = collapsed(weights if wanted else weights > 0)
        kept = np.broadcast_to(weights > 0, y.shape[: weights.ndim])
        extra = {"sample_weight": np.broadcast_to(weights, kept.shape)[kept]} if wanted else {}
        result = function(*_select(kept, prediction, y), **extra)
    if (array := np.asarray(result)).dtype.kind not in "fiub":
        raise TypeError(f"the metric {name!r} must return a number or an array of numbers, not {result!r}")
    return float(array.item()) if array.size == 1 else array.copy()


def joined_weights(targets: Sequence[np.ndarray], weights: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The weights of blocks of targets, some of which may have had no mask."""
    blocks = list(zip(targets, weights, strict=True))
    if all(weights is None for _, weights in blocks):
        return None
    each = [weights_like(np.ones(len(y)) if weights is None else weights, y.shape) for y, weights in blocks]
    row = np.broadcast_shapes(*(weights.shape[1:] for weights in each))
    return np.concatenate([np.broadcast_to(weights, (len(weights), *row)) for weights in each])
