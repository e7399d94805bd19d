"""Put the arrays of one call in the order that the model knows, and pair their rows and grids with each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import is_several
from .names import Named, Names, arranged, as_table, dimensions_of, listed, names_of
from .stored import is_instance, is_xarray
from .tree import walk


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


def in_known_order(model: Any, x: Any) -> Any:
    """Users' inputs, with their columns and dimensions in the order that `model` knows."""
    if type(x) is np.ndarray:
        return x
    inputs = [as_table(item) for item in (x if is_several(x) else (x,))]
    if all(isinstance(item, np.ndarray) for item in inputs):
        return x
    inputs = matched(inputs, None, None, known_names(model, inputs))[0]
    return tuple(inputs) if is_several(x) else inputs[0]


def matched(inputs: list[Any], y: Any, weights: Any, known: Names, label: str = "") -> tuple[list[Any], Any, Any]:
    """Users' data in the order of the `known` names, and of each other's."""
    if all(isinstance(item, np.ndarray | None) for item in (*inputs, y, weights)):
        return inputs, y, weights
    given: dict[str, Any] = {}
    wanted = known["inputs"] if len(known.get("inputs", ())) == len(inputs) else [{}] * len(inputs)
    for index, item in enumerate(inputs):
        name = f"{label}x[{index}]" if len(inputs) > 1 else f"{label}x"
        given[name] = beside(arranged(item, wanted[index], name), name, given)
    if y is not None:
        y = beside(as_table(y), f"{label}y", given, grid=True)
        y = arranged(y, known.get("targets"), f"{label}y", is_strict=False)
    if weights is not None:
        name, others = f"{label}sample_weight", {f"{label}y": y} | given
        if is_instance(weights, "pandas", "DataFrame"):
            weights = arranged(weights, names_of(y), name, is_strict=False)
        weights = beside(_with_dimensions(weights, y, inputs=given), name, others, grid=True)
    return list(given.values()), y, weights


def _with_dimensions(weights: Any, y: Any, inputs: dict[str, Any]) -> Any:
    """xarray's weights broadcast by name, as one for each latitude does."""
    found = (names_of(item).get("dimensions") for item in (y, *inputs.values()))
    wanted: list[str] = next(filter(None, found), [])
    own = dimensions_of(weights)
    if not (is_instance(weights, "xarray", "DataArray") and own and set(own) <= set(wanted)):
        return weights
    wanted = wanted[: 1 + max(map(wanted.index, own))]
    if wanted[0] not in own:
        weights = weights.compute()
    for dimension in wanted:
        if dimension not in own:
            weights = weights.drop_vars(dimension, errors="ignore").expand_dims(dimension)
    return weights.transpose(*wanted)


def beside(data: Any, name: str, others: dict[str, Any], grid: bool = False) -> Any:
    """`data` with its rows in the order of the first of `others` that labels them, and with `grid` its other axes."""
    if isinstance(data, np.ndarray):
        return data
    if isinstance(data, Named):
        data = data.beside(name, others)
    for other in others.values():
        if (theirs := names_of(other)).get("dimensions"):
            dimensions = theirs["dimensions"] if grid else theirs["dimensions"][:1]
            data = arranged(data, {"dimensions": dimensions}, name, is_strict=False)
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
        f"the indexes of {both} disagree: they start {listed(wanted[:4].tolist())} and {listed(index[:4].tolist())}. "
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
    can_subtract = type(index.dtype) is type(wanted.dtype) and index.dtype.kind in "mMif"
    return can_subtract and (index - wanted).nunique() == 1
