"""Sums, extremes, means and variances, and their forms that skip NaN."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .. import primitives as p
from ..array import Array
from ..graph import BOOL, INT
from ..operands import (
    NAN,
    ONE,
    ZERO,
    as_array,
    complex_of,
    floating,
    given,
    is_complex,
    node_of,
    own,
    parts,
    traced,
    unshared,
)
from ..stand_in import implement, implements
from .ufuncs import root, truth


def axes_of(a: Any, axis: Any) -> tuple[int, ...]:
    if axis is None or (not a.ndim and axis in (0, -1)):
        return tuple(range(a.ndim))
    return normalize_axis_tuple(axis, a.ndim)


def without(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _neutral(kind: str, dtype: np.dtype) -> float:
    if kind in ("sum", "prod"):
        return kind == "prod"
    low, high = (False, True) if dtype == BOOL else (-(2**63), 2**63 - 1) if dtype == INT else (-math.inf, math.inf)
    return low if kind == "max" else high


def _reduced(kind: str, a: Array, axis: Any, keepdims: bool, where: Any) -> Any:
    node, axes = a.node, axes_of(a, axis)
    if where is not True:
        mask = node_of(np.broadcast_to(given(where), a.shape) if np.shape(where) != a.shape else where, BOOL)
        node = p.where(mask, node, _neutral(kind, a.dtype))
    node = p.reduce(kind, node, axes)
    if not a.size:
        node = p.full(node.shape, _neutral(kind, a.dtype), a.dtype)
    return Array(node if keepdims else p.reshape(node, without(a.shape, axes)))


def merged(a: Any, axes: tuple[int, ...]) -> Any:
    """`a`, with `axes` made into one last axis."""
    moved = np.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    return moved.reshape(*without(a.shape, axes), math.prod(a.shape[axis] for axis in axes))


def halving(combine: np.ufunc, a: Any, axis: Any, keepdims: bool) -> Any:
    """Reduce by any associative and commutative ufunc, in a logarithmic number of steps."""
    axes = axes_of(a, axis)
    rest = merged(a, axes)
    if not rest.shape[-1]:
        if combine.identity is None:
            raise ValueError(f"zero-size array to reduction operation {combine.__name__} which has no identity")
        rest = np.full_like(rest, combine.identity, shape=(*rest.shape[:-1], 1))
    while half := rest.shape[-1] // 2:
        rest = np.concatenate([combine(rest[..., :half], rest[..., half : 2 * half]), rest[..., 2 * half :]], -1)
    return unshared(np.expand_dims(rest[..., 0], axes) if keepdims else rest[..., 0])


def summable(a: Any, dtype: Any) -> Any:
    a = traced(a)
    return a.astype(dtype, copy=False) if dtype is not None else a.astype(INT) if a.dtype == BOOL else a


def _starting(result: Any, combine: np.ufunc, initial: Any) -> Any:
    return result if initial is None else combine(result, np.full_like(result, initial))


@implements(np.sum)
def sum(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    a = summable(a, dtype)
    if is_complex(a):
        return _starting(complex_of(*(_reduced("sum", x, axis, keepdims, where) for x in parts(a))), np.add, initial)
    return _starting(_reduced("max" if a.dtype == BOOL else "sum", a, axis, keepdims, where), np.add, initial)


@implements(np.prod)
def prod(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    a = summable(a, dtype)
    if is_complex(a):
        return _starting(halving(np.multiply, np.where(where, a, ONE), axis, keepdims), np.multiply, initial)
    return _starting(_reduced("min" if a.dtype == BOOL else "prod", a, axis, keepdims, where), np.multiply, initial)


def _extreme(
    kind: str, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    a, combine = as_array(a), np.maximum if kind == "max" else np.minimum
    if initial is None and (where is not True or 0 in (a.shape[each] for each in axes_of(a, axis))):
        raise ValueError(f"{combine.__name__} has no identity, so an empty axis or `where` needs `initial`")
    return _starting(_reduced(kind, a, axis, keepdims, where), combine, initial)


def _nan_extreme(
    kind: str, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    is_nan: Any = np.isnan(a := as_array(a))
    filled = Array(p.where(is_nan.node, _neutral(kind, a.dtype), a.node))
    found = _extreme(kind, filled, axis, keepdims=keepdims, initial=initial, where=where)
    is_final = initial is not None or a.dtype.kind != "f"
    return found if is_final else np.where(is_nan.all(axis, keepdims=keepdims), NAN, found)


def _logical(kind: str, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return _reduced(kind, truth(a), axis, keepdims, where)


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return own(math.prod(a.shape[each] for each in axes_of(a, axis)))
    return sum(np.broadcast_to(truth(where), a.shape), axis, keepdims=keepdims)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    a = floating(a) if dtype is None else summable(a, dtype)
    average = sum(a, axis, keepdims=keepdims, where=where) / _count(a, axis, keepdims, where)
    return average if dtype is None else average.astype(dtype, copy=False)


def squared_size(a: Any) -> Any:
    return np.square(a.real) + np.square(a.imag) if is_complex(a) else np.square(a)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    a, ddof = floating(summable(a, dtype)), ddof if correction is None else correction
    centre = np.mean(a, axis, keepdims=True, where=where) if mean is None else mean
    count = _count(a, axis, keepdims, where)
    freedom = count if isinstance(ddof, int) and ddof == 0 else np.maximum(count - ddof, 0)
    return sum(squared_size(a - centre), axis, keepdims=keepdims, where=where) / freedom


def _skipping_nan(function: Callable[..., Any]) -> Callable[..., Any]:
    def skipping(a: Any, *arguments: Any, where: Any = True, **settings: Any) -> Any:
        is_number = ~np.isnan(traced(a))
        return function(a, *arguments, where=is_number if where is True else is_number & where, **settings)

    return skipping


@implements(np.nanvar)
def nanvar(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **settings: Any) -> Any:
    variance = _skipping_nan(var)(a, axis, dtype, keepdims=keepdims, **settings)
    count = _skipping_nan(_count)(traced(a), axis, keepdims, where=settings.get("where", True))
    return np.where(count > settings.get("correction", settings.get("ddof", ZERO)), variance, NAN)


def _first_extreme(kind: str, skips_nan: bool, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    if axis is None or not a.ndim:
        return _first_extreme(kind, skips_nan, a.ravel(), 0).reshape((1,) * a.ndim if keepdims else ())
    axis, is_nan = normalize_axis_index(axis, a.ndim), np.isnan(a)
    if skips_nan:
        message = "All-NaN slice encountered"
        filled = p.where(is_nan.node, _neutral(kind, a.dtype), a.node)
        a = Array(p.checked(filled, is_nan.all(axis, keepdims=True).node, ValueError, message))
    wins = a == _extreme(kind, a, axis, keepdims=True)
    places = Array(p.iota(a.shape[axis], axis, a.ndim))
    candidates = np.where(wins if skips_nan else wins | is_nan, places, own(a.shape[axis]))
    return _reduced("min", as_array(candidates), axis, keepdims, True)


implement(
    {
        **dict.fromkeys((np.max, np.amax), functools.partial(_extreme, "max")),
        **dict.fromkeys((np.min, np.amin), functools.partial(_extreme, "min")),
        np.nanmax: functools.partial(_nan_extreme, "max"),
        np.nanmin: functools.partial(_nan_extreme, "min"),
        np.any: functools.partial(_logical, "max"),
        np.all: functools.partial(_logical, "min"),
        np.argmax: functools.partial(_first_extreme, "max", False),
        np.argmin: functools.partial(_first_extreme, "min", False),
        np.nanargmax: functools.partial(_first_extreme, "max", True),
        np.nanargmin: functools.partial(_first_extreme, "min", True),
        np.std: lambda *arguments, **settings: root(var(*arguments, **settings)),
        np.nanstd: lambda *arguments, **settings: root(nanvar(*arguments, **settings)),
        np.nansum: _skipping_nan(sum),
        np.nanprod: _skipping_nan(prod),
        np.nanmean: _skipping_nan(mean),
        np.count_nonzero: lambda a, axis=None, *, keepdims=False: sum(truth(a), axis, keepdims=keepdims),
        np.ptp: lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims),
    }
)
