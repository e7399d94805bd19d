"""Joining, splitting, repeating and rolling."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .. import primitives as p
from ..array import Array
from ..operands import complex_of, given, is_complex, nodes_of, parts, partwise, traced, unshared
from ..stand_in import StandIn, implement, implements


def on_axis(axis: int, index: Any) -> tuple[Any, ...]:
    """The index that applies `index` to one axis, which may count from the end."""
    return (*[slice(None)] * axis, index) if axis >= 0 else (..., index, *[slice(None)] * (-1 - axis))


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    arrays = [given(each) for each in arrays]
    if dtype is not None:
        arrays = [traced(each).astype(dtype, casting=casting, copy=False) for each in arrays]
    if is_complex(arrays):
        return complex_of(*(concatenate(each, axis) for each in zip(*map(parts, arrays), strict=True)))
    nodes = nodes_of(*arrays, widest=True)
    if axis is None:
        nodes, axis = [p.reshape(node, (node.size,)) for node in nodes], 0
    axis = normalize_axis_index(axis, nodes[0].ndim)
    if len({(node.ndim, node.shape[:axis], node.shape[axis + 1 :]) for node in nodes}) > 1:
        raise ValueError(f"arrays of shapes {[node.shape for node in nodes]} cannot be joined along axis {axis}")
    return Array(p.concatenate([node for node in nodes if node.shape[axis]] or nodes[:1], axis))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, **settings: Any) -> Any:
    arrays = [given(each) for each in arrays]
    if len(shapes := {np.shape(each) for each in arrays}) > 1:
        raise ValueError(f"all input arrays must have the same shape, not {sorted(shapes)}")
    shape = shapes.pop()
    axis = normalize_axis_index(axis, len(shape) + 1)
    return concatenate([np.reshape(each, (*shape[:axis], 1, *shape[axis:])) for each in arrays], axis, **settings)


@implements(np.hstack)
def hstack(tup: Any, **settings: Any) -> Any:
    arrays = [np.atleast_1d(given(each)) for each in tup]
    return concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, **settings)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth_of(item: Any) -> int:
        return 1 + depth_of(item[0]) if isinstance(item, list) else 0

    def most_axes(item: Any) -> int:
        return max(map(most_axes, item)) if isinstance(item, list) else np.ndim(item)

    def joined(item: Any, depth: int) -> Any:
        if depth_of(item) != depth:
            raise ValueError("the lists given to np.block differ in depth")
        if depth:
            return np.concatenate([joined(each, depth - 1) for each in item], -depth)
        return np.reshape(given(item), (1,) * (ndim - np.ndim(item)) + np.shape(item))

    ndim = max(depth_of(arrays), most_axes(arrays))
    return unshared(joined(arrays, depth_of(arrays)))


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        edges = [0, *indices_or_sections, ary.shape[axis]]
    elif (sections := int(indices_or_sections)) > 0:
        size, longer = divmod(ary.shape[axis], sections)
        edges = [size * place + min(place, longer) for place in range(sections + 1)]
    else:
        raise ValueError("number sections must be larger than 0.")
    return [ary[on_axis(axis, slice(*pair))] for pair in itertools.pairwise(edges)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not np.ndim(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ValueError(f"an axis of size {ary.shape[axis]} cannot be split into {indices_or_sections} equal parts")
    return array_split(ary, indices_or_sections, axis)


@partwise
def _copies(a: Array, outer: tuple[int, ...], inner: tuple[int, ...]) -> Array:
    """Each axis `outer` times over, with each element `inner` times."""
    triples = list(zip(outer, a.shape, inner, strict=True))
    pairs = [pair for o, size, i in triples for pair in [(1, o)] * (o != 1) + [(size, size)] + [(1, i)] * (i != 1)]
    spread = p.broadcast(p.reshape(a.node, [old for old, _ in pairs]), [new for _, new in pairs])
    return Array(p.reshape(spread, [math.prod(triple) for triple in triples]))


def _counts(counts: Any) -> tuple[int, ...]:
    found = tuple(map(operator.index, counts if np.ndim(counts) else [counts]))
    if min(found, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return found


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    a, reps = traced(A), _counts(reps)
    ndim = max(a.ndim, len(reps))
    return _copies(a.reshape((1,) * (ndim - a.ndim) + a.shape), (1,) * (ndim - len(reps)) + reps, (1,) * ndim)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a = a.ravel() if axis is None or not a.ndim else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    if isinstance(repeats, StandIn):
        repeats = repeats.concrete("the shape of np.repeat would depend on traced counts; weight by them instead")
    if np.size(repeats) != 1:
        return np.take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)
    inner = tuple(_counts(repeats)[0] if each == axis else 1 for each in range(a.ndim))
    return _copies(a, (1,) * a.ndim, inner)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    if isinstance(shift, StandIn) and not shift.ndim and not np.ndim(axis):
        return np.take(a, Array(p.iota(a.shape[axis])) - shift, axis, mode="wrap")
    for by, each in np.broadcast(shift, axis):
        each = normalize_axis_index(each, a.ndim)
        edge = -int(by) % (a.shape[each] or 1)
        a = concatenate([a[on_axis(each, slice(edge, None))], a[on_axis(each, slice(edge))]], each)
    return unshared(a)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    return np.take(
        arr, np.delete(np.arange(np.size(arr, axis)), obj if isinstance(obj, slice) else np.asarray(obj)), axis
    )


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    arr, values = traced(arr).ravel() if axis is None else traced(arr), given(values)
    axis = normalize_axis_index(axis or 0, arr.ndim)
    obj, size = obj if isinstance(obj, slice) else np.asarray(obj), arr.shape[axis]
    count = len(np.insert(np.arange(size), obj, 0)) - size
    if count == 1:  # one place takes any number of values
        values = np.reshape(values, (1,) * (arr.ndim - np.ndim(values)) + np.shape(values))
        values = values if isinstance(obj, slice) or obj.ndim else np.moveaxis(values, 0, axis)
        count = values.shape[axis]
    new = np.full_like(arr, values, shape=(*arr.shape[:axis], count, *arr.shape[axis + 1 :]))
    return np.take(concatenate([arr, new], axis), np.insert(np.arange(size), obj, size + np.arange(count)), axis)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    shapes = [[-1 if each == axis else 1 for each in range(len(xi))] for axis in axes]
    grids: Any = [np.reshape(given(x), shape) for x, shape in zip(xi, shapes, strict=True)]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(map(np.copy, grids) if copy else grids)


def _as_column(x: Any) -> Any:
    return x if np.ndim(x) > 1 else np.reshape(x, (-1, 1))


def _resize(a: Any, new_shape: Any) -> Any:
    size = math.prod(_counts(new_shape))
    return (
        tile(a.ravel(), -(-size // a.size))[:size].reshape(new_shape) if a.size else np.zeros_like(a, shape=new_shape)
    )


implement(
    {
        np.vstack: lambda tup, **settings: concatenate([np.atleast_2d(given(x)) for x in tup], 0, **settings),
        np.dstack: lambda tup: concatenate([np.atleast_3d(given(x)) for x in tup], 2),
        np.column_stack: lambda tup: concatenate([_as_column(given(x)) for x in tup], 1),
        np.append: lambda arr, values, axis=None: concatenate([arr, values], axis),
        np.hsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, min(1, ary.ndim - 1)),
        np.vsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, 0),
        np.dsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, 2),
        np.unstack: lambda x, *, axis=0: tuple(x[on_axis(axis, place)] for place in range(x.shape[axis])),
        np.resize: _resize,
    }
)
