"""`derivative`, `stop_gradient` and `scan`: what NumPy itself has no word for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import loops
from . import primitives as p
from .array import Array
from .derivatives import gradients
from .errors import refusal
from .graph import INT, Node, ordered, users_of
from .operands import as_array, common_type, node_of, operand
from .stand_in import StandIn
from .trace import ChangedInScan, Trace, current, running_trace


def traced_gradients(
    trace: Trace, outputs: Sequence[Node], seeds: Sequence[Node], sources: Sequence[Node]
) -> list[Node]:
    """`gradients`, whose nodes count as made by the lines that they differentiate."""
    trace.conversions.note_gradient(sources)
    try:
        return gradients(outputs, seeds, sources, lambda node: setattr(trace, "differentiating", node))
    finally:
        trace.differentiating = None


def _is_part_of_what_was_used(x: Array, users: dict[Node, list[Node]]) -> bool:
    """Whether `x` is a view of some of an array, and that array was also used whole."""
    pending = [x.owner.node] if x.size < x.owner.size and not x.read_only else []
    while pending:
        for user in users.get(pending.pop(), ()):
            if user.op in ("reshape", "transpose"):
                pending.append(user)
            elif user.op not in ("select", "gather"):
                return True
    return False


def _same_part(x: Array, whole: Node) -> Node:
    return x.viewed.read(_same_part(x.viewed.base, whole)) if x.viewed else whole


def derivative(y: Any, x: Any) -> Any:
    """The gradient of `y.sum()` by `x`, in the shape of `x`: for independent rows, each row's own derivative.

    `x` is the very array that `y` was computed from, a slice of it, or a tuple of such. It nests to any order.
    """
    trace, listed = running_trace("dn.derivative"), x if isinstance(x, tuple | list) else (x,)
    listed = [each if (known := trace.known_stand_in(each)) is None else known for each in listed]
    if not all(isinstance(each, Array) and each.dtype.kind == "f" for each in listed):
        raise refusal(
            "dn.derivative(y, x) needs an x of traced floats, such as the function's input or its x.astype(float)"
        )
    output = node_of(y)
    users = users_of(ordered([output])) if any(each.viewed for each in listed) else {}
    are_parts = [_is_part_of_what_was_used(each, users) for each in listed]
    sources = [(each.owner if is_part else each).node for each, is_part in zip(listed, are_parts, strict=True)]
    before = set(ordered([output], after=min(source.serial for source in sources) - 1))
    for source in (source for source in sources if source not in before):
        is_given = source.op == "input" or any(source is each.node for each in trace.stand_ins.values())
        if source.serial > output.serial and not is_given:
            raise refusal(
                "y was not computed from this x, which was made or changed afterwards, so dn.derivative(y, x) would be "
                "zero; pass the array that y was computed from, and take the part that you need of the result"
            )
    for states in trace.scan_states:
        if not before.isdisjoint(states) and any(source.serial < states[0].serial for source in sources):
            raise refusal(
                "inside dn.scan, dn.derivative cannot follow the state back to a value from outside; "
                "take it after the scan, or by the step's own arguments"
            )
    seeds = [p.full(output.shape, 1, output.dtype)]
    triples = zip(listed, are_parts, traced_gradients(trace, [output], seeds, sources), strict=True)
    found = [Array(_same_part(each, node) if is_part else node) for each, is_part, node in triples]
    return tuple(found) if isinstance(x, tuple | list) else found[0]


def stop_gradient(x: Any) -> Any:
    """`x`, as a constant."""
    leaves, rebuild = _flattened(x)
    leaves = [operand(leaf) if current.trace else leaf for leaf in leaves]
    return rebuild([Array(p.apply("stop_gradient", x.node)) if isinstance(x, Array) else x for x in leaves])


def _flattened(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The real arrays in nested tuples, lists and dicts, and a function that puts others in their places."""
    leaves: list[Any] = []

    def outline(item: Any) -> Callable[[Sequence[Any]], Any]:
        if item is None:
            return lambda _: None
        if isinstance(item, dict):
            named = {name: outline(item[name]) for name in sorted(item)}
            return lambda new: {name: named[name](new) for name in item}
        if isinstance(item, tuple | list):
            parts, kind = [outline(each) for each in item], getattr(type(item), "_make", type(item))
            return lambda new: kind(part(new) for part in parts)
        if current.trace and np.dtype(getattr(item, "dtype", type(item))).kind == "c":
            pair = outline((item.real, item.imag))
            return lambda new: pair(new)[0] + 1j * pair(new)[1]
        place = len(leaves)
        leaves.append(item)
        return lambda new: new[place]

    return leaves, outline(tree)


def _pair(result: Any) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise refusal("the step of dn.scan must return (state, output); the output may be None")
    return result


def _check_state(before: Sequence[Any], after: Sequence[Any]) -> None:
    if (given := [np.shape(each) for each in before]) != (returned := [np.shape(each) for each in after]):
        raise refusal(f"the step of dn.scan was given a state of shapes {given}, but returned {returned}; keep them")


def _unrolled(step: Callable[[Any, Any], Any], state: Any, inputs: Any, turns: int) -> tuple[Any, Any]:
    (sequences, as_inputs), outputs = _flattened(inputs), []
    first_draws = trace.draws if (trace := current.trace) else 0
    for turn in range(turns):
        before, as_state = _flattened(state)
        given = as_state([np.copy(x)[()] for x in before]), as_inputs([x[:, turn].copy() for x in sequences])
        if trace:  # the same random numbers as a compiled scan's
            trace.draws = first_draws
            trace.scan_turns.append(p.literal(turn, INT))
        try:
            state, output = _pair(step(*given))
        finally:
            if trace:
                trace.scan_turns.pop()
        _check_state(before, _flattened(state)[0])
        items, as_output = _flattened(output)
        outputs.append([np.copy(item) for item in items])
    return state, as_output([np.stack(items, min(1, items[0].ndim)) for items in zip(*outputs, strict=True)])


def _swapped(node: Node) -> Node:
    return p.transpose(node, (1, 0, *range(2, node.ndim))) if node.ndim > 1 else node


def scan(step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> tuple[Any, Any]:
    """`state, output = step(state, inputs[:, t])` for each `t`: the last state, and the outputs stacked on axis 1.

    `step` is traced and compiled once, whatever the length. `state`, `inputs` and `output` may be tuples.
    """
    (sequences, as_inputs), (first, as_state), trace = _flattened(inputs), _flattened(state), current.trace
    shapes = [np.shape(sequence) for sequence in sequences]
    if not shapes or any(len(shape) < 2 or shape[1] != shapes[0][1] for shape in shapes):
        raise refusal(f"dn.scan takes inputs of shape (batch, length, ...) with one length, not {shapes}")
    if trace is None or (trace.is_eager and shapes[0][1]):
        traced = as_inputs([as_array(each) if trace else np.asarray(each) for each in sequences])
        return _unrolled(step, state, traced, shapes[0][1])
    # A state of ordinary numbers is a constant, so it has the model's type.
    carries = [
        node_of(x, None if isinstance(x, StandIn) or np.asarray(x).dtype.kind != "f" else trace.dtype) for x in first
    ]
    forms, types, first_draws = list[Any](), list[np.dtype](), trace.draws
    outside: list[Array] = []  # arrays that the step changes in place, such as a batch norm's statistics

    def traced_step(held: Sequence[Node], items: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        *items, turn = items
        trace.draws, own = first_draws, held[: len(carries)]
        trace.scan_states.append([*held, *items])
        trace.scan_turns.append(turn)
        given, earlier = [Array(node) for node in own], [(array, array.node, array.scans) for array in outside]
        try:
            for array, node in zip(outside, held[len(own) :], strict=True):
                array.carry(node, len(trace.scan_states))
            new_state, output = _pair(step(as_state(given), as_inputs([Array(item) for item in items])))
            (after, as_new_state), (outputs, as_output) = _flattened(new_state), _flattened(output)
            _check_state(given, after)
            forms[:] = as_new_state, as_output
            types[:] = [common_type([old, as_array(new)]) for old, new in zip(given, after, strict=True)]
            left = [node_of(new, old.dtype) for old, new in zip(own, after, strict=True)]
            return [*left, *(array.node for array in outside)], [*map(node_of, outputs)]
        finally:
            trace.scan_states.pop()
            trace.scan_turns.pop()
            for array, node, scans in earlier:
                array.carry(node, scans)

    by_turn = [*(_swapped(node_of(sequence)) for sequence in sequences), p.iota(shapes[0][1])]
    while True:  # the state takes the type that the step gives it
        try:
            last, stacks = loops.scan(traced_step, [*carries, *(array.node for array in outside)], by_turn)
        except ChangedInScan as change:
            outside.append(change.args[0])
            continue
        if types == [carry.dtype for carry in carries]:
            break
        carries = [p.cast(carry, dtype) for carry, dtype in zip(carries, types, strict=True)]
    for array, node in zip(outside, last[len(carries) :], strict=True):
        array.assign(node)
    return forms[0]([Array(node) for node in last[: len(carries)]]), forms[1]([Array(_swapped(x)) for x in stacks])
