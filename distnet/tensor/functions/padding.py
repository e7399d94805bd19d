"""`np.pad`."""

from typing import Any

import numpy as np

from .. import primitives as p
from ..array import Array
from ..operands import ZERO, given, own, partwise, unshared
from ..stand_in import implements, not_covered
from .joining import concatenate, on_axis
from .views import gathered

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_SETTINGS = {"constant": "constant_values", "linear_ramp": "end_values", "edge": None, "wrap": None, "empty": None}
_SETTINGS |= dict.fromkeys(("reflect", "symmetric"), "reflect_type") | dict.fromkeys(_STATISTICS, "stat_length")


@partwise
def _with_zeros(a: Array, margins: Any) -> Array:
    return Array(p.pad(a.node, margins))


def _sources(size: int, margin: tuple[int, int], mode: Any) -> np.ndarray:
    return np.pad(np.arange(size), margin, mode)


def _copied(a: Any, axis: int, margin: tuple[int, int], mode: str, side: int) -> Any:
    """One side's margin, in the modes that repeat elements: a slice where that serves, as it is faster."""
    size = a.shape[axis]
    wanted = slice(margin[0]) if side == 0 else slice(margin[0] + size, None)
    table = p.table(_sources, size, margin, mode)
    places = p.table_values(*table.setting)[wanted].tolist()
    for step in (1, -1):
        if places == list(range(places[0], stop := places[0] + step * len(places), step)):
            return a[on_axis(axis, slice(places[0], stop if stop >= 0 else None, step))]
    return gathered(a, p.select(table, [range(table.size)[wanted]]), axis)


def _margin(a: Any, axis: int, margin: tuple[int, int], mode: str, side: int, setting: Any) -> Any:
    width, size = margin[side], a.shape[axis]
    edge = a[on_axis(axis, slice(-1, None) if side else slice(1))]
    if mode == "constant":
        values = setting
    elif mode == "edge":
        values = edge
    elif mode == "linear_ramp":
        values = np.moveaxis(np.linspace(setting, edge.squeeze(axis), width, endpoint=False), 0, axis)
        values = np.flip(values, axis) if side else values
        values = np.floor(values) if a.dtype.kind == "i" else values
    elif mode in _STATISTICS:
        length = size if setting is None else min(int(setting), size)
        part = a[on_axis(axis, slice(size - length, None) if side else slice(length))]
        values = _STATISTICS[mode](part, axis, keepdims=True)
        values = np.rint(values) if a.dtype.kind == "i" else values
    else:
        values = _copied(a, axis, margin, mode, side)
        if setting == "odd":
            if width > size - (mode == "reflect"):
                not_covered("np.pad with reflect_type='odd' and a margin wider than the array")
            values = own(2) * edge - values
    return np.full_like(a, values, shape=(*a.shape[:axis], width, *a.shape[axis + 1 :]))


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **settings: Any) -> Any:
    if mode not in _SETTINGS:
        not_covered(f"np.pad with the mode {mode!r}")
    if unknown := settings.keys() - {_SETTINGS[mode]}:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {unknown}")
    if isinstance(pad_width, dict):
        by_axis = {range(array.ndim)[axis]: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    margins = [(before, after) for before, after in widths.tolist()]
    if mode in ("constant", "empty") and not settings:
        return _with_zeros(array, margins)
    setting = next(iter(settings.values()), ZERO if mode == "linear_ramp" else None)
    is_shared = setting is None or isinstance(setting, str | int | float)
    pairs = [(setting, setting)] * array.ndim if is_shared else np.broadcast_to(given(setting), (array.ndim, 2))
    for axis, (margin, pair) in enumerate(zip(margins, pairs, strict=True)):
        if any(margin) and not array.shape[axis] and mode != "constant":
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
        before, after = (
            [_margin(array, axis, margin, mode, side, pair[side])] if margin[side] else [] for side in (0, 1)
        )
        array = concatenate([*before, array, *after], axis)
    return unshared(array)
