"""Rewrites that leave less to compute. To add one, write a function and list it in `REWRITES`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..tensor import loops
from ..tensor import primitives as p
from ..tensor.evaluator import value_of
from ..tensor.graph import BOOL, Node, ordered, rewritten, users_of
from . import narrow, slopes

_NEUTRAL = {"add": (0, 0), "subtract": (None, 0), "multiply": (1, 1), "strong_multiply": (1, 1), "divide": (None, 1)}


def _drop_marks(node: Node) -> Node | None:
    return node.inputs[0] if node.is_map("identity", "stop_gradient") else None


def _broadcast_last(node: Node) -> Node | None:
    """A map broadcasts by itself, and on fewer elements it has less to do."""

    def smallest(x: Node) -> Node:
        number = p.filling(x)
        return (
            p.literal(number, x.dtype) if x.shape and number is not None else x.inputs[0] if x.op == "broadcast" else x
        )

    operands = tuple(map(smallest, node.inputs))
    if operands == node.inputs:
        return None
    return p.broadcast(p.apply(node.setting, *operands, dtype=node.dtype), node.shape)


def _fold_literals(node: Node) -> Node | None:
    numbers = [x.setting if x.op == "literal" else None for x in node.inputs]
    if None not in numbers:
        values = [np.asarray(number, x.dtype) for number, x in zip(numbers, node.inputs, strict=True)]
        return p.literal(value_of(node, values, {}).item(), node.dtype)
    if node.setting == "strong_multiply":
        if 0 in numbers:
            return p.zeros_like(node)
        if any(number is not None and math.isfinite(number) for number in numbers):
            return p.multiply(*node.inputs)
    for place, neutral in enumerate(_NEUTRAL.get(node.setting, ())):
        if neutral is not None and numbers[place] == neutral:
            return node.inputs[1 - place]
    return None


def _cast_once(node: Node) -> Node | None:
    """And as early as can be, so that data is converted while it is loaded."""
    if node.setting != "cast":
        return None
    (x,) = node.inputs
    if x.is_map("cast") and np.can_cast(x.inputs[0].dtype, x.dtype) and x.inputs[0].dtype.kind == x.dtype.kind:
        return p.cast(x.inputs[0], node.dtype)
    if x.is_map("cast") and x.inputs[0].dtype.kind in "ub" and x.inputs[0].dtype.itemsize < x.dtype.itemsize:
        return p.cast(x.inputs[0], node.dtype)
    is_passed_on = x.op in ("reshape", "concatenate") or (x.op == "select" and x.inputs[0].is_map("cast"))
    if is_passed_on and x.dtype.itemsize > node.dtype.itemsize:
        return Node(x.op, tuple(p.cast(each, node.dtype) for each in x.inputs), x.setting, x.shape, node.dtype)
    return None


def _unpooled(x: Node) -> Node | None:
    """The "window_max" that `x` is the gradient of."""
    return x.inputs[1].inputs[0] if x.op == "spread" and len(x.inputs) > 1 and x.inputs[1].op == "result" else None


def _gate_before_spreading(node: Node) -> Node | None:
    """A rectifier's gradient needs only the pixels that a max pool kept."""
    if node.setting == "gate" and (pool := _unpooled(node.inputs[0])) and pool.inputs[:1] == node.inputs[1:]:
        pixels, winners = node.inputs[0].inputs
        maxima = p.result(pool, 0, pixels.shape, pixels.dtype)
        return node.inputs[0].with_inputs((p.apply("gate", pixels, maxima), winners))
    return None


def _sum_before_spreading(node: Node) -> Node | None:
    (kind, axes), (x,) = node.setting, node.inputs
    if kind == "sum" and _unpooled(x) and x.setting[1] == 1 and math.prod(node.shape[1:-1]) == 1:
        return p.reduce("sum", x.inputs[0], {*axes, *range(1, x.ndim - 1)})
    return None


def _reduce_less(node: Node) -> Node | None:
    (kind, axes), (x,) = node.setting, node.inputs
    if x.op == "reduce" and x.setting[0] == kind:
        return p.reduce(kind, x.inputs[0], {*axes, *x.setting[1]})
    return None


def _same_filling(node: Node) -> Node | None:
    number = p.filling(node.inputs[0])
    return None if number is None or node.inputs[0].op == "literal" else p.full(node.shape, number, node.dtype)


def _reshape_once(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.op == "broadcast" and x.inputs[0].size == 1:
        return p.broadcast(p.reshape(x.inputs[0], ()), node.shape)
    return p.reshape(x.inputs[0], node.shape) if x.op == "reshape" else None


def _transpose_once(node: Node) -> Node | None:
    (x,) = node.inputs
    return p.transpose(x.inputs[0], [x.setting[axis] for axis in node.setting]) if x.op == "transpose" else None


def _transpose_operands(node: Node) -> Node | None:
    """The gradient of `a @ b.mT` by `b` is then computed as it is needed, and not turned afterwards."""
    (x,), last = node.inputs, node.ndim - 1
    if x.op != "matmul" or x.inputs[1].ndim < x.ndim or x.inputs[0].op != "transpose" or node.setting[-1] != last - 1:
        return None
    turned = p.matmul(*map(p.swap_last_axes, reversed(x.inputs)))
    return p.transpose(turned, [{last: last - 1, last - 1: last}.get(axis, axis) for axis in node.setting])


def _transpose_terms(node: Node) -> Node | None:
    """The same for a sum of such gradients."""
    (x,) = node.inputs
    is_sum = x.is_map("add") and node.ndim == 2 and all(term.shape == x.shape for term in x.inputs)
    if is_sum and any(term.op == "matmul" and term.inputs[0].op == "transpose" for term in x.inputs):
        return p.add(*map(p.swap_last_axes, x.inputs))
    return None


def _broadcast_once(node: Node) -> Node | None:
    (x,) = node.inputs
    return p.broadcast(x.inputs[0], node.shape) if x.op == "broadcast" else None


def _select_replaced(node: Node) -> Node | None:
    (x,) = node.inputs
    return x.inputs[1] if x.op == "replace" and x.setting == node.setting else None


# For each primitive, functions that give a node with the same value, or None.
REWRITES: dict[str, tuple[Callable[[Node], Node | None], ...]] = {
    "map": (_drop_marks, _broadcast_last, _fold_literals, _cast_once, _gate_before_spreading, slopes.common_gradient),
    "reduce": (_reduce_less, _sum_before_spreading),
    "reshape": (_reshape_once,),
    "transpose": (_same_filling, _transpose_once, _transpose_operands, _transpose_terms),
    "broadcast": (_broadcast_once,),
    "select": (_same_filling, _select_replaced),
    "matmul": (narrow.short_sum, narrow.one_column),
    "convolve": (narrow.convolution_by_taps,),
    "convolve_to_input": (narrow.input_gradient_as_convolution,),
    "convolve_to_weight": (narrow.weight_gradient_turned_round,),
}
_HAVE_EFFECTS = ("call", "call_backward")


def _pruned_scans(outputs: Sequence[Node]) -> list[Node]:
    """Scans stack only the results that something reads."""
    used: dict[Node, set[int]] = defaultdict(set)
    for node in ordered(outputs):
        if node.op == "result" and node.inputs[0].op == "scan":
            used[node.inputs[0]] |= {*range(node.inputs[0].setting.carries), node.setting}

    def prune(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op == "scan":
            return loops.with_body(node, inputs, lambda results: [results[place] for place in sorted(used[node])])
        if node.op == "result" and node.inputs[0] in used:
            return p.result(inputs[0], sorted(used[node.inputs[0]]).index(node.setting), node.shape, node.dtype)
        return node.with_inputs(inputs)

    return rewritten(outputs, prune) if used else list(outputs)


def simplified(outputs: Sequence[Node]) -> list[Node]:
    """The graph after all rewrites, with each value computed once."""
    known: dict[Any, Node] = {}
    finished: set[Node] = set()

    def finish(node: Node, inputs: tuple[Node, ...]) -> Node:
        setting = repr(node.setting) if node.op == "literal" else node.setting  # 0.0 == -0.0
        key = node if node.op in _HAVE_EFFECTS else (node.op, setting, inputs, node.shape, node.dtype)
        if key not in known:
            new = loops.with_body(node, inputs, simplified) if node.op == "scan" else node.with_inputs(inputs)
            better = next(filter(None, (rewrite(new) for rewrite in REWRITES.get(node.op, ()))), None)
            known[key] = new if better is None else finish_new(better)
            finished.add(known[key])
        return known[key]

    def finish_new(node: Node) -> Node:
        is_done = node in finished or node.op == "argument"
        return node if is_done else finish(node, tuple(map(finish_new, node.inputs)))

    return rewritten(_pruned_scans(outputs), finish)


def converted_on_loading(outputs: Sequence[Node], is_loaded: Callable[[Any], bool]) -> list[Node]:
    """An input that is only ever cast to one type is given in that type."""
    users, casts = users_of(ordered(outputs)), {}
    for node, each in users.items():
        is_only_cast = len(each) == 1 and each[0].is_map("cast") and each[0].dtype != BOOL
        if node.op == "input" and is_loaded(node.setting) and is_only_cast and node not in outputs:
            casts[each[0]] = node.setting
    return rewritten(
        outputs,
        lambda node, inputs: p.leaf(casts[node], node.shape, node.dtype) if node in casts else node.with_inputs(inputs),
    )
