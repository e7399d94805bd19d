"""Match the names of columns, rows and dimensions, where pandas, xarray or a file gives them.

An array's names are JSON: any of `"columns"`, `"dimensions"` and `"coordinates"`. A model keeps those of the data that
it was trained on as `input_names`, which is `{"inputs": [names, ...], "targets": names}`. What has no names goes by
position.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import is_several
from .stored import is_instance, is_netcdf, is_xarray
from .tree import walk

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
    if is_instance(index, "xarray", "CFTimeIndex"):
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


def _listed(labels: Sequence[Any]) -> str:
    return ", ".join(map(repr, labels[:8])) + ", ..." * (len(labels) > 8)


def _places(given: list[Any], wanted: list[Any], name: str, is_strict: bool) -> list[int] | None:
    """Where each wanted label is, or `None` to go by position.

    Numbers may be another region of a grid, so they only give an order. Text names a quantity, which must be there;
    only without `is_strict` may all of it be new.
    """
    if given == wanted:
        return None
    places = {label: place for place, label in enumerate(given)}
    missing = [label for label in wanted if label not in places]
    if not (_are_text(given) and _are_text(wanted)):
        if missing or not len(given) == len(wanted) == len(places):
            return None
    elif len(missing) == len(wanted) and not is_strict:
        return None
    elif missing:
        raise ValueError(
            f"{name} lacks the column{'s' * (len(missing) > 1)} {_listed(missing)}: it has {_listed(given)}, where "
            f"{_listed(wanted)} are expected. Rename its columns, or pass its .to_numpy() to go by position"
        )
    elif twice := [label for label in wanted if given.count(label) > 1 or wanted.count(label) > 1]:
        raise ValueError(f"the column name {twice[0]!r} is used twice, so {name} cannot be matched by name; rename one")
    return [places[label] for label in wanted]


def axis_order(given: list[str], wanted: list[str]) -> list[int]:
    """The transposition that puts the dimensions which both have in the wanted order."""
    new = [dimension for dimension in given if dimension not in wanted]
    if len(given) == len(wanted) and len(new) == 1:  # one was renamed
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
    order = axis_order(dimensions, wanted.get("dimensions", []))
    if not is_xarray(data):
        if order != sorted(order):
            raise ValueError(
                f"{name} has the dimensions {_listed(dimensions)}, where {_listed(wanted['dimensions'])} are "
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
            data = data if places is None else data.isel({dimension: places})
    return data


def known_names(model: Any, inputs: Sequence[Any]) -> Names:
    """The names that `model` was trained on, or else those of a part of it that has seen such `inputs`."""
    if (own := vars(model).get("input_names")) and any(own["inputs"]):
        return dict(own)
    given = [names_of(item) for item in inputs]
    parts = [vars(function).get("input_names", {}) for _, function in walk(model)] if any(given) else []
    seen = [names for part in parts for names in part.get("inputs", ())]
    return {
        "inputs": [next((each for each in seen if _are_related(each, names)), {}) for names in given],
        "targets": own["targets"] if own else {},
    }


def _are_related(first: Names, second: Names) -> bool:
    key = "columns" if "columns" in first and "columns" in second else "dimensions"
    ours, theirs = first.get(key, ()), second.get(key, ())
    return len(ours) == len(theirs) and not set(ours).isdisjoint(theirs)


def arranged_inputs(inputs: Sequence[Any], known: Names, label: str = "") -> list[Any]:
    if len(wanted := known.get("inputs", ())) != len(inputs):
        return list(inputs)
    names = [f"{label}x[{index}]" for index in range(len(inputs))] if len(inputs) > 1 else [f"{label}x"]
    return [arranged(*each) for each in zip(inputs, wanted, names, strict=True)]


def in_known_order(model: Any, x: Any) -> Any:
    """Users' inputs, with their columns and dimensions in the order that `model` knows."""
    if type(x) is np.ndarray:
        return x
    inputs = [as_table(item) for item in (x if is_several(x) else (x,))]
    if all(isinstance(item, np.ndarray) for item in inputs):
        return x
    inputs = arranged_inputs(inputs, known_names(model, inputs))
    for index in range(1, len(inputs)):
        inputs[index] = beside(
            inputs[index], f"x[{index}]", {f"x[{before}]": inputs[before] for before in range(index)}
        )
    return tuple(inputs) if is_several(x) else inputs[0]


def beside(data: Any, name: str, others: dict[str, Any], grid: bool = False) -> Any:
    """`data` with its rows in the order of the first of `others` that labels them, and with `grid` its other axes."""
    if isinstance(data, np.ndarray):
        return data
    if isinstance(data, Named):
        data = data.beside(name, others)
    for other in others.values():
        if (theirs := names_of(other)).get("dimensions"):
            dimensions = theirs["dimensions"] if grid else theirs["dimensions"][:1]
            data = arranged(data, {"dimensions": dimensions}, name)
            own = names_of(data).get("coordinates", {}) if grid else {}
            alike = {key: each for key, each in theirs.get("coordinates", {}).items() if {*each} == {*own.get(key, ())}}
            data = arranged(data, {"coordinates": alike}, name)
            break
    if (index := _row_index(data)) is not None:
        for other_name, other in others.items():
            if (wanted := _row_index(other)) is not None:
                is_grid = is_xarray(data) and is_xarray(other)
                if is_grid and data.dims[0] != other.dims[0]:
                    return data
                if (places := _row_places(index, wanted, f"{other_name} and {name}", is_grid)) is None:
                    return data
                return data.isel({data.dims[0]: places}) if is_xarray(data) else data.iloc[places]
    return data


def _row_index(data: Any) -> Any:
    if is_instance(data, "pandas", "DataFrame", "Series"):
        return data.index
    return data.indexes.get(data.dims[0]) if is_instance(data, "xarray", "DataArray") and data.ndim else None


def _row_places(index: Any, wanted: Any, both: str, is_grid: bool) -> np.ndarray | None:
    """Where each wanted row is, or `None` to go by position."""
    if len(index) != len(wanted) or index.equals(wanted):
        return None
    # 0, 1, 2... may be the rows' labels, or what was left when they lost them.
    is_numbered = not is_grid and any(
        each.dtype.kind in "iu" and np.array_equal(each, np.arange(len(each))) for each in (index, wanted)
    )
    if index.is_unique and wanted.is_unique:
        places = index.get_indexer(wanted)
        if (places >= 0).all() and not is_numbered:
            return np.asarray(places)
        if (is_grid or _holds_times(index)) and _is_lagged(index, wanted, places):
            return None
    if is_numbered and index.dtype.kind != wanted.dtype.kind and not index.isin(wanted).any():
        return None
    raise ValueError(
        f"the indexes of {both} disagree: they start {_listed(wanted[:4].tolist())} and {_listed(index[:4].tolist())}. "
        "To pair rows by label, select one by the other's index, as in y.loc[x.index]; by position, pass y.to_numpy()"
    )


def _holds_times(index: Any) -> bool:
    return index.dtype.kind in "mM" or is_instance(index, "pandas", "PeriodIndex")


def _is_lagged(index: Any, wanted: Any, places: np.ndarray) -> bool:
    """Whether one is the other some steps later, as a forecast's targets are."""
    if not (index.is_monotonic_increasing and wanted.is_monotonic_increasing):
        return False
    if len(shared := np.flatnonzero(places >= 0)):
        lags = places[shared] - shared
        if (lags == lags[0]).all() and len(shared) == len(index) - abs(lags[0]):
            return True
    can_subtract = index.dtype.kind == wanted.dtype.kind and index.dtype.kind in "mMif"
    return can_subtract and (index - wanted).nunique() == 1
