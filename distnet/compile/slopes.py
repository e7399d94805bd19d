"""Keep an activation's slope for the backward pass, where that is less than what the slope follows from.

GELU's gradient, for one, is `g * Φ + g * x * φ`. As `g * (Φ + x * φ)`, the forward loop computes the bracket while x
and Φ are at hand, and the backward loop reads one array and multiplies.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ..tensor import primitives as p
from ..tensor.graph import Node, ordered, users_of
from .cuts import VIEWS
from .fuse import is_fusable

_LONGEST_CHAIN = 8


def _links(term: Node) -> Iterator[Node]:
    """A term of a gradient, and the gradients that the chain rule has made it from."""
    for _ in range(_LONGEST_CHAIN):
        yield term
        is_scaled = term.is_map("negative") or (term.is_map("multiply") and term.inputs[1].op == "literal")
        if not (is_scaled or term.is_map("strong_multiply")) or term.inputs[0].shape != term.shape:
            return
        term = term.inputs[0]


def common_gradient(node: Node) -> Node | None:
    """A sum of two multiples of one gradient, as one multiple."""
    if node.setting != "add" or any(x.shape != node.shape for x in node.inputs) or not node.shape:
        return None
    chains = [list(_links(term)) for term in node.inputs]
    gradient = next((link for link in chains[0] if link in chains[1]), None)
    if gradient is None or gradient in node.inputs:
        return None
    slopes, chains = [], [chain[: chain.index(gradient)] for chain in chains]
    for chain in chains:
        slopes.append(p.literal(1, node.dtype))
        for link in reversed(chain):
            slopes[-1] = p.apply(link.setting, slopes[-1], *link.inputs[1:])
    is_strong = all(any(link.is_map("strong_multiply") for link in chain) for chain in chains)
    return p.apply("strong_multiply", gradient, p.add(*slopes)) if is_strong else None


def _own_part(slope: Node, users: dict[Node, list[Node]], is_near: Callable[[Node], bool]) -> set[Node]:
    """The elementwise operations that serve this slope alone."""
    part, pending = {slope}, list(slope.inputs)
    while pending:
        node = pending.pop()
        if node not in part and node.op == "map" and is_near(node) and part.issuperset(users[node]):
            part.add(node)
            pending += node.inputs
    return part


def with_early_slopes(outputs: Sequence[Node]) -> list[Node]:
    nodes = ordered(outputs)
    users, kept, early = users_of(nodes), set(outputs), dict[Node, list[Node]]()
    is_step = (bool(node.inputs) and node.op not in VIEWS and not is_fusable(node) for node in nodes)
    stage = dict(zip(nodes, itertools.accumulate(is_step), strict=True))  # no loop reaches from one into the next
    for slope in (node.inputs[1] for node in nodes if node.is_map("strong_multiply")):
        if slope.op != "map" or not is_fusable(slope):
            continue
        part = _own_part(slope, users, lambda x, slope=slope: stage[x] == stage[slope])  # type: ignore[misc]
        sources = {x for node in part for x in node.inputs if x not in part and x.inputs}
        last = max(sources, key=lambda x: x.serial, default=slope)
        later = (x for x in sources if x in kept or any(y not in part and stage[y] > stage[last] for y in users[x]))
        if sum(x.shape == slope.shape for x in sources.difference(later)) > 1:
            early.setdefault(last, []).append(slope)
    new: dict[Node, Node] = {}

    def made(node: Node) -> Node:
        if node not in new:
            new[node] = node if node.op == "argument" else node.with_inputs(tuple(map(made, node.inputs)))
        return new[node]

    for node in nodes if early else ():
        for each in (node, *early.get(node, ())):
            made(each)
    return [new.get(node, node) for node in outputs]
