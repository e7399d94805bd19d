"""Find what is wrong with data: before training where that is cheap, and otherwise when a step fails."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import blocks
from ...core.form import Form, weights_of_each
from ...core.tracing import ModelTrace, Rows
from ...core.tree import walk
from ...core.weights import cleared, without_masks
from ...costs.cost import Cost
from ...costs.metrics import AnyMetric, Metric, output_of
from ...costs.weighing import for_metrics, metric_sums
from ...data.dataset import Dataset
from ...data.parts import Part
from ...data.sets import DataSets
from ...tensor.graph import Shape, ordered

_BLOCK_VALUES = 1 << 20


class Outline(NamedTuple):
    """What a trace of a cost shows."""

    shapes: Any  # of the estimates, if there are any
    terms: tuple[str, ...]


def data_for(cost: Cost, x: Any, y: Any = None, sample_weight: Any = None, label: str = "") -> DataSets:
    if isinstance(x, dict):
        cost.require_data(is_dict=True, has_targets=y is not None, label=label)
    return DataSets(x, y, sample_weight, label, cost.parametrized, cost.scores_outputs_apart)


def require_rows(cost: Cost, data: DataSets) -> None:
    """Once the shards have been joined."""
    for dataset in data.sets:
        dataset.require_rows()
    cost.require_data(bool(data.names), dataset.has_targets, dataset.label)


def outline(
    cost: Cost, form: Any, batch: Sequence[Rows], id_rows: Sequence[Rows] = (), has_metrics: bool = False
) -> Outline:
    """Trace the cost of a batch whose rows are like the first of these, which raises if they do not fit it.

    So does an id that the model lacks, in one of the `id_rows`.
    """

    def build(trace: ModelTrace, data: Any) -> Any:
        found = (cost.measure_for_metrics if has_metrics else cost.measure_batch)(trace, form, data)
        for row in () if trace.runs_users_code else id_rows:
            checks = (x for x in ordered([found.loss]) if x.op == "checked" and "whole numbers" in x.setting[1])
            trace.samples(list(checks), [row])
        return [], Outline(found.shapes, tuple(found.terms))

    with cost.runner() as runner:
        firsts = [Rows(rows.count, [array[:1] for array in rows.arrays]) for rows in batch]
        return runner.trace(cost.request(firsts, build))[3]


def check_data(
    cost: Cost, data: DataSets, rows: Sequence[int], first_rows: Sequence[Any] = (), has_metrics: bool = False
) -> Outline:
    """Shapes, for batches of so many `rows` of each set, and all targets and ids that are in memory.

    `first_rows` has a row for each set that a transform changes.
    """
    first_rows = first_rows or [None] * len(rows)
    batch = [
        Rows(count, first or each.first_row) for count, first, each in zip(rows, first_rows, data.sets, strict=True)
    ]
    dataset, is_changed = data.sets[0], bool(first_rows[0])
    are_inputs_known = not (data.names or is_changed) and dataset.local_rows and cost.needs_targets
    found = outline(cost, data.form(rows), batch, _extreme_ids(cost, dataset) if are_inputs_known else (), has_metrics)
    if not data.names:
        cost.check_targets(found.shapes, *dataset.unpack(batch[0].arrays)[1:])
        if dataset.local_rows:
            _check_targets(cost, dataset, None if is_changed else found.shapes)
    return found


def _check_targets(cost: Cost, dataset: Dataset, shapes: Any) -> None:
    """Those that are in memory, with their weights. Without `shapes`, only the weights."""
    _, y, all_weights = dataset.unpack(dataset.in_memory())
    targets = y if isinstance(y, tuple) else (y,)
    # Without their weights, there is no telling which targets count.
    has_all = (
        shapes and all(each is not None for each in targets) and (all_weights is not None or not dataset.has_weights)
    )
    size = sum(each[:1].size for each in targets) if has_all else 1
    for block in (
        blocks(0, dataset.local_rows, max(1, _BLOCK_VALUES // max(1, size)))
        if has_all or all_weights is not None
        else ()
    ):
        weights = None if all_weights is None else np.ma.filled(all_weights[block], 0)
        if has_all:
            plain, own = zip(*(without_masks(each[block], weights) for each in targets), strict=True)
            cost.check_targets(shapes, plain, own)
        else:
            cost.check_targets(None, None, weights)


def remember_names(model: Any, dataset: Dataset, first_row: Any = None) -> None:
    """Keep the data's names in the model, but for those that a transform, which made `first_row`, has outdated."""
    if not (dataset.has_axis_names and dataset.has_targets):  # without targets, x need not be the model's input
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


def _extreme_ids(cost: Cost, dataset: Dataset) -> list[Rows]:
    """For a model that looks ids up, a row of each column's least value, and one of its greatest."""

    def row(extreme: Any) -> Rows:
        pairs = zip(dataset.in_memory()[: dataset.input_count], dataset.first_row, strict=False)
        inputs = [
            first if whole is None or not first.size else extreme(whole, 0, keepdims=True) for whole, first in pairs
        ]
        return Rows(1, [*inputs, *dataset.first_row[len(inputs) :]])

    looks_up_ids = any(getattr(function, "looks_up_ids", False) for _, function in walk(cost.estimator))
    return [row(np.min), row(np.max)] if looks_up_ids else []


def each_shape(shapes: Any) -> tuple[Shape, ...]:
    return shapes if isinstance(shapes[0], tuple) else (shapes,)


def require_one_prediction_each(shapes: Any, form: Form) -> None:
    outputs = len(each_shape(shapes))
    if outputs != form.targets:
        raise ValueError(
            f"metrics compare each output with its targets, but the model has {outputs} and y has {form.targets}"
        )


def check_metrics(cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric], shapes: Any) -> None:
    """Try each `Metric` on one row, so that one which does not suit the data fails now and not after an epoch."""
    require_one_prediction_each(shapes, dataset.form)
    pairs, losses = weights_of_each(*dataset.unpack(dataset.first_row)[1:]), cost.losses
    for name, metric in metrics.items():
        if isinstance(metric, Metric):
            at = output_of(name, dataset.form.has_several_targets)
            loss, shape = losses[at % len(losses)], each_shape(shapes)[at]
            estimate = np.full((1, *shape[1:]), 1 / max(2, shape[-1]), cost.parametrized.dtype)
            metric.start(loss, cleared(*pairs[at]))
            metric_sums(metric, loss.prediction(estimate), *for_metrics(loss, shape, *pairs[at]))


def first_non_finite(dataset: Dataset, arrays: Any, numbers: Any, dtype: np.dtype) -> str | None:
    """`numbers` are the rows' numbers in the data. An array that is not at hand is `None`."""
    end = dataset.input_count + dataset.form.targets
    arrays = [*arrays[:end], *(None if each is None else np.ma.filled(each, 0) for each in arrays[end:])]
    _, y, weights = dataset.unpack(arrays)
    for at, (target, own) in enumerate(weights_of_each(y, weights), dataset.input_count):
        is_known = target is not None and (own is not None or not dataset.has_weights)
        arrays[at] = cleared(np.ma.filled(target, 0), own) if is_known else None
    for name, array in zip(dataset.names, arrays, strict=False):
        if array is not None and array.dtype.kind == "f" and array.size:
            limit = np.finfo(dtype).max.astype(np.float64)
            if not -limit <= array.min() <= array.max() <= limit:
                row = int((abs(array) <= limit).reshape(len(array), -1).all(1).argmin())
                hint = " (to leave a target out, mask it or give it weight 0)" * name.startswith(f"{dataset.label}y")
                return f"row {numbers[row]} of {name} holds NaN or infinity, or a value too large for {dtype}{hint}"
    return None


def _arrays_of(part: Part) -> Sequence[np.ndarray]:
    return [array[part.numbers] for array in part.arrays] if part.is_table else part.arrays


def blame_values(cost: Cost, dataset: Dataset, part: Part) -> str | None:
    """Which of these rows holds a value that is missing or not finite, if one does."""
    if not len(part.numbers):
        return None
    arrays = _arrays_of(part)
    try:
        if any(
            np.isnan(each).any()
            for each in (arrays[dataset.input_count + dataset.form.targets :] if dataset.has_targets else arrays)
        ):
            dataset.read(np.asarray(part.numbers))  # raises if that stands for masked inputs
    except ValueError as error:
        return str(error)
    return first_non_finite(dataset, arrays, part.numbers, cost.parametrized.dtype)


def blame_rows(cost: Cost, dataset: Dataset, part: Part) -> str | None:
    """Why these rows gave a loss that is not finite, if they are the reason."""
    if (found := blame_values(cost, dataset, part)) or not len(part.numbers):
        return found
    arrays = _arrays_of(part)
    try:
        shapes = outline(cost, dataset.form, [Rows(part.rows, arrays)]).shapes if cost.needs_targets else None
        cost.check_targets(shapes, *dataset.unpack(arrays)[1:])
    except ValueError as error:
        return str(error)
    return None
