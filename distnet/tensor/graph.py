"""The graph: values that never change, each made by one primitive from earlier ones."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

type Shape = tuple[int, ...]
type Rewrite = Callable[[Node, tuple[Node, ...]], Node]

BOOL, INT, FLOAT32, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.float64)
_serials = itertools.count()


class _Listener(threading.local):
    """Told of each node that this thread makes."""

    notice: Callable[[Node], None] | None = None


listener = _Listener()


class Node:
    """A value of `shape` and `dtype`. `setting` is whatever else the primitive `op` needs, and is hashable.

    A primitive with several results has no shape of its own; "result" nodes pick them.
    """

    __slots__ = ("dtype", "inputs", "op", "serial", "setting", "shape")

    def __init__(self, op: str, inputs: tuple[Node, ...], setting: Any, shape: Shape, dtype: np.dtype) -> None:
        self.op, self.inputs, self.setting, self.shape, self.dtype = op, inputs, setting, shape, dtype
        self.serial = next(_serials)
        if listener.notice:
            listener.notice(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def is_map(self, *names: str) -> bool:
        return self.op == "map" and self.setting in names

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        return Node(self.op, inputs, self.setting, self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"<{self.op}{'' if self.setting is None else f' {self.setting}'} {self.dtype}{list(self.shape)}>"


def ordered(outputs: Iterable[Node], after: int = -1) -> list[Node]:
    """All that `outputs` depend on, back to the serial number `after`, in the order in which it was made."""
    seen: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node not in seen and node.serial > after:
            seen.add(node)
            pending += node.inputs
    return sorted(seen, key=lambda node: node.serial)


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in node.inputs:
            users[source].append(node)
    return users


def rewritten(
    outputs: Sequence[Node], rewrite: Rewrite, known: dict[Node, Node] | None = None, after: int = -1
) -> list[Node]:
    """A new graph, where `rewrite(node, its new inputs)` stands for each node that is not `known`.

    Nodes up to the serial number `after` stay as they are.
    """
    new = dict(known or {})
    for node in ordered(outputs, after):
        if node not in new:
            inputs = tuple([new.get(source, source) for source in node.inputs])
            new[node] = node if node.op == "argument" else rewrite(node, inputs)
    return [new.get(node, node) for node in outputs]


def signature(outputs: Sequence[Node]) -> tuple[Any, ...]:
    """Equal for graphs that compute the same from the same inputs."""
    places: dict[Node, int] = {}
    described = []
    for place, node in enumerate(ordered(outputs)):
        places[node] = place
        described.append((node.op, node.setting, node.shape, node.dtype, *[places[source] for source in node.inputs]))
    return *described, *[places[node] for node in outputs]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A function as a graph of its own, whose only leaves are `arguments`, literals and the program's inputs."""

    arguments: tuple[Node, ...]
    results: tuple[Node, ...]

    def inlined(self, values: Sequence[Node]) -> list[Node]:
        return rewritten(self.results, Node.with_inputs, dict(zip(self.arguments, values, strict=True)))

    @cached_property
    def _signature(self) -> tuple[Any, ...]:
        return len(self.arguments), signature(self.results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subgraph) and self._signature == other._signature

    def __hash__(self) -> int:
        return hash(self._signature)

    def __repr__(self) -> str:
        return repr(self._signature)
