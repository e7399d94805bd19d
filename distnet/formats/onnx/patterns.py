"""Steps of a fitted graph, put in the forms for which runtimes have one quick kernel."""

from ...tensor.graph import FLOAT32, Node


def _softmax(node: Node) -> Node | None:
    def operand(x: Node, name: str, kind: str) -> Node | None:
        """`a`, where `x` is `name(a, a.kind(-1))`."""
        a, b = x.inputs if x.is_map(name) else (None, None)
        return a if b and b.op == "reduce" and (b.setting, b.inputs) == ((kind, (b.ndim - 1,)), (a,)) else None

    grown = operand(node, "divide", "sum")
    x = operand(grown.inputs[0], "subtract", "max") if grown and grown.is_map("exp") else None
    return Node("softmax", (x,), None, x.shape, x.dtype) if x and x.dtype == FLOAT32 else None


def _gelu(node: Node) -> Node | None:
    """The half comes last."""
    if node.is_map("multiply") and (half := node.inputs[1]).is_map("multiply") and half.inputs[1].setting == 0.5:
        doubled, factor = half.inputs
        if doubled.is_map("add") and doubled.inputs[0].is_map("erf"):
            return node.with_inputs((node.with_inputs((node.inputs[0], doubled)), factor))
    return None


def _bias(node: Node) -> Node | None:
    """Broadcasting adds leading axes of size 1 by itself."""

    def plain(x: Node) -> Node:
        source = x.inputs[0] if x.op == "reshape" else x
        return source if (1,) * (x.ndim - source.ndim) + source.shape == x.shape else x

    is_enough = node.op == "map" and any(plain(x).ndim == node.ndim for x in node.inputs)
    return node.with_inputs(tuple(map(plain, node.inputs))) if is_enough else None


def in_familiar_form(old: Node, inputs: tuple[Node, ...]) -> Node:
    node = old.with_inputs(inputs)
    return _softmax(node) or _gelu(node) or _bias(node) or node
