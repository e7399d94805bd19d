"""Compute a cheap value again where it is needed later, in place of storing it.

A loop then reads the value's one large source, which is mostly kept anyway, and a write to memory is saved.
"""

from collections.abc import Sequence

from ..tensor.graph import Node, ordered, users_of
from .cuts import VIEWS
from .fuse import is_fusable

_CHEAP = ("add", "subtract", "multiply", "strong_multiply", "negative", "square", "absolute", "cast", "where", "relu")
_NO_WORK = ("input", "argument", "literal", "table", "result", *VIEWS)
_MOST_OPERATIONS = 6


def _cheap_values(nodes: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    users, kept = users_of(nodes), set(outputs)
    found: dict[Node, tuple[frozenset[Node], int]] = {}  # the large sources, and the operations from them
    for node in nodes:
        if not node.is_map(*_CHEAP) or node in kept or not all(map(is_fusable, (node, *users[node]))):
            continue
        large = [found.get(x) or (frozenset([x]), 0) for x in set(node.inputs) if x.shape == node.shape]
        sources, count = frozenset[Node]().union(*(each for each, _ in large)), 1 + sum(each for _, each in large)
        if sum(x.dtype.itemsize for x in sources) <= node.dtype.itemsize and count <= _MOST_OPERATIONS:
            found[node] = sources, count
    return set(found)


def recomputed(outputs: Sequence[Node]) -> list[Node]:
    nodes = ordered(outputs)
    cheap, new = _cheap_values(nodes, outputs), dict[Node, Node]()
    nearby: dict[Node, Node] = {}  # the cheap values that have been computed since the last step that is no loop

    def at_hand(node: Node, user: Node) -> Node:
        if node not in cheap or (user.op == "map" and user.shape != node.shape):
            return new[node]
        if node not in nearby:
            nearby[node] = node.with_inputs(tuple(at_hand(source, node) for source in node.inputs))
        return nearby[node]

    for node in nodes:
        new[node] = node if node.op == "argument" else node.with_inputs(tuple(at_hand(x, node) for x in node.inputs))
        if node in cheap:
            nearby[node] = new[node]
        elif not is_fusable(node) and node.op not in _NO_WORK:
            nearby = {}
    return [new[node] for node in outputs]
