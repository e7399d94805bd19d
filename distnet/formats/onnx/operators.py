"""Each primitive of a fitted graph as ONNX operators. What is not here needs a line in `definitions`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...tensor import primitives as p
from ...tensor.graph import BOOL, FLOAT32, FLOAT64, INT, Node, ordered, rewritten
from ...tensor.windows import Window
from .constants import Held
from .fitting import Span
from .formulas import Formula
from .patterns import in_familiar_form
from .writer import Writer

_NAMED_ALIKE = "add exp log sqrt sin cos tan sinh cosh tanh erf sigmoid softplus relu floor ceil sign less equal where"
_MAPS = {
    **{name: name.title() for name in _NAMED_ALIKE.split()},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg", "absolute": "Abs"},
    **{
        "maximum": "Max",
        "minimum": "Min",
        "rint": "Round",
        "less_equal": "LessOrEqual",
        "fmod": "Mod",
        "remainder": "Mod",
    },
    **{"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"},
    **{"cast": "Cast", "leaky_relu": "LeakyRelu"},
}


def _map(w: Writer, node: Node, *operands: str) -> str:
    operator = _MAPS[node.setting]
    if operator == "Cast":
        return w.cast(operands[0], node.dtype)
    if operator == "LeakyRelu" and isinstance(slope := node.inputs[1].setting, Formula):
        return w.node("PRelu", *operands)
    if operator == "LeakyRelu":
        return w.node(operator, operands[0], alpha=float(slope))
    if node.setting == "remainder":  # of whole numbers, where dividing by zero would end the process
        a, b = operands
        return w.node("Mod", a, w.node("Where", w.node("Equal", b, w.constant(0)), w.constant(1), b))
    if node.dtype == FLOAT64 and operator in ("Add", "Sub", "Mul", "Div"):
        pairs = zip(operands, node.inputs, strict=True)
        operands = tuple(w.unfolded(name) if _may_be_rounded(x) else name for name, x in pairs)
    return w.node(operator, *operands, **({"fmod": 1} if node.setting == "fmod" else {}))


def _may_be_rounded(x: Node) -> bool:
    if x.op == "literal":
        return isinstance(x.setting, float) and p.literal(min(abs(x.setting), 1e30), FLOAT32).setting != abs(x.setting)
    return all(size == 1 for size in x.shape)


def _reduce(w: Writer, node: Node, x: str) -> str:
    kind, axes = node.setting
    if kind == "sum":
        return w.node("ReduceSum", x, w.constant(axes))
    found = w.node(f"Reduce{kind.title()}", x, axes=axes)
    if kind == "prod" or not node.is_float:
        return found
    has_nan = w.cast(w.node("ReduceMax", w.cast(w.node("IsNaN", x), FLOAT32), axes=axes), BOOL)
    return w.node("Where", has_nan, w.constant(math.nan, node.dtype), found)  # the operator may pass over it


def _reshape(w: Writer, node: Node, x: str) -> str:
    if sum(isinstance(size, Formula) for size in node.shape) == 1 and 0 not in node.shape:
        return w.node("Reshape", x, w.vector([-1 if isinstance(size, Formula) else size for size in node.shape]))
    return w.node("Reshape", x, w.vector(node.shape), allowzero=1)


def _indices(w: Writer, span: Span) -> str:
    counted = w.node("Range", w.number(0), w.number(span.length), w.number(1))
    return w.node("Add", w.node("Mul", counted, w.number(span.step)), w.number(span.start))


def _part(w: Writer, x: str, axis: int, span: Span) -> str:
    if span.step < 0:
        return w.node("Gather", x, _indices(w, span), axis=axis)
    stop = w.combined("Add", span.start, w.combined("Mul", span.length, span.step))
    return w.node("Slice", x, *(w.vector([each]) for each in (span.start, stop, axis, span.step)))


def _select(w: Writer, node: Node, x: str) -> str:
    for axis, span in enumerate(node.setting):
        x = _part(w, x, axis, span) if span else x
    return x


def _replace(w: Writer, node: Node, base: str, part: str) -> str:
    spans = [(axis, span) for axis, span in enumerate(node.setting) if span]
    if (fill := p.filling(node.inputs[0])) is not None and all(span.step == 1 for _, span in spans):
        before, after = [0] * node.ndim, list[Any]([0] * node.ndim)
        for axis, span in spans:
            end = w.combined("Add", span.start, span.length)
            before[axis], after[axis] = span.start, w.combined("Add", node.shape[axis], w.combined("Mul", end, -1))
        return w.node("Pad", part, w.vector([*before, *after]), w.number(fill, node.dtype))
    bases = [base]
    for axis, span in spans[:-1]:
        bases.append(_part(w, bases[-1], axis, span))
    for (axis, span), each in zip(reversed(spans), reversed(bases), strict=True):
        along = w.node("Reshape", _indices(w, span), w.constant([-1] + [1] * (node.ndim - axis - 1)))
        part = w.node("ScatterElements", each, w.node("Expand", along, w.node("Shape", part)), part, axis=axis)
    return part


def _gather(w: Writer, node: Node, source: str, indices: str) -> str:
    if node.shape[0] == 1:
        return w.node("Gather", w.node("Squeeze", source, w.constant([0])), indices)
    spread = w.node("Expand", w.node("Unsqueeze", indices, w.constant([2])), w.vector(node.shape))
    return w.node("GatherElements", source, spread, axis=1)


def _scatter_add(w: Writer, node: Node, values: str, indices: str) -> str:
    zeros = w.node("Expand", w.constant(0, node.dtype), w.vector(node.shape))
    spread = w.node("Expand", w.node("Unsqueeze", indices, w.constant([2])), w.node("Shape", values))
    return w.node("ScatterElements", zeros, spread, values, axis=1, reduction="add")


def _argsort(w: Writer, node: Node, x: str) -> str:
    """TopK is stable, but has no place for NaN, which a second sort puts last."""

    def order(keys: str) -> str:
        names = [w.new_name("TopK"), w.new_name("TopK")]
        return w.several("TopK", [keys, w.vector(node.shape[-1:])], names, largest=0)[1]

    if not (keys := node.inputs[0]).is_float:
        return order(w.cast(x, INT))
    is_nan = w.node("IsNaN", x)
    first = order(w.node("Where", is_nan, w.constant(math.inf, keys.dtype), x))
    return w.node(
        "GatherElements", first, order(w.node("GatherElements", w.cast(is_nan, INT), first, axis=-1)), axis=-1
    )


def _checked(w: Writer, node: Node, x: str, is_wrong: str) -> str:
    """An index out of bounds is ONNX's one way to fail. The runtime's error quotes the node's name."""
    count = w.node("ReduceSum", w.cast(is_wrong, INT), keepdims=0)
    title = node.setting[1].partition("\n")[0].replace("{}", "...")
    return w.node("Gather", w.node("Unsqueeze", x, w.constant([0])), count, title=f"{title}: ")


def _on_images(w: Writer, operator: str, window: Window, x: str, *weight: str, **settings: Any) -> str:
    """ONNX puts channels first. Runtimes cancel neighbouring transposes, and move weights once."""
    axes = len(window.size)
    inputs = [w.node("Transpose", x, perm=[0, axes + 1, *range(1, axes + 1)])]
    inputs += [w.node("Transpose", each, perm=[axes + 1, axes, *range(axes)]) for each in weight]
    settings |= {} if operator == "AveragePool" else {"dilations": window.dilation}
    y = w.node(operator, *inputs, kernel_shape=window.size, strides=window.stride, **settings)
    return w.node("Transpose", y, perm=[0, *range(2, axes + 2), 1])


def _convolve(w: Writer, node: Node, x: str, weight: str) -> str:
    window, margins = node.setting
    return _on_images(w, "Conv", window, x, weight, pads=[pair[side] for side in (0, 1) for pair in margins])


def _window_sum(w: Writer, node: Node, x: str) -> str:
    window, scale = node.setting
    mean, factor = _on_images(w, "AveragePool", window, x), scale * math.prod(window.size)
    return mean if math.isclose(factor, 1) else w.node("Mul", mean, w.constant(factor, node.dtype))


def _scan(w: Writer, node: Node, *inputs: str) -> list[str]:
    loop, body = node.setting, node.setting.body
    carries, sequences, invariants = loop.parts(inputs)

    def turn(*arguments: str) -> list[str]:
        return translated(w, body.results, dict(zip(body.arguments, (*arguments, *invariants), strict=True)))

    direction, stacks = int(loop.is_reversed), len(body.results) - loop.carries
    return w.several(
        "Scan",
        [*carries, *sequences],
        [w.new_name("Scan") for _ in body.results],
        body=w.subgraph(body.arguments[: loop.carries + loop.sequences], body.results, turn),
        num_scan_inputs=loop.sequences,
        scan_input_directions=[direction] * loop.sequences,
        scan_output_directions=[direction] * stacks or None,
    )


# (the writer, the node, *its inputs' names) -> its name, or the names of its results
_OPERATORS: dict[str, Callable[..., Any]] = {
    "input": lambda w, node: w.stored(node.setting) if isinstance(node.setting, Held) else w.inputs[node.setting],
    "literal": lambda w, node: w.number(node.setting, node.dtype),
    "table": lambda w, node: w.node("Range", w.number(0), w.number(*node.shape), w.number(1)),
    "result": lambda w, node, results: results[node.setting],
    "map": _map,
    "reduce": _reduce,
    "matmul": lambda w, node, left, right: w.node("MatMul", left, right),
    "reshape": _reshape,
    "transpose": lambda w, node, x: w.node("Transpose", x, perm=node.setting),
    "broadcast": lambda w, node, x: w.node("Expand", x, w.vector(node.shape)),
    "select": _select,
    "replace": _replace,
    "concatenate": lambda w, node, *parts: w.node("Concat", *parts, axis=node.setting),
    "gather": _gather,
    "scatter_add": _scatter_add,
    "cumulate": lambda w, node, x: w.node("CumSum", x, w.constant(1)),
    "softmax": lambda w, node, x: w.node("Softmax", x),
    "routine": _argsort,
    "checked": _checked,
    "scan": _scan,
    "convolve": _convolve,
    "convolve_to_input": lambda w, node, x, weight: _on_images(w, "ConvTranspose", node.setting[0], x, weight),
    "window_sum": _window_sum,
    "window_max": lambda w, node, x: [_on_images(w, "MaxPool", node.setting, x)],
}


def has_operator(node: Node) -> bool:
    if node.op == "map":
        return node.setting in _MAPS
    return node.setting[0] == "argsort" if node.op == "routine" else node.op in _OPERATORS


def translated(writer: Writer, outputs: Sequence[Node], known: dict[Node, Any] | None = None) -> list[str]:
    """The outputs' names. `known` has those of a subgraph's arguments."""
    names, outputs = dict(known or {}), rewritten(outputs, in_familiar_form)
    for node in ordered(outputs):
        if node not in names:
            names[node] = _OPERATORS[node.op](writer, node, *(names[source] for source in node.inputs))
    return [names[node] for node in outputs]
