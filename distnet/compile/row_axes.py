"""For each primitive, the axes along which its work can be split."""

import math
from collections.abc import Callable, Iterable

from ..tensor.graph import Node

# An axis of the result, or None where the parts' results must be added; and each input's axis, or None for all of it.
type Way = tuple[int | None, tuple[int | None, ...]]


_MOVES = ("reshape", "transpose", "select", "replace", "concatenate")


def _alike(node: Node, axes: Iterable[int]) -> list[Way]:
    return [(axis, (axis,) * len(node.inputs)) for axis in axes]


def _broadcasting(node: Node, _rows: int) -> list[Way]:
    return [
        (axis, tuple(axis if x.shape and x.shape[axis] == size else None for x in node.inputs))
        for axis, size in enumerate(node.shape)
    ]


def _reduce(node: Node, _rows: int) -> list[Way]:
    kind, axes = node.setting
    return [(None if axis in axes else axis, (axis,)) for axis in range(node.ndim) if axis not in axes or kind == "sum"]


def _matmul(node: Node, _rows: int) -> list[Way]:
    last, right, extras = node.ndim - 1, node.inputs[1].ndim - 1, (None,) * (len(node.inputs) - 2)
    ways: list[Way] = [(axis, (axis, axis if axis < right - 1 else None, *extras)) for axis in range(last)]
    if node.setting and (extras or node.setting.activation):
        return ways
    return [*ways, (last, (None, right)), (None, (last, right - 1))]


def _reshape(node: Node, rows: int) -> list[Way]:
    """Two axes cut the elements alike if as many come before each."""

    def cuts(x: Node) -> dict[int, int]:
        return {axis: math.prod(x.shape[:axis]) for axis, size in enumerate(x.shape) if size % rows == 0}

    pairs = ((axis, source) for axis, a in cuts(node).items() for source, b in cuts(node.inputs[0]).items() if a == b)
    return [(axis, (source,)) for axis, source in pairs]


def _where_whole(node: Node, _rows: int) -> list[Way]:
    return _alike(node, (axis for axis, indices in enumerate(node.setting) if indices is None))


def _by_image(node: Node, _rows: int) -> list[Way]:
    return [(0, (0, *(None,) * (len(node.inputs) - 1)))]


# (a node, the rows of the global batch) -> its ways. What is not listed needs its inputs whole.
WAYS: dict[str, Callable[[Node, int], list[Way]]] = {
    "map": _broadcasting,
    "broadcast": _broadcasting,
    "checked": _broadcasting,
    "reduce": _reduce,
    "matmul": _matmul,
    "reshape": _reshape,
    "transpose": lambda node, _: [(axis, (source,)) for axis, source in enumerate(node.setting)],
    "select": _where_whole,
    "replace": _where_whole,
    "concatenate": lambda node, _: _alike(node, (axis for axis in range(node.ndim) if axis != node.setting)),
    "gather": lambda *_: [(0, (0, 0)), (1, (None, 1)), (2, (2, None))],
    "scatter_add": lambda *_: [(0, (0, 0)), (None, (1, 1)), (2, (2, None))],
    "cumulate": lambda node, _: _alike(node, (0, 2)),
    "routine": lambda node, _: _alike(node, range(node.setting[1])),
    "convolve": _by_image,
    "convolve_to_input": _by_image,
    "convolve_to_weight": lambda *_: [(None, (0, 0))],
    "window_sum": _by_image,
    "spread": lambda node, _: _alike(node, (0,)),
}


def linear_inputs(node: Node) -> tuple[int, ...]:
    """The inputs in which the node is linear, all together, so that a sum over ranks can wait until after it."""
    if not node.is_float or not all(x.is_float for x in node.inputs):
        return ()
    is_sum = node.is_map("add", "subtract") or (node.op == "reduce" and node.setting[0] == "sum")
    if is_sum or node.op in _MOVES or node.is_map("cast", "negative"):
        return tuple(range(len(node.inputs)))
    # Only by a literal: any other factor may be infinite, which a term of zero would turn into NaN.
    return (0,) if node.is_map("multiply", "divide") and node.inputs[1].op == "literal" else ()
