"""The names of an array's columns and dimensions, where pandas, xarray or a file gives them.

An array's names are JSON: any of `"columns"`, `"dimensions"` and `"coordinates"`. A model keeps those of the data that
it was trained on as `input_names`, which is `{"inputs": [names, ...], "targets": names}`. What has no names goes by
position.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .stored import is_instance, is_netcdf, is_xarray

Names = dict[str, Any]


class Named:
    """A source of rows that knows its names."""

    def names(self) -> Names:
        return {}

    def arranged(self, wanted: Names, name: str, is_strict: bool) -> Any:
        return self

    def beside(self, name: str, others: dict[str, Any]) -> Any:
        return self


def _is_frame(data: Any) -> bool:
    return is_instance(data, "pandas", "DataFrame")


def as_table(data: Any) -> Any:
    """Rows that are each a pandas Series as one frame, so that their names count. Anything else as it is."""
    if isinstance(data, list) and data and all(is_instance(row, "pandas", "Series") for row in data):
        table = sys.modules["pandas"].DataFrame(data).reset_index(drop=True)
        return table if all(len(row) == table.shape[1] for row in data) and _are_text(_labels(table.columns)) else data
    return data


def _labels(index: Any) -> list[Any]:
    """A pandas index as JSON. Grids are often stored in single precision, so that is how they are compared."""
    if index.dtype.kind == "f" and np.isfinite(exact := index.to_numpy()).all():
        rounded = exact.astype(np.float32)
        return list((rounded if len(np.unique(rounded)) == len(rounded) else exact).tolist())
    if index.dtype.kind in "mM":
        return list(index.as_unit("us").asi8.tolist())
    if is_instance(index, "xarray", "CFTimeIndex") or is_instance(index, "pandas", "PeriodIndex"):
        return list(index.asi8.tolist())
    return [label if isinstance(label, str | int) else str(label) for label in index.tolist()]


def _are_text(labels: Sequence[Any]) -> bool:
    return any(isinstance(label, str) for label in labels)


def dimensions_of(data: Any) -> list[str]:
    if is_xarray(data):
        return [str(dimension) for dimension in data.dims]
    if is_netcdf(data):
        return list(data.dimensions)
    if is_instance(data, "zarr", "Array"):
        found = getattr(data.metadata, "dimension_names", None) or data.attrs.get("_ARRAY_DIMENSIONS", ())
        return list(found) if all(found) else []
    return []


def names_of(data: Any) -> Names:
    if isinstance(data, np.ndarray):
        return {}
    if isinstance(data, Named):
        return data.names()
    if _is_frame(data):
        return {"columns": _labels(data.columns)}
    names: Names = {"dimensions": dimensions} if (dimensions := dimensions_of(data)) else {}
    if is_instance(data, "xarray", "DataArray") and data.ndim > 1:
        indexes = data.indexes
        names["coordinates"] = {str(each): _labels(indexes[each]) for each in data.dims[1:] if each in indexes}
        if _are_text(last := names["coordinates"].get(dimensions[-1], ())):
            names["columns"] = last
    return names


def listed(labels: Sequence[Any]) -> str:
    return ", ".join(map(repr, labels[:8])) + ", ..." * (len(labels) > 8)


def _direction(labels: list[Any]) -> int:
    """1 for numbers that rise, -1 for numbers that fall, and else 0."""
    steps = np.diff([] if _are_text(labels) else labels)
    return int((steps > 0).all()) - int((steps < 0).all())


def _places(given: list[Any], wanted: list[Any], name: str, is_strict: bool) -> list[int] | None:
    """Where each wanted label is, or `None` to go by position.

    Numbers may be another region of a grid, so they only give an order or a direction. Text names a quantity, which
    must be there; only without `is_strict` may all of it be new.
    """
    if given == wanted:
        return None
    places = {label: place for place, label in enumerate(given)}
    missing = [label for label in wanted if label not in places]
    if not (_are_text(given) and _are_text(wanted)):
        if missing or not len(given) == len(wanted) == len(places):
            return list(reversed(range(len(given)))) if _direction(given) * _direction(wanted) < 0 else None
    elif len(missing) == len(wanted) and not is_strict:
        return None
    elif missing:
        raise ValueError(
            f"{name} lacks the column{'s' * (len(missing) > 1)} {listed(missing)}: it has {listed(given)}, where "
            f"{listed(wanted)} are expected. Rename its columns, or pass its .to_numpy() to go by position"
        )
    elif twice := [label for label in wanted if given.count(label) > 1 or wanted.count(label) > 1]:
        raise ValueError(f"the column name {twice[0]!r} is used twice, so {name} cannot be matched by name; rename one")
    return [places[label] for label in wanted]


def axis_order(given: list[str], wanted: list[str], is_same_array: bool) -> list[int]:
    """The transposition that puts the dimensions which both have in the wanted order."""
    new = [dimension for dimension in given if dimension not in wanted]
    if len(given) == len(wanted) and len(new) == 1 and (is_same_array or wanted[0] not in given):  # one was renamed
        wanted = [dimension if dimension in given else new[0] for dimension in wanted]
    if len(set(given)) < len(given) or len(set(wanted)) < len(wanted):
        return list(range(len(given)))
    shared = (given.index(dimension) for dimension in wanted if dimension in given)
    order = [next(shared) if dimension in wanted else axis for axis, dimension in enumerate(given)]
    return sorted(order, key=lambda axis: given[axis] not in wanted[:1])  # the rows come first


def arranged(data: Any, wanted: Names | None, name: str, is_strict: bool = True) -> Any:
    """`data` with its columns, dimensions and coordinates in the order of `wanted`. Other columns are left out."""
    if not wanted or isinstance(data, np.ndarray):
        return data
    if isinstance(data, Named):
        return data.arranged(wanted, name, is_strict)
    if _is_frame(data):
        places = _places(_labels(data.columns), wanted["columns"], name, is_strict) if "columns" in wanted else None
        return data if places is None else data.iloc[:, places]
    dimensions = dimensions_of(data)
    order = axis_order(dimensions, wanted.get("dimensions", []), is_strict)
    if not is_xarray(data):
        if order != sorted(order):
            raise ValueError(
                f"{name} has the dimensions {listed(dimensions)}, where {listed(wanted['dimensions'])} are "
                "expected. Open it with xarray, whose arrays are transposed to match"
            )
        return data
    if order != sorted(order):
        data = data.transpose(*(data.dims[axis] for axis in order))
    for dimension in data.dims[1:]:
        labels = wanted.get("coordinates", {}).get(str(dimension))
        labels = wanted.get("columns") if labels is None and dimension == data.dims[-1] else labels
        if labels and dimension in getattr(data, "indexes", ()):
            places = _places(_labels(data.indexes[dimension]), labels, f"{name}, along {dimension!r},", is_strict)
            if places is not None:
                is_reversed = places[::-1] == list(range(data.sizes[dimension]))  # a slice copies nothing
                data = data.isel({dimension: slice(None, None, -1) if is_reversed else places})
    return data
