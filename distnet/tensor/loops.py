"""The scan primitive: one subgraph, run for each index along the first axis of its sequences."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import primitives as p
from .graph import BOOL, Node, Subgraph, ordered

_DEAR, _MOST_KEPT = ("exp", "log", "tanh", "sigmoid", "softplus", "ndtr", "erf", "sin", "cos", "power"), 4


class Loop(NamedTuple):
    """The body takes the carries, an item of each sequence, and what stays the same. So does the node.

    The body returns the new carries and items to stack. The node's results are the last carries and those stacks.
    """

    body: Subgraph
    carries: int
    sequences: int
    turns: int
    is_reversed: bool
    kept: int = 0  # of the last stacks, for the derivative: the carries that each turn began with, and dear values

    def parts[Item](self, inputs: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item], Sequence[Item]]:
        """The carries, the sequences and the invariants."""
        edge = self.carries + self.sequences
        return inputs[: self.carries], inputs[self.carries : edge], inputs[edge:]


def results_of(node: Node) -> list[Node]:
    loop = node.setting
    return [
        p.result(node, place, item.shape if place < loop.carries else (loop.turns, *item.shape), item.dtype)
        for place, item in enumerate(loop.body.results)
    ]


def _closed(arguments: Sequence[Node], results: Sequence[Node]) -> tuple[Subgraph, list[Node]]:
    """A body, and the values that it reads from outside. Whatever no turn changes is computed there, once."""
    new = {node: p.argument(place, node.shape, node.dtype) for place, node in enumerate(arguments)}
    all_arguments, invariants = list(new.values()), list[Node]()
    varying = set(arguments)

    def inside(node: Node) -> Node:
        if node not in new:
            if (number := p.filling(node)) is not None:
                new[node] = p.full(node.shape, number, node.dtype)
            else:
                new[node] = p.argument(len(all_arguments), node.shape, node.dtype)
                all_arguments.append(new[node])
                invariants.append(node)
        return new[node]

    for node in ordered(results, after=max(node.serial for node in arguments)):
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
            new[node] = node.with_inputs(tuple(map(inside, node.inputs)))
    body_results = tuple(map(inside, results))
    return Subgraph(tuple(all_arguments), body_results), invariants


def _worth_keeping(arguments: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    """Values that are dear to compute again, while they take no more than a few times the arguments' memory.

    So a step whose inner values are large, as attention's are, keeps none of them.
    """
    varying, found = set(arguments), list[Node]()
    for node in ordered(results, after=max(node.serial for node in arguments)):
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
            found += [node] if node.op in ("matmul", "convolve") or node.is_map(*_DEAR) else []
    return found if sum(node.size for node in found) <= _MOST_KEPT * sum(node.size for node in arguments) else []


type Step = Callable[[Sequence[Node], Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]


def scan(
    step: Step, carries: Sequence[Node], sequences: Sequence[Node], is_reversed: bool = False
) -> tuple[list[Node], list[Node]]:
    """`carries, items = step(carries, an item of each sequence)` for each turn: the last carries, and stacked items.

    What the derivative may need is stacked as well. Results that nothing reads are pruned later.
    """
    held = [p.leaf("turn", node.shape, node.dtype) for node in carries]
    items = [p.leaf("turn", node.shape[1:], node.dtype) for node in sequences]
    new_carries, outputs = step(held, items)
    kept = [*held, *_worth_keeping([*held, *items], [*new_carries, *outputs])]
    body, invariants = _closed([*held, *items], [*new_carries, *outputs, *kept])
    loop = Loop(body, len(carries), len(sequences), sequences[0].shape[0], is_reversed, len(kept))
    results = results_of(Node("scan", (*carries, *sequences, *invariants), loop, (), BOOL))
    return results[: len(carries)], results[len(carries) : len(results) - len(kept)]


def with_body(node: Node, inputs: tuple[Node, ...], change: Callable[[Sequence[Node]], Sequence[Node]]) -> Node:
    """A scan whose body has gone through a pass that keeps arguments as they are."""
    body = node.setting.body
    changed = Subgraph(body.arguments, tuple(change(body.results)))
    return Node("scan", inputs, node.setting._replace(body=changed), (), BOOL)
