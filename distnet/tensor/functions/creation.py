"""New arrays, by `*_like` or `like=`, and questions about shapes and types."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import primitives as p
from ..array import Array
from ..complex_array import Complex
from ..graph import Node
from ..operands import (
    ONE,
    ZERO,
    floating,
    given,
    holds_stand_in,
    is_complex,
    model_type,
    node_of,
    own,
    parts,
    traced,
    traced_type,
    unshared,
)
from ..stand_in import StandIn, implement, implements
from .views import hollow


def fitted(value: Any, shape: tuple[int, ...], dtype: np.dtype) -> Node:
    """`value`, as it would be written into an array of this shape and type."""
    node = node_of(value, dtype)
    sizes = node.shape
    while len(sizes) > len(shape) and sizes[0] == 1:
        sizes = sizes[1:]
    if len(sizes) > len(shape) or any(
        size not in (1, room) for size, room in zip(sizes[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"could not broadcast input array from shape {node.shape} into shape {shape}")
    return p.broadcast(p.reshape(node, sizes), shape)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    if dtype is None:
        fill_value = given(fill_value)
        dtype = fill_value.dtype if isinstance(fill_value, StandIn) else model_type(np.result_type(fill_value))
    shape = np.broadcast_shapes(tuple(map(operator.index, shape)) if np.iterable(shape) else operator.index(shape))
    if np.dtype(dtype).kind == "c":
        return Complex(*(full(shape, part, np.finfo(dtype).dtype) for part in parts(fill_value)))
    return Array(fitted(fill_value, shape, traced_type(dtype)))


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Any:
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def _filled(number: Any) -> Callable[..., Any]:
    return lambda shape, dtype=None, order="C": full(shape, number, model_type(float) if dtype is None else dtype)


def _filled_like(number: Any) -> Callable[..., Any]:
    return lambda a, *arguments, **settings: full_like(a, number, *arguments, **settings)


@implements(np.array)
def array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = None, ndmin: int = 0) -> Any:
    value = given(object)
    if not isinstance(value, StandIn):
        return full((1,) * (ndmin - np.ndim(value)) + np.shape(value), value, dtype)
    value = value.astype(value.dtype if dtype is None else dtype, copy=bool(copy))
    return value.reshape((1,) * (ndmin - value.ndim) + value.shape) if ndmin > value.ndim else value


@implements(np.asarray, np.asanyarray, np.ascontiguousarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return array(a, dtype, copy=copy)


def _constant(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **settings: array(function(*arguments, **settings), settings.get("dtype"))


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    if num < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    start, stop, steps = given(start), given(stop), num - endpoint
    span = floating(stop - start)
    places = Array(p.iota(num, span.ndim, span.ndim + 1))  # last, so that the rows stay first
    points = np.expand_dims(start, -1) + places * (span / own(max(steps, 1)))[..., None]
    if endpoint and num > 1:
        points = np.where(places == own(steps), np.expand_dims(stop, -1), points)
    points = np.moveaxis(points, -1, axis)
    if dtype is not None:
        points = (np.floor(points) if np.dtype(dtype).kind == "i" else points).astype(dtype)
    return (unshared(points), span / own(steps or np.nan)) if retstep else unshared(points)


@implements(np.logspace)
def logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, *, axis: int = 0) -> Any:
    start, stop, spread = np.broadcast_arrays(start, stop, traced(base))
    return np.expand_dims(spread, axis) ** linspace(start, stop, num, endpoint, axis=axis)


@implements(np.geomspace)
def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, axis: int = 0) -> Any:
    start, ratio = np.broadcast_arrays(start, traced(stop) / start)
    return np.expand_dims(start, axis) * np.exp(linspace(ZERO, np.log(ratio), num, endpoint, axis=axis))


def _on_hollow(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that looks at shapes and types alone."""

    def plain(value: Any) -> Any:
        return hollow(given(value)) if holds_stand_in(value) else value

    return lambda *arguments, **settings: function(*map(plain, arguments), **{k: plain(v) for k, v in settings.items()})


_OF_SHAPES = (np.size, np.result_type, np.can_cast, np.common_type, np.einsum_path)
_OF_SHAPES += (np.tril_indices_from, np.triu_indices_from, np.diag_indices_from)  # type: ignore[assignment]

_TABLE: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.zeros, np.empty), _filled(ZERO)),
    **dict.fromkeys((np.zeros_like, np.empty_like), _filled_like(ZERO)),
    np.ones: _filled(ONE),
    np.ones_like: _filled_like(ONE),
    **{function: _constant(function) for function in (np.arange, np.eye, np.identity, np.tri)},
    **{function: _on_hollow(function) for function in _OF_SHAPES},
    np.iscomplexobj: is_complex,
    np.isrealobj: lambda x: not is_complex(x),
    np.array_repr: repr,
    np.array_str: str,
}
implement(_TABLE)
