"""On one rank's graph: products that sum over several axes at once, read where their operands lie.

Such axes cannot be merged earlier, since the rows may be any of them.
"""

from collections.abc import Sequence

from ..tensor import primitives as p
from ..tensor.graph import Node, ordered, rewritten, users_of
from .methods import DENSE


def _contraction(left: Node, right: Node, like: Node) -> Node:
    """`(..., m)` and `(..., n)` to `(m, n)`."""
    shape = left.shape[-1], right.shape[-1]
    return p.reshape(Node("contract", (left, right), None, shape, like.dtype), like.shape)


def _unmerged(x: Node) -> Node | None:
    """What a matrix is a reshape of, if that has the same last axis."""
    return x.inputs[0] if x.op == "reshape" and x.inputs[0].shape[-1:] == x.shape[-1:] else None


def with_contractions(outputs: Sequence[Node]) -> list[Node]:
    users = users_of(ordered(outputs))

    def is_plain(x: Node) -> bool:
        return x.op == "matmul" and len(x.inputs) == 2 and x.setting.name == DENSE and not x.setting.activation

    def contract(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op == "reduce" and node.setting == ("sum", tuple(range(node.ndim - 2))):
            (product,) = node.inputs
            if is_plain(product) and product.inputs[1].ndim == node.ndim and len(users[product]) == 1:
                return _contraction(p.swap_last_axes(inputs[0].inputs[0]), inputs[0].inputs[1], node)
        if is_plain(node) and node.ndim == 2 and inputs[0].op == "transpose":
            left, right = _unmerged(inputs[0].inputs[0]), _unmerged(inputs[1])
            if left and right and left.shape[:-1] == right.shape[:-1] and "transpose" in (left.op, right.op):
                return _contraction(left, right, node)
        return node.with_inputs(inputs)

    return rewritten(outputs, contract)
