"""Indexing by arrays of integers, as a gather or a scatter on three axes: groups, places and columns."""

import math
from typing import Any

import numpy as np

from .. import primitives as p
from ..array import Array
from ..graph import INT, Node, Shape
from ..operands import node_of, own
from ..routines import last_writers
from ..trace import running_trace


def within(index: Any, size: int) -> Any:
    """`index`, checked, and counted from the start."""
    message = f"index {{}} is out of bounds for an axis of size {size}"
    if isinstance(index, Array):
        node, line = index.node, running_trace("an index").line()
        is_wrong = p.apply("bitwise_or", p.apply("less", node, -size), p.apply("less_equal", size, node))
        node = p.checked(node, is_wrong, IndexError, f"{message}\n  at {line}" if line else message)
        return Array(p.where(p.apply("less", node, 0), p.add(node, size), node))
    index = index.astype(INT, copy=False)
    if (is_wrong := (index < -size) | (index >= size)).any():
        raise IndexError(message.format(index[is_wrong].flat[0]))
    return np.where(index < 0, index + size, index)


def _counts_along(index: Any, axis: int, shape: Shape, size: int) -> bool:
    """Whether `index` is `np.arange(size)` along this axis of `shape`."""
    if isinstance(index, Array) or axis >= len(shape) or shape[axis] != size:
        return False
    sizes = (1,) * (len(shape) - index.ndim) + index.shape
    return sizes[axis] == size == index.size and np.array_equal(index.ravel(), np.arange(size))


class Places:
    """What `indices`, by axis, pick from an array of shape `whole`.

    The axes before the first index are the groups, and so are those that an index merely counts through, as in
    `p[np.arange(len(p)), labels]`. The rows then stay apart, each on its rank.
    """

    def __init__(self, whole: Shape, indices: dict[int, Any], are_adjacent: bool) -> None:
        try:
            picked = np.broadcast_shapes(*(index.shape for index in indices.values()))
        except ValueError:
            raise IndexError(f"indices of shapes {[each.shape for each in indices.values()]} do not match") from None
        first, axes = min(indices), list(indices)
        others = [axis for axis in range(first, len(whole)) if axis not in indices]
        counted = 0
        while counted < len(axes) - 1 and _counts_along(indices[axes[counted]], counted, picked, whole[axes[counted]]):
            counted += 1
        flat: Any = None
        for axis in axes[counted:]:
            index = within(indices[axis], whole[axis]) if math.prod(picked) else np.zeros(picked, INT)
            flat = index if flat is None else flat * own(whole[axis]) + index
        columns = tuple(whole[axis] for axis in others)
        self._order = [*range(first), *axes, *others]
        self._ordered = tuple(whole[axis] for axis in self._order)
        groups, count = math.prod(self._ordered[: first + counted]), math.prod(picked[counted:])
        self._source = (groups, math.prod(whole[axis] for axis in axes[counted:]), math.prod(columns))
        self._values = (groups, count, math.prod(columns))
        self._gathered = (*whole[:first], *picked, *columns)
        ahead = range(0) if are_adjacent else range(first, first + len(picked))
        self._result_order = [*ahead, *(axis for axis in range(len(self._gathered)) if axis not in ahead)]
        self.shape = tuple(self._gathered[axis] for axis in self._result_order)
        spread = (*whole[:first], *picked) if counted else picked
        self._indices = np.broadcast_to(flat, spread).reshape(groups if counted else 1, count)

    def _for_groups(self, indices: Any) -> Node:
        return p.broadcast(node_of(indices, INT), (self._source[0], indices.shape[1]))

    def _as_source(self, whole: Node) -> Node:
        return p.reshape(p.transpose(whole, self._order), self._source)

    def _as_whole(self, source: Node) -> Node:
        return p.transpose(p.reshape(source, self._ordered), np.argsort(self._order).tolist())

    def _as_values(self, values: Node) -> Node:
        return p.reshape(p.transpose(values, np.argsort(self._result_order).tolist()), self._values)

    def read(self, whole: Node) -> Node:
        values = p.gather(self._as_source(whole), self._for_groups(self._indices))
        return p.transpose(p.reshape(values, self._gathered), self._result_order)

    def summed(self, values: Node) -> Node:
        """Zeros, with `values` added at the places."""
        return self._as_whole(p.scatter_add(self._as_values(values), self._for_groups(self._indices), self._source[1]))

    def written(self, whole: Node, values: Node, are_equal: bool = False) -> Node:
        """`whole`, with `values` at the places. Where a place is named twice, the last value stays."""
        if not values.size:
            return whole
        (groups, count), length, values = self._indices.shape, self._source[1], self._as_values(values)
        if isinstance(self._indices, np.ndarray):
            writers = node_of(last_writers(self._indices, np.empty((groups, length), bool)))
        elif count == 1 or are_equal:  # any writer will do
            hits = p.scatter_add(p.full((groups, count, 1), 1, INT), self._indices.node, length)
            writers = p.subtract(p.apply("minimum", p.reshape(hits, (groups, length)), 1), 1)
        else:
            inputs = [self._indices.node, p.full((groups, length), 0, INT)]
            writers = p.routine("last_writers", inputs, 1, (groups, length), INT)
        new = p.gather(values, self._for_groups(Array(p.apply("maximum", writers, 0))))
        is_kept = p.reshape(p.apply("less", writers, 0), (groups, length, 1))
        return self._as_whole(p.where(is_kept, self._as_source(whole), new))
