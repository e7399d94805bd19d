"""Choose how each product is computed, and fold the bias and the activation that follow it into it.

A choice follows from the global batch's shapes, from the operations before it and from the share of zeros in a sample
of the data: never from a rank's share of the rows, or from a timing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels import precision, sparse, winograd
from ..kernels.winograd_transforms import Scheme
from ..tensor import loops, windows
from ..tensor import primitives as p
from ..tensor.graph import FLOAT32, Node, ordered, rewritten, users_of
from ..tensor.windows import Margins, Window
from . import place

DENSE, BFLOAT16, WINOGRAD = "dense", "bfloat16", "Winograd"
SPARSE_LEFT, SPARSE_RIGHT = "skipping the left operand's zeros", "skipping the right operand's zeros"
_ACTIVATIONS = ("relu", "leaky_relu", "tanh", "sigmoid")
_TRANSPOSED_WRITING, _WORTH_TRANSFORMING = 0.8, 0.85

_LEAST_BFLOAT16_DEPTH = 32  # of a convolution; with less, converting costs more than it saves
_DENSITIES, _LEAST_SAMPLED, _SAMPLED_ROWS, _SAMPLED_COLUMNS = (1 / 16, 1 / 4, 1 / 2, 1.0), 1 << 14, 8, 1024


class Method(NamedTuple):
    """The setting of a product. After its two operands, the node reads any bias and then any slope."""

    name: str
    densities: tuple[float, float]  # of the operands
    window: Window | None = None
    margins: Margins = ()
    has_bias: bool = False
    activation: str | None = None
    scheme: Scheme | None = None  # of Winograd's convolution


def density_of(rows: np.ndarray) -> float:
    """Roughly the share of numbers that are not zero, in one of a few steps, so that like batches share a program."""
    if rows.size < _LEAST_SAMPLED:
        return 1.0
    sample = rows[:: -(-len(rows) // _SAMPLED_ROWS)]
    sample = sample[:, :: -(-sample[0].size // _SAMPLED_COLUMNS)] if rows.ndim > 1 else sample
    density = np.count_nonzero(sample != 0) / sample.size
    return next(step for step in _DENSITIES if density <= 1.25 * step)


def _multiplies_data(nodes: Sequence[Node]) -> bool:
    """Whether a product has no weight in it. Data may hold NaN, which a zero that was skipped would hide."""
    learned: set[Node] = set()
    for node in nodes:
        if (node.op == "input" and node.setting[0] == place.STATE) or not learned.isdisjoint(node.inputs):
            learned.add(node)
    return any(node.op == "matmul" and node not in learned for node in nodes)


def densities(nodes: Sequence[Node], of_inputs: Mapping[Any, float]) -> dict[Node, float]:
    """The share of each value's elements that are likely not zero."""
    found: dict[Node, float] = {}
    of_inputs = of_inputs if of_inputs and not _multiplies_data(nodes) else {}
    for node in nodes:
        if node.is_map("relu", "gate"):
            found[node] = 0.5
        elif node.op == "input":
            found[node] = of_inputs.get(node.setting, 1.0)
        elif node.op in ("reshape", "transpose", "select") or node.is_map("multiply", "strong_multiply"):
            found[node] = min(found[source] for source in node.inputs)
        elif node.op == "spread" and len(node.inputs) > 1:
            found[node] = found[node.inputs[0]] / math.prod(node.setting[0].stride)
        else:
            found[node] = 1.0
    return found


def product_method(left: Node, right: Node, density: tuple[float, float], bfloat16: bool, is_plain: bool) -> str:
    """`is_plain` where no bias or activation follows."""
    rows, (depth, columns), dense_cost = math.prod(left.shape[:-1]), right.shape[-2:], precision.COST if bfloat16 else 1
    if right.ndim == 2 and sparse.cost(density[0], rows, depth, 1, columns, left.dtype) < dense_cost:
        return SPARSE_LEFT
    may_transpose = is_plain and left.ndim == 2 and left.op == "transpose"
    if (
        may_transpose
        and sparse.cost(density[1], columns, depth, 1, rows, left.dtype) < _TRANSPOSED_WRITING * dense_cost
    ):
        return SPARSE_RIGHT
    return BFLOAT16 if bfloat16 and right.ndim == 2 else DENSE


def _convolution_method(node: Node, density: tuple[float, float], bfloat16: bool) -> Method:
    window, (first, second) = node.setting[0], node.inputs
    x, weight, y = {
        "convolve": (first, second, node),
        "convolve_to_input": (node, second, first),
        "convolve_to_weight": (first, node, second),
    }[node.op]
    bfloat16 = bfloat16 and math.prod(weight.shape[:-1]) >= _LEAST_BFLOAT16_DEPTH
    method = Method(BFLOAT16 if bfloat16 else DENSE, density, *node.setting)
    least = precision.COST if bfloat16 else _WORTH_TRANSFORMING
    for scheme in (
        winograd.schemes(window.size, node.op != "convolve") if {*window.stride, *window.dilation} == {1} else ()
    ):
        if (cost := winograd.cost(scheme, y.shape, weight.shape)) < least:
            method, least = method._replace(name=WINOGRAD, scheme=scheme), cost
    if node.op != "convolve":
        channels, pixels = x.shape[-1], math.prod(y.shape[:-1])
        run = channels * (window.size[-1] if window.dilation[-1] == 1 else 1)  # of a patch, contiguous in memory
        sizes = (pixels, y.shape[-1]) if y is first else (y.shape[-1], pixels)
        cost = sparse.cost(density[y is not first], *sizes, math.prod(weight.shape[:-1]) // max(1, run), run, x.dtype)
        if cost < (1 if method.name == DENSE else least):
            return method._replace(name=SPARSE_LEFT if y is first else SPARSE_RIGHT, scheme=None)
    return method


def _is_fixed(x: Node) -> bool:
    """A table or a constant, such as a transform's matrix, keeps its precision."""
    while x.op in ("reshape", "transpose", "broadcast", "select"):
        x = x.inputs[0]
    return x.op == "table" or (x.op == "input" and x.setting[0] == "constant")


class _Finish(NamedTuple):
    product: Node
    bias: Node | None = None
    activation: Node | None = None


def _finishes(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, _Finish]:
    """Each product with what only it leads to, by the last node of those."""
    users, kept, found = users_of(nodes), set(outputs), {}

    def follower(x: Node) -> Node | None:
        is_sole = len(users[x]) == 1 and x not in kept and users[x][0].op == "map" and users[x][0].shape == x.shape
        return users[x][0] if is_sole else None

    for node in nodes:
        if node.op == "convolve" or (node.op == "matmul" and node.inputs[1].ndim == 2):
            last, finish = node, _Finish(node)
            if (added := follower(last)) and added.setting == "add":
                bias = added.inputs[added.inputs[0] is last]
                if bias.shape[-1:] == (bias.size,) == node.shape[-1:] and added not in found and bias.size < node.size:
                    last, finish = added, finish._replace(bias=bias)
            applied = follower(last)
            if applied and applied.setting in _ACTIVATIONS and not any(x.shape for x in applied.inputs[1:]):
                last, finish = applied, finish._replace(activation=applied)
            found[last] = finish
    return found


def with_methods(outputs: Sequence[Node], bfloat16: bool, of_inputs: Mapping[Any, float]) -> list[Node]:
    """`of_inputs` has the densities of some, by label."""
    nodes = ordered(outputs)
    density, finishes = densities(nodes, of_inputs), _finishes(nodes, outputs)
    new: dict[Node, Node] = {}
    padded: dict[tuple[Node, Margins], Node] = {}

    def chosen(product: Node, bias: Node | None = None, activation: Node | None = None) -> Node:
        left, right = product.inputs
        operands, thinness = [new[left], new[right]], (density[left], density[right])
        is_narrow = bfloat16 and product.dtype == FLOAT32 and not (_is_fixed(left) or _is_fixed(right))
        if product.op == "matmul":
            method = Method(product_method(left, right, thinness, is_narrow, not (bias or activation)), thinness)
        else:
            method = _convolution_method(product, thinness, is_narrow)
            if method.name != WINOGRAD and product.op != "convolve_to_input":  # one padded copy serves both directions
                if (key := (left, method.margins)) not in padded:
                    padded[key] = windows.pad(operands[0], method.margins)
                operands[0] = padded[key]
        operands += [p.reshape(new[bias], (bias.size,))] if bias else []
        operands += [new[slope] for slope in activation.inputs[1:]] if activation else []
        method = method._replace(has_bias=bias is not None, activation=activation.setting if activation else None)
        return Node(product.op, tuple(operands), method, product.shape, product.dtype)

    def choose(node: Node, inputs: tuple[Node, ...]) -> Node:
        new.update(zip(node.inputs, inputs, strict=True))
        if node in finishes:
            return chosen(*finishes[node])
        if node.op == "matmul" or node.op.startswith("convolve"):
            return chosen(node)
        if node.op == "scan":
            return loops.with_body(node, inputs, lambda results: with_methods(results, bfloat16, {}))
        return node.with_inputs(inputs)

    return rewritten(outputs, choose)
