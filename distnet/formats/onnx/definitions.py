"""Primitives that ONNX lacks, or that onnxruntime lacks in float64, in terms of the others."""

import math
from collections.abc import Callable

from ...tensor import primitives as p
from ...tensor import windows
from ...tensor.graph import BOOL, FLOAT32, INT, Node
from .functions import map_definition
from .matrices import MATRIX_ROUTINES


def _reduce(node: Node, x: Node) -> Node | None:
    kind, axes = node.setting
    if not x.size:
        return p.full(node.shape, kind == "prod", node.dtype)
    return p.cast(p.reduce(kind, p.cast(x, INT), axes), BOOL) if x.dtype == BOOL else None


def _matmul(node: Node, left: Node, right: Node) -> Node | None:
    return None if left.size and right.size else p.zeros_like(node)


def _by_taps(node: Node, *inputs: Node) -> Node:
    return windows.definition(node, inputs)[0]


def _in_float32(node: Node, *inputs: Node) -> Node | None:
    return None if node.dtype == FLOAT32 and node.ndim <= 5 else _by_taps(node, *inputs)


def _convolve_to_input(node: Node, gradient: Node, weight: Node) -> Node | None:
    """The operator gives just the pixels that some window covers."""
    window, margins = node.setting
    axes = zip(gradient.shape[1:-1], window.stride, window.span, strict=True)
    covered = (node.shape[0], *((places - 1) * stride + span for places, stride, span in axes), node.shape[-1])
    if node.dtype != FLOAT32 or (covered == node.shape and not any(map(any, margins))):
        return _in_float32(node, gradient, weight)
    whole = windows.convolve_to_input(gradient, weight, window, ((0, 0),) * len(margins), covered)
    padded = windows.padded_shape(node.shape, margins)
    return windows.crop(p.pad(whole, [(0, a - b) for a, b in zip(padded, covered, strict=True)]), margins)


def _spread(node: Node, pixels: Node, *winners: Node) -> Node:
    """Windows that lie side by side repeat each pixel."""
    window, scale = node.setting
    rows, *space, channels = pixels.shape
    blocks = [size for pair in zip(space, window.size, strict=True) for size in pair]
    if winners or not window.size == window.stride == window.span or math.prod(blocks) != math.prod(node.shape[1:-1]):
        return _by_taps(node, pixels, *winners)
    apart = p.reshape(p.multiply(pixels, scale), (rows, *(size for each in space for size in (each, 1)), channels))
    return p.reshape(p.broadcast(apart, (rows, *blocks, channels)), node.shape)


def _result(node: Node, of: Node) -> Node | None:
    if of.op != "window_max" or (node.setting == 0 and node.is_float and node.ndim <= 5):
        return None
    return p.cast(windows.definition(of, of.inputs)[node.setting], node.dtype)


def _last_writers(indices: Node, places: Node) -> Node:
    names = p.apply("equal", p.reshape(indices, (*indices.shape, 1)), p.iota(places.shape[1], 2, 3))
    return p.reshape(p.reduce("max", p.where(names, p.iota(indices.shape[1], 1, 3), -1), [1]), places.shape)


def _routine(node: Node, *inputs: Node) -> Node | None:
    define = {"last_writers": _last_writers, **MATRIX_ROUTINES}.get(node.setting[0])
    return define(*inputs) if define else None


# (the node, *its inputs) -> a node with the same value, or None where it stays
_DEFINITIONS: dict[str, Callable[..., Node | None]] = {
    "map": map_definition,
    "reduce": _reduce,
    "matmul": _matmul,
    "by_rows": lambda _, x: x,
    "result": _result,
    "routine": _routine,
    "convolve": _in_float32,
    "window_sum": _in_float32,
    "convolve_to_input": _convolve_to_input,
    "convolve_to_weight": _by_taps,
    "spread": _spread,
}


def definition_of(node: Node) -> Node | None:
    if not node.size and node.op != "input" and p.filling(node) is None:
        return p.zeros_like(node)
    return _DEFINITIONS[node.op](node, *node.inputs) if node.op in _DEFINITIONS else None
