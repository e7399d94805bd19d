"""Reading and writing through an index. Slices make views, and arrays are left to `Places`."""

import operator
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..array import Array
from ..complex_array import Complex
from ..errors import refusal
from ..graph import BOOL, Node
from ..operands import given, holds_stand_in, is_complex, parts, partwise, traced
from ..stand_in import StandIn, implements
from .creation import fitted
from .places import Places
from .views import viewed

_ALL = slice(None)
DEPENDS_ON_DATA = (
    "has a shape that depends on data; keep the shape with np.where(mask, a, b), or reduce with a.mean(where=mask), "
    "or put this step in a layer with its own output and gradients"
)


def _entry(item: Any) -> Any:
    """None, an ellipsis, a slice, an integer, or an array of integers or booleans."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, np.integer):
        return int(item)
    array = given(item) if holds_stand_in(item) or isinstance(item, np.ndarray) else np.asarray(item)
    if array.dtype.kind in "iub":
        return array
    if array.size or isinstance(item, np.ndarray | StandIn):
        raise IndexError(f"an index must be made of integers, booleans, slices, ... and None, not {array.dtype}")
    return array.astype(int)


def _is_array(entry: Any) -> bool:
    return isinstance(entry, np.ndarray | Array)


def _is_mask(entry: Any) -> bool:
    return _is_array(entry) and entry.dtype == BOOL


def _is_number(entry: Any) -> bool:
    """A traced integer, which makes a view as any other does."""
    return isinstance(entry, Array) and entry.is_scalar and entry.dtype != BOOL


def _axes_taken(entry: Any) -> int:
    return 0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1


def _entries(index: Any, ndim: int) -> list[Any]:
    """For all axes. An ellipsis stays, before the slices that it stands for, since it parts arrays even when empty."""
    entries = [_entry(item) for item in (index if isinstance(index, tuple) else (index,))]
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if (taken := sum(map(_axes_taken, entries))) > ndim:
        raise IndexError(f"too many indices for array: array is {ndim}-dimensional, but {taken} were indexed")
    place = ellipses[0] + 1 if ellipses else len(entries)
    entries[place:place] = [_ALL] * (ndim - taken)
    return entries


def _sliced(a: Array, entries: list[Any]) -> Array:
    ranges, shape = list[range](), list[int]()
    for entry in entries:
        if entry is None:
            shape.append(1)
        elif isinstance(entry, slice):
            ranges.append(range(a.shape[len(ranges)])[entry] or range(0))
            shape.append(len(ranges[-1]))
        elif entry is not ...:
            if not -(size := a.shape[len(ranges)]) <= entry < size:
                raise IndexError(f"index {entry} is out of bounds for axis {len(ranges)} with size {size}")
            ranges.append(range(entry % size, entry % size + 1))

    def write(base: Node, part: Node) -> Node:
        return p.replace(base, p.reshape(part, [len(each) for each in ranges]), ranges)

    index = (*(entry for entry in entries if entry is not ...), ...)
    return viewed(a, lambda base: p.reshape(p.select(base, ranges), shape), write, lambda x: x[index])


class _Split(NamedTuple):
    """An index as a view by its slices, and the arrays that pick from that view, by axis."""

    view: Array
    arrays: dict[int, Any]
    are_adjacent: bool


def _split(a: Array, entries: list[Any]) -> _Split:
    slices, arrays = list[Any](), dict[int, Any]()
    for entry in entries:
        if _is_array(entry):
            arrays[sum(not isinstance(each, int) for each in slices)] = entry
            slices += [_ALL] * _axes_taken(entry) or [None]
        elif entry is not ...:
            slices.append(entry)
    view = _sliced(a, slices)
    for axis, mask in arrays.items():
        if _is_mask(mask) and mask.size and (sizes := view.shape[axis : axis + mask.ndim]) != mask.shape:
            raise IndexError(f"a boolean index of shape {mask.shape} does not match axes of shape {sizes}")
    picking = [place for place, entry in enumerate(entries) if _is_array(entry) or isinstance(entry, int)]
    return _Split(view, arrays, picking[-1] - picking[0] == len(picking) - 1)


def _places(split: _Split) -> Places:
    indices: dict[int, Any] = {}
    for axis, array in split.arrays.items():
        if _is_mask(array):
            mask = (
                array.concrete(f"a[mask] with a traced mask {DEPENDS_ON_DATA}") if isinstance(array, Array) else array
            )
            indices.update(enumerate(np.atleast_1d(mask).nonzero(), axis))
        else:
            indices[axis] = array
    return Places(split.view.shape, indices, split.are_adjacent)


@implements(operator.getitem)
@partwise
def getitem(a: Array, index: Any) -> Array:
    entries = _entries(index, a.ndim)
    if any(map(_is_array, entries)):
        split = _split(a, entries)
        places = _places(split)
        if not places.shape or not all(_is_number(each) for each in split.arrays.values()):
            return Array(places.read(split.view.node))
        first = tuple(0 if axis in split.arrays else _ALL for axis in range(split.view.ndim))
        return viewed(split.view, places.read, places.written, lambda x: x[first])
    view = _sliced(a, entries)
    return view if view.shape or ... in entries else Array(view.node)


def _write_by_mask(split: _Split, value: Any) -> bool:
    """Where all that one mask chooses gets the same value, the number of its places does not matter."""
    (view, arrays, _), (axis, mask) = split, next(iter(split.arrays.items()))
    if len(arrays) > 1 or not _is_mask(mask) or not mask.ndim or mask.shape != view.shape[axis : axis + mask.ndim]:
        return False
    after = view.shape[axis + mask.ndim :]
    if any(size != 1 for size in np.shape(value)[::-1][len(after) :]):
        return False
    chosen = Array(fitted(value, after if np.size(value) != 1 else (), view.dtype))
    view[...] = np.where(mask.reshape(mask.shape + (1,) * len(after)), chosen, view)
    return True


def _is_part(value: Node, part: Node) -> bool:
    """`a[i] += b` ends with `a[i] = a[i]`, which need do nothing."""
    while value.op == part.op in ("reshape", "select") and (value.shape, value.setting) == (part.shape, part.setting):
        value, part = value.inputs[0], part.inputs[0]
        if value is part:
            return True
    return False


@implements(operator.setitem)
def setitem(a: Any, index: Any, value: Any) -> None:
    if isinstance(a, Complex):
        # Both are read first, since either may be a view of `a`.
        real, imag = (Array(x.node) if isinstance(x, Array) else x for x in parts(value))
        a.real[index], a.imag[index] = real, imag
        return
    entries, value = _entries(index, a.ndim), given(value)
    if not any(map(_is_array, entries)):
        view = _sliced(a, entries)
        node = fitted(value, view.shape, a.dtype)
        if a.read_only or not _is_part(node, view.node):
            (view if view.viewed else a).assign(node if view.viewed else p.reshape(node, ()))
    elif not _write_by_mask(split := _split(a, entries), value):
        places = _places(split)
        split.view.assign(places.written(split.view.node, fitted(value, places.shape, a.dtype), np.size(value) == 1))


def add_at(a: Any, index: Any, value: Any) -> None:
    """`a[index] += value`, where a repeated index adds each time."""
    if a.dtype.kind in "ib" and traced(value).dtype.kind == "f":
        raise refusal("adding floats into an array of integers would round each sum; make the array of floats")
    if is_complex(a):
        for part, added in zip(parts(a), parts(value), strict=True):
            add_at(part, index, added)
    elif any(map(_is_array, entries := _entries(index, a.ndim))):
        places = _places(split := _split(a, entries))
        sums = places.summed(fitted(value, places.shape, np.dtype(int) if a.dtype == BOOL else a.dtype))
        split.view[...] = split.view + Array(sums)
    else:
        a[index] = a[index] + value
