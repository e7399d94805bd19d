"""Users' data as numeric arrays, and batches that are one array or a tuple of them."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Batch = Any  # an array, or a tuple of arrays with equal row counts


def members(batch: Batch) -> tuple[Any, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def map_batch(function: Callable[[Any], Any], batch: Batch) -> Batch:
    return tuple(map(function, batch)) if isinstance(batch, tuple) else function(batch)


def row_count(batch: Batch) -> int:
    return int(members(batch)[0].shape[0])


def even_edge(count: Any, rank: Any, size: int) -> Any:
    """Where a rank's share of `count` items starts. The first ranks take any odd ones."""
    return count // size * rank + rank - (rank - count % size) * (rank > count % size)


def shape_of(batch: Batch) -> Any:
    return map_batch(lambda array: array.shape, batch)


def numeric(data: Any, name: str) -> np.ndarray:
    """`data` as an array of real numbers, without a copy where it is one already."""
    if type(data) is np.ndarray and data.dtype.kind in "fiub" and data.ndim:
        return data
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries; fill them or drop their rows")
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray()")
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame | pandas.Series):
        data = _from_pandas(data, name)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length; give them all one shape") from error
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array with one row for each sample, not {type(data).__name__}")
    if array.dtype == object:
        array = _from_objects(array, name)
    if array.dtype.kind in "SUT":
        raise _text_error(name, array.flat[0] if array.size else "")
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _text_error(name: str, example: Any) -> TypeError:
    return TypeError(f"{name} holds text, such as {str(example)!r}; encode it as numbers or leave it out")


def _from_pandas(table: Any, name: str) -> np.ndarray:
    columns = table.items() if table.ndim == 2 else [(table.name, table)]
    converted = []
    for title, column in columns:
        has_gaps = not isinstance(column.dtype, np.dtype) and column.isna().any()
        values = column.astype(object).where(column.notna(), np.nan) if has_gaps else column
        converted.append(numeric(values.to_numpy(), name if title is None else f"column {title!r} of {name}"))
    return (
        np.stack(converted, axis=1)
        if table.ndim == 2 and converted
        else converted[0]
        if converted
        else np.empty(table.shape)
    )


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    items = array.ravel().tolist()
    if (text := next((item for item in items if isinstance(item, str | bytes)), None)) is not None:
        raise _text_error(name, text)
    try:
        result = np.array(array.tolist())
        return result.astype(np.float64) if result.dtype == object else result
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold only numbers, in rows of one shape: {error}") from error


def is_several(data: Any) -> bool:
    """Whether `data` is a tuple of inputs, and not rows that happen to be typed as a tuple."""
    return isinstance(data, tuple) and any(getattr(item, "shape", ()) or isinstance(item, list) for item in data)


def check_row_counts(batch: Batch, name: str) -> None:
    if len(counts := {array.shape[0] for array in members(batch)}) > 1:
        raise ValueError(f"the arrays in {name} have different row counts: {sorted(counts)}")


def numeric_batch(data: Any, name: str) -> Batch:
    if not is_several(data):
        return numeric(data, name)
    batch = tuple(numeric(item, f"{name}[{index}]") for index, item in enumerate(data))
    check_row_counts(batch, name)
    return batch


def input_types(batch: Batch, dtype: np.dtype) -> tuple[np.dtype, ...]:
    """What a model of type `dtype` is handed. Integers may be ids, so layers convert them."""

    def kept(given: np.dtype) -> np.dtype:
        if given.kind == "f" and (given.itemsize not in (4, 8) or not isinstance(batch, tuple)):
            return dtype
        return dtype if given.kind == "b" else given.newbyteorder("=")

    return tuple(kept(array.dtype) for array in members(batch))


def like_batch(batch: Batch, arrays: list[Any]) -> Batch:
    """`arrays` as a tuple if `batch` is one, or else the one array."""
    return tuple(arrays) if isinstance(batch, tuple) else arrays[0]


def as_input(data: Any, dtype: np.dtype) -> Batch:
    """Users' data as kernels read it: contiguous, aligned and in native byte order."""
    batch = numeric_batch(data, "x")
    typed = zip(members(batch), input_types(batch, dtype), strict=True)
    return like_batch(batch, [np.require(array, kind, ("C", "A", "E")) for array, kind in typed])
