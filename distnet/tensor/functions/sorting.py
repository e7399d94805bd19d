"""Sorting, searching and counting into bins."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .. import primitives as p
from ..array import Array
from ..errors import TraceError
from ..graph import INT
from ..operands import ONE, ZERO, as_array, floating, given, nodes_of, own, unshared
from ..stand_in import StandIn, implement, implements, not_covered
from ..trace import running_trace
from .views import gathered


@implements(np.argsort)
def argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: Any = None) -> Any:
    """Every `kind` is stable here."""
    if axis is None:
        a, axis = a.ravel(), -1
    keys = np.moveaxis(as_array(a), axis, -1)
    if descending:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    return unshared(np.moveaxis(Array(p.routine("argsort", [keys.node], keys.ndim - 1, keys.shape, INT)), -1, axis))


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: Any = None, **settings: Any) -> Any:
    return np.take_along_axis(a, argsort(a, axis, kind, **settings), axis)


def _partitioning(function: Any) -> Any:
    """What is sorted is partitioned too."""

    def partition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", **settings: Any) -> Any:
        size = a.size if axis is None else a.shape[normalize_axis_index(axis, a.ndim)]
        if a.size and not all(-size <= each < size for each in np.atleast_1d(kth)):
            raise ValueError(f"kth(={kth}) out of bounds ({size})")
        return function(a, axis, **settings)

    return partition


def _in_place(function: Any) -> Any:
    return lambda a, *arguments, **settings: a.__setitem__(..., function(a, *arguments, **settings))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    first, *others = map(as_array, keys)
    order = argsort(first, axis)
    for key in others:
        order = np.take_along_axis(order, argsort(np.take_along_axis(key, order, axis), axis), axis)
    return order


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if side not in ("left", "right") or np.ndim(a) != 1:
        raise ValueError(f"np.searchsorted takes a vector and the side 'left' or 'right', not {np.shape(a)}, {side!r}")
    a, v = map(Array, nodes_of(a if sorter is None else as_array(a)[sorter], v))
    count, size = np.zeros_like(v, INT), own(len(a))
    for level in reversed(range(size.bit_length())):  # a binary search
        tried = count + own(1 << level)
        item = gathered(a, (np.minimum(tried, size) - ONE).node, 0)
        is_before = (item <= v) | np.isnan(v) if side == "right" else ~((item >= v) | np.isnan(item))
        count = np.where(is_before & (tried <= size), tried, count)
    return count


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = given(bins), "left" if right else "right"
    if isinstance(bins, StandIn):
        rising, falling = searchsorted(bins, x, side), own(len(bins)) - searchsorted(bins[::-1], x, side)
        return np.where(bins[0] <= bins[-1], rising, falling)
    np.digitize(0, bins)  # which checks their order
    is_falling = len(bins) and bins[0] > bins[-1]
    return own(len(bins)) - searchsorted(bins[::-1], x, side) if is_falling else searchsorted(bins, x, side)


def _counted(places: Any, weights: Any, length: int) -> Any:
    weights = np.ones_like(as_array(places)) if weights is None else floating(weights)
    if weights.shape != places.shape:
        raise ValueError(f"weights of shape {weights.shape} do not match values of shape {places.shape}")
    totals = np.zeros_like(weights, shape=length)
    np.add.at(totals, places, weights)
    return totals


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if (x := given(x)).dtype.kind == "f":
        raise TypeError("np.bincount counts integers, not floats")
    if x.ndim != 1:
        raise ValueError(f"np.bincount takes a vector, not shape {x.shape}")
    x, trace = x.astype(INT, copy=False), running_trace("np.bincount")
    if isinstance(x, Array) and (trace.is_eager or not minlength):
        x = x.concrete("the length of np.bincount depends on data; give a minlength above every value")
    if not isinstance(x, Array):
        return _counted(x, weights, len(np.bincount(x, minlength=minlength)))
    message = f"np.bincount met {{}}, which would change its length; give a minlength above it\n  at {trace.line()}"
    node = p.checked(x.node, (x >= own(minlength)).node, TraceError, message)
    node = p.checked(node, (x < ZERO).node, ValueError, "np.bincount cannot count the negative number {}")
    return _counted(Array(node), weights, minlength)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str):
        not_covered(f"np.histogram with bins={bins!r}, whose number depends on data")
    a = floating(a)
    if np.ndim(bins):
        edges = given(bins)
    else:
        low, high = (a.min(), a.max()) if range is None else range
        margin = (low == high) * 0.5
        edges = np.linspace(low - margin, high + margin, bins + 1, dtype=a.dtype)
    places = np.where(a == edges[-1], own(len(edges) - 1), searchsorted(edges, a, "right"))
    counts = _counted(places, weights, len(edges) + 1)[1:-1]
    return counts / np.diff(edges) / counts.sum() if density else counts, edges


implement(
    {
        np.partition: _partitioning(sort),
        np.argpartition: _partitioning(argsort),
        "ndarray.sort": _in_place(sort),
        "ndarray.partition": _in_place(_partitioning(sort)),
        "ndarray.resize": lambda *_, **__: not_covered("ndarray.resize, which changes a shape in place"),
    }
)
