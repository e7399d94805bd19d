"""The ufuncs' `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .. import primitives as p
from ..array import Array
from ..operands import INFINITY, ZERO, floating, given, traced
from ..stand_in import UFUNCS, writable
from .calculus import running
from .indexing import add_at
from .joining import on_axis
from .reductions import halving, summable
from .ufuncs import constant, truth


def _log_sum_exp(a: Any, axis: Any, keepdims: bool) -> Any:
    largest = constant(a.max(axis, keepdims=True, initial=-INFINITY))
    shift = np.where(np.isfinite(largest), largest, ZERO)
    found = np.log(np.exp(a - shift).sum(axis, keepdims=True)) + shift
    return found if keepdims else found.squeeze(axis)


_REDUCTIONS: dict[np.ufunc, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_REDUCTIONS |= {np.fmax: np.nanmax, np.fmin: np.nanmin}
# The associative ufuncs, and how each converts its operand.
_ASSOCIATIVE: dict[np.ufunc, Callable[[Any], Any]] = {
    **dict.fromkeys((np.add, np.multiply), lambda a: summable(a, None)),
    **dict.fromkeys((np.maximum, np.minimum, np.fmax, np.fmin, np.bitwise_and, np.bitwise_or, np.bitwise_xor), traced),
    **dict.fromkeys((np.logical_and, np.logical_or, np.logical_xor), truth),
    **dict.fromkeys((np.logaddexp, np.logaddexp2, np.hypot), floating),
}


def _converted(ufunc: np.ufunc, array: Any, dtype: Any) -> Any:
    return _ASSOCIATIVE[ufunc](array) if dtype is None else traced(array).astype(dtype, copy=False)


def _reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = _converted(ufunc, array, dtype)
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](a, axis, keepdims=keepdims, initial=initial, where=where)
    if ufunc is np.hypot:
        a = abs(a)
    if where is not True:
        a = np.where(where, a, np.full_like(a, ufunc.identity, shape=()))
    found = _log_sum_exp(a, axis, keepdims) if ufunc is np.logaddexp else halving(ufunc, a, axis, keepdims)
    return found if initial is None else ufunc(found, initial)


def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    a = _converted(ufunc, array, dtype)
    axis = normalize_axis_index(axis, a.ndim)
    return np.cumsum(a, axis, a.dtype) if ufunc is np.add else running(ufunc, a, axis)


def _reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    a, starts = _converted(ufunc, array, dtype), np.asarray(indices, int)
    axis = normalize_axis_index(axis, a.ndim)
    if ((starts < 0) | (starts >= a.shape[axis])).any():
        raise IndexError(f"{starts} are not all within an axis of size {a.shape[axis]}")
    lengths = np.maximum(np.diff(starts, append=a.shape[axis]) - 1, 0)  # after each part's first element
    owners = np.repeat(np.arange(len(starts)), lengths)
    places = np.arange(len(owners)) + (starts + 1 + lengths - np.cumsum(lengths))[owners]
    found = np.take(a, starts, axis)
    ufunc.at(found, on_axis(axis, owners), np.take(a, places, axis))
    return found


def _outer(ufunc: np.ufunc, a: Any, b: Any, **settings: Any) -> Any:
    a, b = given(a), given(b)
    return ufunc(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b, **settings)


def _extreme_at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    """The last that is written to a place stays, so the winners are written last."""
    places = Array(p.iota(math.prod(a.shape))).reshape(writable(a).shape)[indices]
    values = np.full_like(a, b, shape=places.shape).ravel()
    order = np.argsort(values, descending=ufunc is np.minimum)
    winners, is_named = a.flatten(), np.zeros_like(a, bool).ravel()
    winners[places.ravel()[order]], is_named[places] = values[order], True
    a[...] = np.where(is_named.reshape(a.shape), ufunc(a, winners.reshape(a.shape)), a)


UFUNCS.update(
    {
        "add.at": lambda a, indices, b: add_at(writable(a), indices, b),
        "subtract.at": lambda a, indices, b: add_at(writable(a), indices, -given(b)),
    }
)
_ufunc: Any
for _ufunc in (np.maximum, np.minimum):
    UFUNCS[f"{_ufunc.__name__}.at"] = functools.partial(_extreme_at, _ufunc)
for _ufunc in (np.add, np.maximum, np.minimum):
    UFUNCS[f"{_ufunc.__name__}.reduceat"] = functools.partial(_reduceat, _ufunc)
for _ufunc in _ASSOCIATIVE:
    UFUNCS[f"{_ufunc.__name__}.reduce"] = functools.partial(_reduce, _ufunc)
    UFUNCS[f"{_ufunc.__name__}.accumulate"] = functools.partial(_accumulate, _ufunc)
for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc) and _ufunc.nin == 2 and not _ufunc.signature:
        UFUNCS[f"{_ufunc.__name__}.outer"] = functools.partial(_outer, _ufunc)
