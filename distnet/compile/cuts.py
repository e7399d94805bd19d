"""Which values can be computed in independent blocks, and how one block of them is.

A cut runs along one axis, or along several neighbours, which then act as one. It is made of `units`, of which a block
takes a whole number.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..tensor.graph import Node, Shape
from .row_axes import Way, ways_of

VIEWS = ("reshape", "transpose", "select", "broadcast")
_MOST_VIEWS = 32  # of one another
type Starts = tuple[int | None, ...]  # for each input, the axis at which its cut starts, or None for all of it


class Source(NamedTuple):
    """A stored value that is cut, or any value that is read whole."""

    value: Node
    runs: int  # of its memory, that make up a block; 0 if it is whole


class Cut(NamedTuple):
    """How a node's work is divided. With no `start`, each block gives a term of the result, and not a part."""

    units: int
    start: int | None
    starts: Starts
    sources: tuple[Source, ...]


def stored(x: Node) -> Node:
    """What a view shows."""
    while x.op in VIEWS:
        x = x.inputs[0]
    return x


def _run(shape: Shape, start: int, units: int) -> range:
    """The fewest axes from `start` on that hold a multiple of the units."""
    counts = enumerate(itertools.accumulate(shape[start:], operator.mul), start + 1)
    return range(start, next((stop for stop, count in counts if count % units == 0), start))


def block_shape(shape: Shape, start: int, units: int, taken: int) -> Shape:
    run = _run(shape, start, units)
    length = math.prod(shape[axis] for axis in run) // units * taken
    return *shape[:start], *(1,) * (len(run) - 1), length, *shape[run.stop :]


def _joined(node: Node, ways: Sequence[Way | None], units: int) -> Starts | None:
    """One way for each axis of a run. Each input must be whole in all of them, or have the same run."""
    if not ways or None in ways:
        return None
    starts = []
    for x, axes in zip(node.inputs, zip(*(way[1] for way in ways if way), strict=True), strict=True):
        run = () if axes[0] is None else _run(x.shape, axes[0], units)
        if [axis for axis in run if x.shape[axis] > 1] != [axis for axis in axes if axis is not None]:
            return None
        if run and None in axes:
            return None
        starts.append(axes[0])
    return tuple(starts)


def starts_of(node: Node, start: int, units: int) -> Starts | None:
    """For a result that is cut from the axis `start` on."""
    if node.op == "reshape":
        shape, before = node.inputs[0].shape, math.prod(node.shape[:start])
        return next(((axis,) for axis in range(len(shape)) if math.prod(shape[:axis]) == before), None)
    by_axis = {way[0]: way for way in ways_of(node)}
    return _joined(node, [by_axis.get(axis) for axis in _run(node.shape, start, units) if node.shape[axis] > 1], units)


def _sources(node: Node, starts: Starts | None, units: int, depth: int = 0) -> Iterator[Source | None]:
    """None stands for an input that cannot be cut so."""
    if starts is None or depth > _MOST_VIEWS:
        yield None
        return
    for x, start in zip(node.inputs, starts, strict=True):
        if start is not None and x.op in VIEWS:
            yield from _sources(x, starts_of(x, start, units), units, depth + 1)
        else:
            yield Source(x, 0 if start is None else math.prod(x.shape[:start]))


def _candidates(node: Node) -> Iterator[tuple[int, int | None, Starts | None]]:
    def from_axis(start: int) -> Iterator[tuple[int, int | None, Starts | None]]:
        for units in sorted(set(itertools.accumulate(node.shape[start:], operator.mul)), reverse=True):
            yield units, start, starts_of(node, start, units)

    if node.op == "window_max":
        yield node.inputs[0].shape[0], 0, (0,)
        return
    long_axes = [axis for axis, size in enumerate(node.shape) if size > 1]
    sums = [way for way in ways_of(node) if way[0] is None and node.inputs[0].shape[way[1][0] or 0] > 1]
    for start in long_axes[:1]:
        yield from from_axis(start)
    for count in range(len(sums), 0, -1):
        units = math.prod(node.inputs[0].shape[way[1][0] or 0] for way in sums[:count])
        yield units, None, _joined(node, sums[:count], units)
    for start in long_axes[1:]:
        yield from from_axis(start)


def cuts_of(node: Node) -> Iterator[Cut]:
    """The finest of the first axes come first. Any divisor of a cut's units serves as well."""
    for units, start, starts in _candidates(node):
        sources = list(_sources(node, starts, units))
        if starts is not None and None not in sources:
            yield Cut(units, start, starts, tuple(filter(None, sources)))
