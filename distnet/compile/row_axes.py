"""For each primitive, the axes along which its work can be split."""

from collections.abc import Callable, Iterable

from ..tensor.graph import Node

# An axis of the result, or None where the parts' results must be added; and each input's axis, or None for all of it.
type Way = tuple[int | None, tuple[int | None, ...]]


_MOVES = ("reshape", "transpose", "select", "replace", "concatenate")


def _alike(node: Node, axes: Iterable[int]) -> list[Way]:
    return [(axis, (axis,) * len(node.inputs)) for axis in axes]


def _broadcasting(node: Node) -> list[Way]:
    return [
        (axis, tuple(axis if x.shape and x.shape[axis] == size else None for x in node.inputs))
        for axis, size in enumerate(node.shape)
    ]


def _reduce(node: Node) -> list[Way]:
    kind, axes = node.setting
    return [(None if axis in axes else axis, (axis,)) for axis in range(node.ndim) if axis not in axes or kind == "sum"]


def _matmul(node: Node) -> list[Way]:
    last, right, extras = node.ndim - 1, node.inputs[1].ndim - 1, (None,) * (len(node.inputs) - 2)
    ways: list[Way] = [(axis, (axis, axis if axis < right - 1 else None, *extras)) for axis in range(last)]
    if node.setting and (extras or node.setting.activation):
        return ways
    return [*ways, (last, (None, right)), (None, (last, right - 1))]


def _where_whole(node: Node) -> list[Way]:
    return _alike(node, (axis for axis, indices in enumerate(node.setting) if indices is None))


def _by_image(node: Node) -> list[Way]:
    return [(0, (0, *(None,) * (len(node.inputs) - 1)))]


# What is not listed here, or has a rule of its own in `rows`, needs its inputs whole.
WAYS: dict[str, Callable[[Node], list[Way]]] = {
    "map": _broadcasting,
    "broadcast": _broadcasting,
    "checked": _broadcasting,
    "reduce": _reduce,
    "matmul": _matmul,
    "contract": lambda node: [(None, (axis, axis)) for axis in range(node.inputs[0].ndim - 1)],
    "transpose": lambda node: [(axis, (source,)) for axis, source in enumerate(node.setting)],
    "select": _where_whole,
    "replace": _where_whole,
    "concatenate": lambda node: _alike(node, (axis for axis in range(node.ndim) if axis != node.setting)),
    "gather": lambda _: [(0, (0, 0)), (1, (None, 1)), (2, (2, None))],
    "scatter_add": lambda _: [(0, (0, 0)), (None, (1, 1)), (2, (2, None))],
    "cumulate": lambda node: _alike(node, (0, 2)),
    "routine": lambda node: _alike(node, range(node.setting[1])),
    "convolve": _by_image,
    "convolve_to_input": _by_image,
    "convolve_to_weight": lambda _: [(None, (0, 0))],
    "window_sum": _by_image,
    "spread": lambda node: _alike(node, (0,)),
}


def ways_of(node: Node) -> list[Way]:
    return WAYS[node.op](node) if node.op in WAYS else []


def linear_inputs(node: Node) -> tuple[int, ...]:
    """The inputs in which the node is linear, all together, so that a sum over ranks can wait until after it."""
    if not node.is_float or not all(x.is_float for x in node.inputs):
        return ()
    is_sum = node.is_map("add", "subtract") or (node.op == "reduce" and node.setting[0] == "sum")
    if is_sum or node.op in _MOVES or node.is_map("cast", "negative"):
        return tuple(range(len(node.inputs)))
    # Only by a literal: any other factor may be infinite, which a term of zero would turn into NaN.
    return (0,) if node.is_map("multiply", "divide") and node.inputs[1].op == "literal" else ()
