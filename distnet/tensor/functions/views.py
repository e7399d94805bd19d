"""Functions that give the same elements in another shape or order, and share them where NumPy would."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from .. import primitives as p
from ..array import Array, View
from ..errors import refusal
from ..graph import Node
from ..operands import given, partwise, traced, unshared
from ..stand_in import implement, implements


def viewed(a: Array, read: Callable[[Node], Node], write: Callable[[Node, Node], Node], layout: Any) -> Array:
    return Array(read(a.node), None if a.is_scalar else View(a, read, write, layout))


def read_only_view(a: Array, name: str, read: Callable[[Node], Node], layout: Any) -> Array:
    reason = f"the result of {name} cannot be written, as its elements belong to another array; write into a .copy()"
    return Array(read(a.node), View(a, read, lambda base, _: base, layout), reason)


def hollow(a: Any) -> np.ndarray:
    """An ordinary array of the same shape and type that takes no memory. NumPy checks arguments on it."""
    return np.ndarray(a.shape, a.dtype, bytes(16), strides=(0,) * a.ndim)


def _reshaped(a: Array, shape: tuple[int, ...]) -> Array:
    old = a.shape
    return viewed(a, lambda x: p.reshape(x, shape), lambda _, x: p.reshape(x, old), lambda x: x.reshape(shape))


@implements(np.reshape)
@partwise
def reshape(a: Array, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    shape = hollow(a).reshape(shape).shape
    if order == "F":
        return reshape(a.T, shape[::-1], copy=copy).T
    if order != "C":
        raise refusal(f"traced arrays have no order in memory for order={order!r} to follow; use 'C' or 'F'")
    if a.viewed and not copy:
        try:
            a.layout().reshape(shape, copy=False)
        except ValueError:
            if copy is False:
                raise
            copy = True
    return Array(p.reshape(a.node, shape)) if copy else _reshaped(a, shape)


@implements(np.ravel)
@partwise
def ravel(a: Array, order: str = "C") -> Array:
    is_shared = not a.viewed or a.layout().flags["F" if order == "F" else "C"]
    return reshape(a, -1, order, copy=None if is_shared else True)


@implements(np.transpose)
@partwise
def transpose(a: Array, axes: Any = None) -> Array:
    order = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(f"the axes {axes} do not match an array of shape {a.shape}")
    back = sorted(range(a.ndim), key=order.__getitem__)
    return viewed(a, lambda x: p.transpose(x, order), lambda _, x: p.transpose(x, back), lambda x: x.transpose(order))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    source, destination = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis, start = normalize_axis_index(axis, a.ndim), start + a.ndim if start < 0 else start
    return moveaxis(a, axis, start - (axis < start))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = flip(m, [(), second, (first, second), first][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    return _broadcast(array, np.broadcast_to(hollow(array), shape).shape)


@partwise
def _broadcast(a: Array, shape: tuple[int, ...]) -> Array:
    return read_only_view(a, "np.broadcast_to", lambda x: p.broadcast(x, shape), lambda x: np.broadcast_to(x, shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = [given(each) for each in args]
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(each if np.shape(each) == shape else np.broadcast_to(each, shape) for each in arrays)


@partwise
def _windows(a: Array, sizes: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    def read(node: Node) -> Node:
        x = Array(node)
        for size, axis in zip(sizes, axes, strict=True):
            places = p.add(p.iota(x.shape[axis] - size + 1, 0, 2), p.iota(size, 1, 2))
            x = moveaxis(gathered(x, places, axis), axis + 1, -1)
        return x.node

    layout: Any = lambda x: sliding_window_view(x, sizes, axes)  # noqa: E731
    return read_only_view(a, "sliding_window_view", read, layout)


@implements(sliding_window_view)
def windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    sliding_window_view(hollow(x), window_shape, axis)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    return _windows(x, tuple(np.atleast_1d(window_shape).tolist()), axes)


@partwise
def gathered(a: Array, places: Node, axis: int) -> Array:
    """`np.take`, for places that are known to lie within the axis."""
    before, after = a.shape[:axis], a.shape[axis + 1 :]
    source = p.reshape(a.node, (math.prod(before), a.shape[axis], math.prod(after)))
    indices = p.broadcast(p.reshape(places, (1, places.size)), (source.shape[0], places.size))
    return Array(p.reshape(p.gather(source, indices), (*before, *places.shape, *after)))


def _at_least(function: Callable[..., Any]) -> Callable[..., Any]:
    def each_of(*arys: Any) -> Any:
        results = tuple(reshape(x, function(hollow(x)).shape) for x in map(traced, arys))
        return results[0] if len(results) == 1 else results

    return each_of


def _spread(arguments: tuple[Any, ...]) -> Any:
    """Methods take `(2, 3)` or `2, 3`."""
    return arguments[0] if len(arguments) == 1 else arguments


_TABLE: dict[Any, Callable[..., Any]] = {
    "ndarray.reshape": lambda a, *shape, **settings: reshape(a, _spread(shape), **settings),
    "ndarray.transpose": lambda a, *axes: transpose(a, _spread(axes) if axes else None),
    "ndarray.flatten": lambda a, order="C": unshared(reshape(a, -1, order)),
    "ndarray.view": lambda a: a[...],
    np.squeeze: lambda a, axis=None: reshape(a, hollow(a).squeeze(axis).shape),
    np.expand_dims: lambda a, axis: reshape(a, np.expand_dims(hollow(a), axis).shape),
    np.fliplr: lambda m: flip(m, 1),
    np.flipud: lambda m: flip(m, 0),
    **dict.fromkeys((np.matrix_transpose, np.linalg.matrix_transpose), lambda x: swapaxes(x, -1, -2)),
    **{function: _at_least(function) for function in (np.atleast_1d, np.atleast_2d, np.atleast_3d)},
    np.shape: operator.attrgetter("shape"),
    np.ndim: operator.attrgetter("ndim"),
}
implement(_TABLE)
