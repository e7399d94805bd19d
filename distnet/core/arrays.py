"""Users' data as numeric arrays, and batches that are one array or a tuple of them."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .stored import Decoder, is_instance, is_store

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
    return unmasked(numeric_or_masked(data, name), name)


def unmasked(array: np.ndarray, name: str, numbers: Any = None) -> np.ndarray:
    """Refuse masked values where no weight can stand for them. `numbers` are the rows' numbers in the data."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    if np.ma.is_masked(array):
        row = int(np.ma.getmaskarray(array).reshape(len(array), -1).any(1).argmax())
        raise ValueError(
            f"{name} has masked entries or fill values, as in row {row if numbers is None else numbers[row]}. "
            "Drop their rows, or say what stands for them, as with .filled(0) or xarray's .fillna(0)"
        )
    return np.asarray(array.data)


def _holds_masks(rows: Any) -> bool:
    kinds = set(map(type, rows))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    return not kinds.isdisjoint((list, tuple)) and any(_holds_masks(row) for row in rows if type(row) in (list, tuple))


def _values_and_mask(rows: Any) -> tuple[Any, Any]:
    if not isinstance(rows, list | tuple) or not rows:
        return (0, True) if rows is np.ma.masked else (np.ma.getdata(rows), np.ma.getmaskarray(rows))
    values, masks = zip(*map(_values_and_mask, rows), strict=True)
    return values, masks


def numeric_or_masked(data: Any, name: str) -> np.ndarray:
    """As `numeric`, but a masked array where the data marks values as missing, be it in a list or a file."""
    if type(data) is np.ndarray and data.dtype.kind in "fiub" and data.ndim:
        return data
    if is_store(data):
        data = Decoder(data).read(slice(None))
    if isinstance(data, np.ma.MaskedArray):
        values = _plain(data.filled(0) if data.dtype == object else data.data, name)
        return data if values.dtype == data.dtype else np.ma.MaskedArray(values, data.mask)
    if isinstance(data, np.ndarray) and data.dtype == object and data.ndim:
        data = data.tolist() if _holds_masks(data.ravel()) else data
    if isinstance(data, deque):
        data = list(data)
    if isinstance(data, list | tuple) and data and is_store(data[0]):
        data = [numeric_or_masked(row, name) for row in data]
    if isinstance(data, list | tuple) and _holds_masks(data):
        rows, masks = _values_and_mask(data)
        return np.ma.MaskedArray(_plain(rows, name), np.array(masks))
    return _plain(data, name)


def _plain(data: Any, name: str) -> np.ndarray:
    if is_instance(data, "netCDF4", "Dataset") or is_instance(data, "xarray", "Dataset"):
        raise TypeError(f"{name} is a whole data set; pass one of its variables, or xarray's .to_dataarray()")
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


def loaded_type(given: np.dtype) -> np.dtype:
    """The type in which kernels read data, with all its digits."""
    if given.kind == "f":
        return np.dtype(np.float32 if given.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if given.kind == "b" else given.newbyteorder("=")


def like_batch(batch: Batch, arrays: list[Any]) -> Batch:
    """`arrays` as a tuple if `batch` is one, or else the one array."""
    return tuple(arrays) if isinstance(batch, tuple) else arrays[0]


def blocks(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
