"""Tell from a model's graph whether it ends in probabilities, so that a cross-entropy never normalizes them again."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..compile import place
from ..core.tracing import ModelTrace
from ..tensor import primitives as p
from ..tensor.evaluator import value_of
from ..tensor.graph import Node, signature
from ..tensor.trace import suspended

_MOVES = ("reshape", "transpose", "select", "concatenate", "broadcast")
_UNBOUNDED = ("matmul", "convolve", "scan")
_NO_LOGIT_STAYS_BELOW = 10


def _unmarked(node: Node) -> Node:
    while node.is_map("identity", "cast"):
        node = node.inputs[0]
    return node


def _is_one(node: Node, trace: ModelTrace) -> bool:
    return not node.shape and trace.known_value(node) == 1


def _exponent_in_one_plus(node: Node, trace: ModelTrace) -> Node | None:
    """`u`, if the node is `1 + exp(u)`."""
    for one, other in (node.inputs, node.inputs[::-1]) if node.is_map("add") else ():
        if _is_one(one, trace) and other.is_map("exp"):
            return other.inputs[0]
    return None


def _before_sigmoid(node: Node, trace: ModelTrace) -> Node | None:
    node = _unmarked(node)
    if node.is_map("sigmoid"):
        return node.inputs[0]
    if node.is_map("divide") and (exponent := _exponent_in_one_plus(node.inputs[1], trace)):
        if _is_one(node.inputs[0], trace):
            return p.apply("negative", exponent)
        return exponent if node.inputs[0].is_map("exp") and node.inputs[0].inputs[0] is exponent else None
    # A sigmoid rises, so it may wait until after whatever moves values or picks the largest.
    is_pick = (node.op == "result" and node.inputs[0].op == "window_max") or node.op == "window_max"
    if node.op in _MOVES or is_pick or (node.op == "reduce" and node.setting[0] in ("max", "min")):
        inputs = [_before_sigmoid(source, trace) for source in node.inputs]
        is_found = all(new and new.dtype == old.dtype for new, old in zip(inputs, node.inputs, strict=True))
        return node.with_inputs(tuple(filter(None, inputs))) if is_found else None
    return None


def _before_softmax(node: Node, _trace: ModelTrace) -> Node | None:
    node = _unmarked(node)
    if node.is_map("divide") and node.inputs[0].is_map("exp"):
        total = node.inputs[1]
        if total.op == "reduce" and total.setting == ("sum", (node.ndim - 1,)) and total.inputs == node.inputs[:1]:
            return node.inputs[0].inputs[0]
    return None


def logits_of(estimate: Node, normalization: str, trace: ModelTrace) -> Node | None:
    """What the estimate is the "sigmoid" or the "softmax" of, if it plainly is."""
    found = (_before_sigmoid if normalization == "sigmoid" else _before_softmax)(estimate, trace)
    return found and p.cast(found, estimate.dtype)


def _ending(estimate: Node) -> tuple[list[Node], list[Node]]:
    """The operations after the last ones that can give any value, and those."""
    ending, free, pending = set[Node](), set[Node](), [estimate]
    while pending:
        node = pending.pop()
        is_free = node.op in _UNBOUNDED or (node.op == "result" and node.inputs[0].op == "scan")
        if is_free or (node.op == "input" and node.setting[0] == place.DATA):
            free.add(node)
        elif node not in ending:
            ending.add(node)
            pending += node.inputs
    return sorted(ending, key=lambda node: node.serial), sorted(free, key=lambda node: node.serial)


def _extremes(estimate: Node, trace: ModelTrace) -> Iterator[np.ndarray]:
    """The estimate for small and for very large values of those."""
    ending, free = _ending(estimate)
    random, inputs = np.random.default_rng(0), trace.inputs | place.Place(len(trace.rows)).inputs
    for centre, spread in ((0, 1), (0, 30), (40, 1), (-40, 1), (0, 30), (0, 30)):
        given = {x: random.normal(centre * x.is_float, spread * x.is_float, x.shape).astype(x.dtype) for x in free}
        try:
            with suspended(), np.errstate(all="ignore"):
                for node in ending:
                    given[node] = value_of(node, [given[source] for source in node.inputs], inputs)
        except ValueError, IndexError, ArithmeticError:  # a layer may refuse such inputs
            continue
        yield given[estimate].reshape(-1, estimate.shape[-1] if estimate.ndim > 1 else 1)


def _verdict(estimate: Node, normalization: str, trace: ModelTrace) -> bool | None:
    """True for probabilities, False for logits, and None for what is neither."""
    values = np.concatenate(
        [np.empty((0, estimate.shape[-1] if estimate.ndim > 1 else 1)), *_extremes(estimate, trace)]
    )
    if not len(values := values[np.isfinite(values).all(1)]):
        return False
    lowest, highest = values.min(0), values.max(0)
    if normalization == "softmax":
        return bool(lowest.min() >= 0 and abs(values.sum(1) - 1).max() < 1e-4 and (values.round(4) != values).any())
    is_bounded = (lowest >= 0) & (highest > 0) & (highest < _NO_LOGIT_STAYS_BELOW)
    return bool(is_bounded.all() and highest.max() <= 1 + 1e-6) or (None if is_bounded.any() else False)


def are_probabilities(estimate: Node, normalization: str, trace: ModelTrace) -> bool:
    """For an estimate whose `logits_of` cannot be had, such as a mean of sigmoids. Raises where that is unclear."""
    ending, _ = _ending(estimate)
    if all(x.op in (*_MOVES, "input", "literal") or x.is_map("add", "cast", "identity", "relu") for x in ending):
        return False
    key: Any = "probabilities", normalization, signature([estimate])
    if key not in trace.notes:
        trace.notes[key] = _verdict(estimate, normalization, trace)
    may_change = any(x.op == "call" or (x.op == "input" and x.setting[0] == place.STATE) for x in ending)
    may_change &= not any(x.is_map("sigmoid", "exp", "tanh") for x in ending) or any(x.op == "call" for x in ending)
    if trace.notes[key] is None or (trace.notes[key] and may_change):
        raise ValueError(
            f"some of the model's outputs look like probabilities, but distnet cannot find the logits before them, so "
            f"the loss might apply {normalization} twice. Leave that step out of the model, or pass from_logits=False "
            "to Cost (from_logits=True if they are logits after all)"
        )
    return trace.notes[key]
