"""Indexing under other names: taking, putting, diagonals and triangles."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .. import primitives as p
from ..array import Array
from ..errors import refusal
from ..operands import ZERO, given, own, partwise, traced
from ..stand_in import StandIn, implement, implements, writable
from .indexing import DEPENDS_ON_DATA
from .joining import on_axis
from .views import hollow, read_only_view, viewed


def _in_mode(indices: Any, size: int, mode: str) -> Any:
    indices = given(indices)
    indices = indices if isinstance(indices, StandIn) else np.asarray(indices)
    if indices.dtype == bool or not indices.size:
        indices = indices.astype(int)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return indices if mode == "raise" else indices % own(size) if mode == "wrap" else indices.clip(ZERO, own(size - 1))


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    a = traced(a).ravel() if axis is None else traced(a)
    axis = normalize_axis_index(axis or 0, a.ndim)
    return a[on_axis(axis, _in_mode(indices, a.shape[axis], mode))]


def _along_axis(shape: tuple[int, ...], indices: Any, axis: int) -> tuple[Any, ...]:
    indices, axis = given(indices), normalize_axis_index(axis, len(shape))
    if np.ndim(indices) != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    return tuple(
        indices if each == axis else np.arange(size).reshape(size, *[1] * (len(shape) - 1 - each))
        for each, size in enumerate(shape)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr = traced(arr).ravel() if axis is None else traced(arr)
    return arr[_along_axis(arr.shape, indices, axis or 0)]


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if axis is None:
        flat = writable(arr).flatten()
        flat[given(indices)] = values
        arr[...] = flat.reshape(arr.shape)
    else:
        writable(arr)[_along_axis(arr.shape, indices, axis)] = values


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    places = _in_mode(ind, np.size(a), mode).ravel()
    put_along_axis(a, places, np.resize(given(v), places.shape), None)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = traced(src).astype(dst.dtype, casting=casting, copy=False)
    writable(dst)[...] = src if where is True else np.where(where, src, dst)


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    writable(a)[...] = np.where(np.reshape(mask, a.shape), np.resize(given(values), a.shape), a)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"an array of shape {a.shape} has no diagonal to fill")
    places = np.arange(min(a.shape))
    if a.ndim == 2 and not np.ndim(val):
        writable(a)[offsets(*a.shape) == ZERO] = val
    else:
        writable(a)[(places,) * a.ndim] = np.resize(given(val), len(places))


def offsets(rows: int, columns: int) -> Any:
    """Each element's distance above the diagonal."""
    return Array(p.subtract(p.iota(columns, 1, 2), p.iota(rows, 0, 2)))


@partwise
def writable_diagonal(a: Array, offset: int, axis1: int, axis2: int) -> Array:
    shape, columns = hollow(a).diagonal(offset, axis1, axis2).shape, a.shape[axis2]
    moved: Any = np.moveaxis(a, (axis1, axis2), (-2, -1))
    flat, start = (*shape[:-1], a.shape[axis1] * columns), offset if offset >= 0 else -offset * columns
    ranges = p.along(len(shape) - 1, range(flat[-1])[start :: columns + 1][: shape[-1]] or range(0), len(shape))
    return viewed(
        moved,
        lambda base: p.select(p.reshape(base, flat), ranges),
        lambda base, part: p.reshape(p.replace(p.reshape(base, flat), part, ranges), base.shape),
        lambda x: x.diagonal(offset, -2, -1),
    )


@implements(np.diagonal)
@partwise
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return read_only_view(writable_diagonal(a, offset, axis1, axis2), "np.diagonal", lambda x: x, lambda x: x)


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return diagonal(v, k)
    size = len(v) + abs(k)
    return _kept(np.pad(v, (max(k, 0), max(-k, 0))), offsets(size, size) == own(int(k)))


@partwise
def _kept(a: Array, mask: Array) -> Array:
    return Array(p.where(mask.node, a.node, 0))


def _triangle(keeps: np.ufunc) -> Callable[..., Any]:
    return lambda m, k=0: _kept(m, keeps(offsets(*(m.shape * 2)[-2:]), k))


def _of_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose shape depends on data, which only an eager trace can run."""

    def plain(value: Any) -> Any:
        return value.concrete(f"np.{function.__name__} {DEPENDS_ON_DATA}") if isinstance(value, StandIn) else value

    return lambda *arguments, **settings: function(*map(plain, arguments), **settings)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    return take(a, np.nonzero(condition)[0], axis)


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(shape)
    is_wrong = (indices < ZERO) | (indices >= own(math.prod(shape)))
    indices = Array(p.checked(indices.node, is_wrong.node, ValueError, f"index {{}} is out of bounds for {shape}"))
    return tuple(indices // own(math.prod(shape[axis + 1 :])) % own(size) for axis, size in enumerate(shape))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise") -> Any:
    flat = ZERO
    for index, size in zip(multi_index, map(int, dims), strict=True):
        index = traced(_in_mode(index, size, mode))
        is_wrong = (index < ZERO) | (index >= own(size))
        flat = flat * own(size) + Array(p.checked(index.node, is_wrong.node, ValueError, "invalid coordinate {}"))
    return flat


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    vectors = [np.flatnonzero(each) if each.dtype == bool else each for each in map(given, args)]
    if any(each.ndim != 1 for each in vectors):
        raise ValueError("Cross index must be 1 dimensional")
    return np.meshgrid(*vectors, copy=False, sparse=True, indexing="ij")


@implements(np.apply_along_axis)
def apply_along_axis(*_: Any, **__: Any) -> Any:
    raise refusal("np.apply_along_axis is a Python loop over the rows; write the function on whole arrays, with axis=")


def _unique(ar: Any, *arguments: Any, **settings: Any) -> Any:
    if ar.dtype.kind in "fc":  # its values would lose their gradient
        raise refusal(f"np.unique {DEPENDS_ON_DATA}")
    return _of_values(np.unique)(ar, *arguments, **settings)


_TABLE: dict[Any, Callable[..., Any]] = {
    np.tril: _triangle(np.less_equal),
    np.triu: _triangle(np.greater_equal),
    np.diagflat: lambda v, k=0: diag(v.ravel(), k),
    np.linalg.diagonal: lambda x, *, offset=0: diagonal(x, offset, -2, -1),
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: diagonal(a, offset, axis1, axis2).sum(-1, dtype),
    np.linalg.trace: lambda x, *, offset=0, dtype=None: diagonal(x, offset, -2, -1).sum(-1, dtype),
    np.extract: lambda condition, arr: compress(np.ravel(condition), arr),
    np.unique: _unique,
    **{function: _of_values(function) for function in (np.nonzero, np.flatnonzero, np.argwhere)},
    "ndarray.compress": lambda a, condition, axis=None: compress(condition, a, axis),
    "ndarray.fill": lambda a, value: a.__setitem__(..., value),
}
implement(_TABLE)
