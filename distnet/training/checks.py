"""Find what is wrong with data: before training where that is cheap, and otherwise when a step fails."""

from typing import Any

import numpy as np

from ..core import inference
from ..core.arrays import Batch, shape_of
from ..costs.cost import Cost
from ..data.dataset import Dataset
from ..data.feed import Part

_BLOCK_VALUES = 1 << 20


def estimate_shape(cost: Cost, x: Batch) -> Any:
    """Run one row through the model, which raises if it does not fit."""
    runner = inference.acquire(cost.scorer)
    shape = shape_of(runner.run(cost.scorer, x))
    inference.release(cost.scorer, runner)
    return shape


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
