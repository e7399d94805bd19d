"""The values that an eager trace has given to Python, and whether a gradient may have been lost with them."""

from collections.abc import Collection, Sequence

import numpy as np

from .errors import Line, users_line
from .graph import Node, ordered

_NUDGE = 2.0**-14


class Conversions:
    """A second trace gives the `nudged` ones a little changed. If its constants change too, they came back in."""

    def __init__(self, nudged: Collection[int] = ()) -> None:
        self._nodes: list[Node] = []
        self._lines: list[Line | None] = []
        self._nudged = nudged
        self.suspects: set[int] = set()  # the places of those that have a gradient
        self._may_have_returned = False

    def handed_out(self, node: Node, values: np.ndarray) -> np.ndarray:
        self._nodes.append(node)
        self._lines.append(users_line())
        if len(self._nodes) - 1 not in self._nudged:
            return values
        nudges = _NUDGE * (2 + np.cos(np.arange(values.size))).reshape(values.shape)
        return np.asarray(values + nudges * np.where(values == 0, 1, values), values.dtype)

    def note_constant(self) -> None:
        """One that is not written in the code."""
        self._may_have_returned |= bool(self._nodes)

    def note_gradient(self, sources: Sequence[Node]) -> None:
        if not self._may_have_returned:
            return
        active = set(sources)
        for node in ordered(self._nodes):
            carries_slope = node.is_float or node.op in ("call", "scan", "window_max")
            if carries_slope and not active.isdisjoint(node.inputs) and not node.is_map("stop_gradient"):
                active.add(node)
        self.suspects |= {place for place, node in enumerate(self._nodes) if node in active}

    def last_before(self, node: Node) -> Line | None:
        """The line of the suspect that a constant most likely comes from."""
        earlier = [place for place in self.suspects if self._nodes[place].serial < node.serial]
        return self._lines[max(earlier)] if earlier else None
