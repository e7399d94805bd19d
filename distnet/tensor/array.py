"""The stand-in for an array of real numbers: a node of the graph, with NumPy's views and changes in place."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .errors import refusal
from .graph import Node
from .stand_in import KEPT, StandIn
from .trace import ChangedInScan, Trace, current, running_trace


class View(NamedTuple):
    """How an array follows from the one whose memory it would share in NumPy."""

    base: Array
    read: Callable[[Node], Node]
    write: Callable[[Node, Node], Node]  # (the base, the view's new value) -> the base's new value
    layout: Callable[[np.ndarray], np.ndarray]  # the same view of a real array


class Array(StandIn):
    """Real numbers. Nodes never change, so writing in place gives the array, and all its views, a new node."""

    __slots__ = ("_changes", "_node", "_seen_changes", "_trace", "read_only", "viewed")

    def __init__(
        self, node: Node, viewed: View | None = None, read_only: str | None = None, scans: int | None = None
    ) -> None:
        """`scans` is the number of scans within which the array counts as made, if not those now running."""
        self._node, self.viewed = node, viewed
        self._trace: Trace = running_trace("a traced array")
        self.read_only: str | None = read_only or (viewed.base.read_only if viewed else None)  # the reason
        scans = len(self._trace.scan_states) if scans is None else scans
        # Shared by all views of an array: how often it has changed, and within how many scans it was made.
        self._changes: list[int] = viewed.base._changes if viewed else [0, scans]
        self._seen_changes = self._changes[0]

    is_scalar = property(lambda self: not self._node.shape and not self.viewed)
    shape = property(lambda self: self._node.shape)
    dtype = property(lambda self: self._node.dtype)

    @property
    def node(self) -> Node:
        if self._trace is not current.trace:
            raise refusal(KEPT)
        return self._node if self._seen_changes == self._changes[0] else self._read_again()

    def _read_again(self) -> Node:
        stale, array = [], self
        while array.viewed and array._seen_changes != self._changes[0]:
            stale.append((array, array.viewed))
            array = array.viewed.base
        for array, view in reversed(stale):
            array._node, array._seen_changes = view.read(view.base._node), self._changes[0]
        return self._node

    @property
    def owner(self) -> Array:
        """The array whose memory this one would lie in."""
        array = self
        while array.viewed:
            array = array.viewed.base
        return array

    @property
    def scans(self) -> int:
        """Within how many it was made."""
        return self._changes[1]

    def carry(self, node: Node, scans: int) -> None:
        """Have a value that changes with the turns of a scan, or again one that does not."""
        self._node, self._changes[:] = node, (self._changes[0] + 1, scans)

    def assign(self, node: Node) -> None:
        """Change in place to a value of the same shape and type."""
        if self.read_only:
            raise refusal(self.read_only)
        if len(self._trace.scan_states) > self._changes[1]:
            raise ChangedInScan(self.owner)
        array = self
        while array.viewed:
            node, array = array.viewed.write(array.viewed.base.node, node), array.viewed.base
        array._node = node
        self._changes[0] += 1

    def layout(self) -> np.ndarray:
        """A real array with the strides that this one would have. It has no memory, so it must not be read."""
        views, array = [], self
        while array.viewed:
            views.append(array.viewed.layout)
            array = array.viewed.base
        strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        real = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), array.shape, strides)
        for view in reversed(views):
            real = view(real)
        return real

    def shown_values(self) -> np.ndarray | None:
        return self._trace.value(self._read_again()) if self._trace.is_eager else None

    def concrete(self, reason: str) -> np.ndarray:
        trace, node = self._trace, self._read_again() if self._trace.is_eager else self.node
        if not trace.knows(node):
            trace.refused = error = refusal(reason, is_unreached=True)
            raise error
        values = trace.conversions.handed_out(node, trace.value(node)).view()
        values.flags.writeable = False
        return values
