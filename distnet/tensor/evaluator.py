"""What each primitive means, in NumPy. The compiler is tested against it, and debugging runs on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import primitives as p
from . import windows
from .graph import Node, listener, ordered
from .maps import MAPS
from .routines import ROUTINES

_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _reduce(node: Node, x: np.ndarray) -> Any:
    kind, axes = node.setting
    return _REDUCERS[kind].reduce(x, axes, keepdims=True)


def _replace(node: Node, base: np.ndarray, part: np.ndarray) -> np.ndarray:
    out = base.copy()
    out[p.as_slices(node.setting)] = part
    return out


def _scatter_add(node: Node, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    out = np.zeros(node.shape, node.dtype)
    np.add.at(out, (np.arange(len(out))[:, None], indices), values)
    return out


def _checked(node: Node, x: np.ndarray, is_wrong: np.ndarray) -> np.ndarray:
    if is_wrong.any():
        error, message = node.setting
        raise error(message.replace("{}", str(x[is_wrong].flat[0]), 1))
    return x


def _composite(node: Node, *arrays: np.ndarray) -> Any:
    notice, listener.notice = listener.notice, None
    try:
        inputs = [p.leaf(place, array.shape, array.dtype) for place, array in enumerate(arrays)]
        results = evaluate(windows.definition(node, inputs), dict(enumerate(arrays)))
    finally:
        listener.notice = notice
    return results if node.op == "window_max" else results[0]


# (the node, *its inputs' values) -> its value
MEANINGS: dict[str, Callable[..., Any]] = {
    "literal": lambda node: node.setting,
    "table": lambda node: p.table_values(*node.setting),
    "result": lambda node, results: results[node.setting],
    "map": lambda node, *operands: MAPS[node.setting].evaluate(*operands),
    "reduce": _reduce,
    "matmul": lambda node, left, right: left @ right,
    "reshape": lambda node, x: x.reshape(node.shape),
    "transpose": lambda node, x: x.transpose(node.setting),
    "broadcast": lambda node, x: np.broadcast_to(x, node.shape),
    "select": lambda node, x: x[p.as_slices(node.setting)],
    "replace": _replace,
    "concatenate": lambda node, *parts: np.concatenate(parts, node.setting),
    "gather": lambda node, source, indices: source[np.arange(len(source))[:, None], indices],
    "scatter_add": _scatter_add,
    "cumulate": lambda node, x: np.cumsum(x, 1),
    "routine": lambda node, *inputs: ROUTINES[node.setting[0]].evaluate(*inputs),
    "checked": _checked,
    "by_rows": lambda node, x: x,
    "sum_over_ranks": lambda node, x: x,
    "call_backward": lambda node, backward, *gradients: backward(gradients, node.setting.wanted),
    **dict.fromkeys(windows.COMPOSITES, _composite),
}


def _scan(node: Node, arrays: Sequence[np.ndarray], inputs: Mapping[Any, Any]) -> list[np.ndarray]:
    loop = node.setting
    carries, sequences, invariants = loop.parts(arrays)
    stacks = [np.empty((loop.turns, *item.shape), item.dtype) for item in loop.body.results[loop.carries :]]
    for turn in range(loop.turns)[:: -1 if loop.is_reversed else 1]:
        given = (*carries, *(sequence[turn, ...] for sequence in sequences), *invariants)
        results = evaluate(loop.body.results, inputs, dict(zip(loop.body.arguments, given, strict=True)))
        carries = results[: loop.carries]
        for stack, item in zip(stacks, results[loop.carries :], strict=True):
            stack[turn] = item
    return [*carries, *stacks]


def value_of(node: Node, arrays: Sequence[Any], inputs: Mapping[Any, Any]) -> Any:
    """One node's value from those of its inputs."""
    if node.op == "scan":
        return _scan(node, arrays, inputs)
    if node.op == "call":
        results, backward = arrays[0][()](arrays[1 : 1 + node.setting.arrays], None, inputs)
        return [*results, backward]
    with np.errstate(all="ignore"):
        value = inputs[node.setting] if node.op == "input" else MEANINGS[node.op](node, *arrays)
        is_array = node.dtype != object and node.op not in ("window_max", "call_backward")
        return np.asarray(value).astype(node.dtype, copy=False) if is_array else value


def evaluate(outputs: Sequence[Node], inputs: Mapping[Any, Any], values: dict[Node, Any] | None = None) -> list[Any]:
    """The outputs' values, given the program's `inputs` by label. `values` keeps those of all nodes."""
    values = {} if values is None else values
    for node in ordered(output for output in outputs if output not in values):
        if node not in values:
            values[node] = value_of(node, [values[source] for source in node.inputs], inputs)
    return [values[node] for node in outputs]
