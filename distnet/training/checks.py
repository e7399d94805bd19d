"""Find what is wrong with data: before training where that is cheap, and otherwise when a step fails."""

from typing import Any

import numpy as np

from ..core import inference
from ..core.arrays import Batch, shape_of
from ..core.tree import walk
from ..costs.cost import Cost
from ..costs.cross_entropy import Classification
from ..costs.metrics import AnyMetric, Metric
from ..data.dataset import Dataset
from ..data.feed import Part

_BLOCK_VALUES = 1 << 20


def estimate_shape(cost: Cost, x: Batch) -> Any:
    """Run one row through the model, which raises if it does not fit."""
    runner = inference.acquire(cost.scorer)
    cost.check_scores(scores := runner.run(cost.scorer, x))
    inference.release(cost.scorer, runner)
    return shape_of(scores)


def check_data(cost: Cost, dataset: Dataset, first_row: Any = None) -> None:
    """Shapes, and all targets that are in memory. `first_row` is given where a transform changes rows."""
    x, y, weights = dataset.unpack(first_row or dataset.first_row)
    shape = estimate_shape(cost, x)
    cost.check_targets(shape, y, weights)
    if dataset.local_rows:
        _, all_y, all_weights = dataset.unpack(dataset.in_memory())
        for block in inference.blocks(0, dataset.local_rows, max(1, _BLOCK_VALUES // max(1, y.size))):
            cost.check_targets(
                shape,
                y if first_row or all_y is None else all_y[block],
                None if all_weights is None else all_weights[block],
            )
        if not first_row:
            _check_ids(cost, dataset)


def _check_ids(cost: Cost, dataset: Dataset) -> None:
    """Run each column's extremes through a model that looks ids up, which raises if it has no such id."""
    functions = [function for _, function in walk(cost.scorer)]
    looks_up = any(getattr(function, "takes_ids", False) and function.own_parameters for function in functions)
    if looks_up and all(function.is_built_in for function in functions):
        for extreme in (np.min, np.max):
            pairs = zip(dataset.in_memory(), dataset.first_row, strict=True)
            row = [
                first if whole is None or not first.size else extreme(whole, 0, keepdims=True) for whole, first in pairs
            ]
            cost.scorer.output(dataset.unpack(row)[0])


def check_metrics(cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric]) -> None:
    """Try each `Metric` on one row, so that one which does not suit the data fails now and not after an epoch."""
    x, y, _ = dataset.unpack(dataset.first_row)
    prediction = cost.estimator.output(x)
    if isinstance(cost.loss, Classification) and not cost.estimates_probabilities:
        prediction = cost.loss.probabilities(prediction)
    for metric in metrics.values():
        if isinstance(metric, Metric):
            metric.start(cost.loss, y)
            metric.sums(prediction, y.reshape(cost.loss.target_shape(prediction.shape, y.shape)))


def first_non_finite(dataset: Dataset, arrays: Any, numbers: Any, dtype: np.dtype) -> str | None:
    """`numbers` are the rows' numbers in the data."""
    for name, array in zip(dataset.names, arrays, strict=True):
        if array is not None and array.dtype.kind == "f" and array.size:
            limit = np.finfo(dtype).max.astype(np.float64)
            if not -limit <= array.min() <= array.max() <= limit:
                row = int((abs(array) <= limit).reshape(len(array), -1).all(1).argmin())
                return f"row {numbers[row]} of {name} holds NaN or infinity, or a value too large for {dtype}"
    return None


def blame_rows(cost: Cost, dataset: Dataset, part: Part) -> str | None:
    """Why these rows gave a loss that is not finite, if they are the reason."""
    if not len(part.numbers):
        return None
    arrays = [array[part.numbers] for array in part.arrays] if part.is_table else part.arrays
    if found := first_non_finite(dataset, arrays, part.numbers, cost.estimator.dtype):
        return found
    x, y, weights = dataset.unpack([array[:1] for array in arrays])[0], *dataset.unpack(arrays)[1:]
    try:
        cost.check_targets(estimate_shape(cost, x), y, weights)
    except ValueError as error:
        return str(error)
    return None
