"""What is kept of a trace: its optimized graph, which equal traces share, and its own constants."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..compile.program import leaves
from ..compile.rows import Placement, Share, mixes_rows, partitioned
from ..tensor.graph import Node, ordered
from .snapshot import Snapshot

_BLOCK_BYTES, _FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 1 << 22, 2, 1 << 16


@dataclass(eq=False)
class Compiled:
    """One graph after the passes over the global batch, and its programs for each share of the rows."""

    graph: list[Node]
    placements: list[Placement]
    rows: tuple[int, ...]
    state: dict[Any, np.ndarray]
    programs: dict[Any, Any] = field(default_factory=dict)

    def for_share(self, own: Sequence[int] | None) -> list[Node]:
        if own is None:
            return self.graph
        return partitioned(self.graph, self.placements, [*map(Share, self.rows, own, strict=True)])

    @cached_property
    def mixes_rows(self) -> bool:
        return not all(self.rows) or mixes_rows(self.for_share(self.rows))

    @cached_property
    def output_bytes(self) -> int:
        return sum(node.size * node.dtype.itemsize for node in self.graph)

    @cached_property
    def calls_python(self) -> bool:
        return any(leaf.dtype == object for leaf in leaves(self.graph))

    @cached_property
    def block_rows(self) -> int:
        """How many rows to run at once: many, but few enough to stay in the cache."""
        one, two = (ordered(self.for_share([own] * len(self.rows))) for own in (1, 2))
        grown = ((b.size - a.size) * a.dtype.itemsize for a, b in zip(one, two, strict=False) if a.op != "broadcast")
        return min(max(_BLOCK_BYTES // max(1, *grown), _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)


@dataclass(eq=False)
class Traced:
    """What one trace found. The graph's last outputs are the new values of `buffers`."""

    compiled: Compiled
    constants: dict[Any, Any]
    form: Any
    buffers: list[np.ndarray]
    draws: int
    snapshot: Snapshot | None  # for built-in code alone: while it holds, another trace would find the same

    def store_buffers(self, outputs: Sequence[np.ndarray]) -> None:
        for buffer, value in zip(self.buffers, outputs[len(outputs) - len(self.buffers) :], strict=True):
            buffer[...] = value
