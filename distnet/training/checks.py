"""Find what is wrong with data: before training where that is cheap, and otherwise when a step fails."""

from typing import Any

import numpy as np

from ..core.arrays import blocks, map_batch
from ..core.tracing import ModelTrace, Rows
from ..core.tree import walk
from ..core.weights import cleared, without_masks
from ..costs.cost import Cost
from ..costs.metrics import AnyMetric, Metric
from ..costs.weighing import metric_sums
from ..data.dataset import Dataset
from ..data.feed import Part
from ..tensor.graph import ordered

_BLOCK_VALUES = 1 << 20


def estimate_shape(cost: Cost, dataset: Dataset, arrays: Any, rows: int, checks_ids: bool = False) -> Any:
    """Trace the cost of a batch of `rows` rows like the first of `arrays`, which raises if they do not fit it."""

    def build(trace: ModelTrace, data: Any) -> Any:
        found = cost.measure_batch(trace, dataset.form, data[0])
        if checks_ids and not trace.runs_users_code:
            trace.samples(
                [x for x in ordered([found.loss]) if x.op == "checked" and x.setting[1].count("whole numbers")]
            )
        return [], None if found.prediction is None else map_batch(lambda y: y.shape, found.prediction)

    with cost.runner() as runner:
        return runner.trace(cost.request([Rows(rows, [array[:1] for array in arrays])], build))[3]


def check_data(cost: Cost, dataset: Dataset, rows: int, first_row: Any = None) -> Any:
    """Shapes, for batches of `rows` rows, and all targets and ids that are in memory. Returns the estimates' shape.

    `first_row` is given where a transform changes rows.
    """
    _, y, weights = dataset.unpack(first_row or dataset.first_row)
    shape = estimate_shape(cost, dataset, first_row or dataset.first_row, rows)
    cost.check_targets(shape, y, weights)
    if dataset.local_rows:
        _, all_y, all_weights = dataset.unpack(dataset.in_memory())
        # Without their weights, there is no telling which targets count.
        has_all = not first_row and all_y is not None and (all_weights is not None or not dataset.has_weights)
        for block in blocks(0, dataset.local_rows, max(1, _BLOCK_VALUES // max(1, np.size(y)))):
            weights = None if all_weights is None else np.ma.filled(all_weights[block], 0)
            if has_all:
                cost.check_targets(shape, *without_masks(all_y[block], weights))
            elif weights is not None:
                cost.check_targets(None, None, weights)
            else:
                break
        if not first_row:
            _check_ids(cost, dataset)
    return shape


def remember_names(model: Any, dataset: Dataset, first_row: Any = None) -> None:
    """Keep the data's names in the model, but for those that a transform, which made `first_row`, has outdated."""
    if not dataset.has_axis_names:
        return
    known = vars(model).get("input_names") or {"inputs": [], "targets": {}}
    earlier = known["inputs"] if len(known["inputs"]) == dataset.input_count else [{}] * dataset.input_count
    given = [*dataset.axis_names["inputs"], dataset.axis_names["targets"]]
    rows = zip(dataset.first_row, first_row or dataset.first_row, strict=False)
    *inputs, targets = (
        _completed(old, new) if _still_describe(new, before.shape, after.shape) else old
        for old, new, (before, after) in zip([*earlier, known["targets"]], given, rows, strict=False)
    )
    vars(model)["input_names"] = {"inputs": inputs, "targets": targets}


def _still_describe(names: dict[str, Any], before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    is_cropped = len(before) == len(after) and all(np.less_equal(after, before))
    return is_cropped and ("columns" not in names or before[-1] == after[-1])


def _completed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Columns that are merely numbered go by position, so the names that the model knew still hold."""
    is_numbered = not any(isinstance(label, str) for label in new.get("columns", ()))
    return old | new | ({"columns": old["columns"]} if is_numbered and "columns" in old else {})


def _check_ids(cost: Cost, dataset: Dataset) -> None:
    """Run each column's extremes through a model that looks ids up, which raises if it has no such id."""
    if any(getattr(function, "looks_up_ids", False) for _, function in walk(cost.estimator)):
        for extreme in (np.min, np.max):
            pairs = zip(dataset.in_memory()[: dataset.input_count], dataset.first_row, strict=False)
            row = [
                first if whole is None or not first.size else extreme(whole, 0, keepdims=True) for whole, first in pairs
            ]
            estimate_shape(cost, dataset, [*row, *dataset.first_row[len(row) :]], 1, checks_ids=True)


def check_metrics(cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric], shape: Any) -> None:
    """Try each `Metric` on one row, so that one which does not suit the data fails now and not after an epoch."""
    _, y, weights = dataset.unpack(dataset.first_row)
    for metric in metrics.values():
        if isinstance(metric, Metric):
            loss, prediction = cost.losses[0], np.full((1, *shape[1:]), 1 / max(2, shape[-1]), cost.estimator.dtype)
            metric.start(loss, cleared(y, weights))
            metric_sums(metric, prediction, y.reshape(loss.target_shape(prediction.shape, y.shape)), weights)


def first_non_finite(dataset: Dataset, arrays: Any, numbers: Any, dtype: np.dtype) -> str | None:
    """`numbers` are the rows' numbers in the data. An array that is not at hand is `None`."""
    arrays, (_, y, weights) = list(arrays), dataset.unpack(arrays)
    if weights is not None:
        arrays[-1] = weights = np.ma.filled(weights, 0)
    if y is not None:
        is_known = weights is not None or not dataset.has_weights
        arrays[dataset.input_count] = cleared(np.ma.filled(y, 0), weights) if is_known else None
    for name, array in zip(dataset.names, arrays, strict=False):
        if array is not None and array.dtype.kind == "f" and array.size:
            limit = np.finfo(dtype).max.astype(np.float64)
            if not -limit <= array.min() <= array.max() <= limit:
                row = int((abs(array) <= limit).reshape(len(array), -1).all(1).argmin())
                hint = " (to leave a target out, mask it or give it weight 0)" * (name == f"{dataset.label}y")
                return f"row {numbers[row]} of {name} holds NaN or infinity, or a value too large for {dtype}{hint}"
    return None


def blame_rows(cost: Cost, dataset: Dataset, part: Part) -> str | None:
    """Why these rows gave a loss that is not finite, if they are the reason."""
    if not len(part.numbers):
        return None
    arrays = [array[part.numbers] for array in part.arrays] if part.is_table else part.arrays
    try:
        if (weights := dataset.unpack(arrays)[2]) is not None and np.isnan(weights).any():
            dataset.read(np.asarray(part.numbers))  # raises if that stands for masked inputs
    except ValueError as error:
        return str(error)
    if found := first_non_finite(dataset, arrays, part.numbers, cost.estimator.dtype):
        return found
    try:
        cost.check_targets(estimate_shape(cost, dataset, arrays, part.rows), *dataset.unpack(arrays)[1:])
    except ValueError as error:
        return str(error)
    return None
