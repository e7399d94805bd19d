"""Compute each part of a split by itself, so that it joins the loop that reads it, as an LSTM's gates do."""

from collections.abc import Sequence

from ..tensor import primitives as p
from ..tensor.graph import Node, ordered, rewritten, users_of


def with_parts_apart(outputs: Sequence[Node]) -> list[Node]:
    users = users_of(ordered(outputs))
    split = {
        node
        for node, parts in users.items()
        if node.op == "map"
        and node not in outputs
        and all(x.shape == node.shape and x.op != "map" for x in node.inputs)
        if all(part.op == "select" for part in parts) and sum(part.size for part in parts) <= node.size
    }

    def apart(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op != "select" or node.inputs[0] not in split:
            return node.with_inputs(inputs)
        return p.apply(inputs[0].setting, *(p.select(x, node.setting) for x in inputs[0].inputs), dtype=node.dtype)

    return rewritten(outputs, apart) if split else list(outputs)
