"""Rewrites of products and convolutions that are so narrow that they would leave most of a tile idle."""

import functools
import math

from ..tensor import primitives as p
from ..tensor import windows
from ..tensor.graph import Node
from ..tensor.windows import Margins, Window

_FEW_TERMS, _FEW_CHANNELS, _MOST_PLANES = 3, 4, 128


def short_sum(node: Node) -> Node | None:
    """As elementwise operations, which join the loops around them."""
    left, right = node.inputs
    depth = left.shape[-1]
    if depth != 1 and not (0 < depth <= _FEW_TERMS < node.shape[-1] and left.op != "transpose"):
        return None
    columns = (p.select(left, p.along(left.ndim - 1, range(at, at + 1), left.ndim)) for at in range(depth))
    rows = (p.select(right, p.along(right.ndim - 2, range(at, at + 1), right.ndim)) for at in range(depth))
    return functools.reduce(p.add, map(p.multiply, columns, rows, strict=True))


def one_column(node: Node) -> Node | None:
    left, right = node.inputs
    if right.ndim != 2 or node.shape[-1] != 1:
        return None
    if left.op != "transpose" or left.ndim != 2:
        return p.reduce("sum", p.multiply(left, p.reshape(right, right.shape[:1])), [left.ndim - 1])
    rows = left.inputs[0]
    rows = rows.inputs[0] if rows.op == "reshape" and rows.inputs[0].shape[-1:] == rows.shape[-1:] else rows
    terms = p.multiply(rows, p.reshape(right, (*rows.shape[:-1], 1)))
    return p.reshape(p.reduce("sum", terms, range(rows.ndim - 1)), node.shape)


def _is_narrow(window: Window, few: int, many: int) -> bool:
    is_unstrided = set(window.stride) == {1}
    return is_unstrided and few <= _FEW_CHANNELS and 4 * few <= many and few * math.prod(window.size) <= _MOST_PLANES


def _reach(window: Window, margins: Margins) -> Margins | None:
    """The margins with which the output's gradient is convolved."""
    reach = tuple(
        (span - 1 - before, span - 1 - after) for span, (before, after) in zip(window.span, margins, strict=True)
    )
    return reach if min(map(min, reach)) >= 0 else None


def _turned_round(weight: Node) -> Node:
    flipped = p.select(weight, (*(range(size - 1, -1, -1) for size in weight.shape[:-2]), None, None))
    return p.swap_last_axes(flipped)


def convolution_by_taps(node: Node) -> Node | None:
    """One product gives a plane for each tap and output, and the planes are shifted and added."""
    (window, margins), (x, weight) = node.setting, node.inputs
    (rows, *space, channels), outputs = x.shape, node.shape[-1]
    if not _is_narrow(window, outputs, channels):
        return None
    taps, axes = math.prod(window.size), len(space)
    by_tap = p.reshape(p.swap_last_axes(p.reshape(weight, (taps, channels, outputs))), (taps * outputs, channels))
    pixels = p.swap_last_axes(p.reshape(x, (rows, math.prod(space), channels)))
    planes = p.reshape(p.matmul(p.broadcast(by_tap, (rows, *by_tap.shape)), pixels), (rows, taps * outputs, *space))
    planes = p.pad(planes, ((0, 0), (0, 0), *margins))
    shifts = enumerate(window.taps(windows.padded_shape(x.shape, margins)))
    terms = [p.select(planes, (None, range(tap * outputs, (tap + 1) * outputs), *each[1:-1])) for tap, each in shifts]
    return p.transpose(functools.reduce(p.add, terms), (0, *range(2, 2 + axes), 1))


def input_gradient_as_convolution(node: Node) -> Node | None:
    (window, margins), (gradient, weight) = node.setting, node.inputs
    if _is_narrow(window, node.shape[-1], gradient.shape[-1]) and (reach := _reach(window, margins)):
        return windows.convolve(gradient, _turned_round(weight), window, reach)
    return None


def weight_gradient_turned_round(node: Node) -> Node | None:
    """The window slides over the gradient, so that the input's channels fill the lanes."""
    (window, margins), (x, gradient) = node.setting, node.inputs
    if _is_narrow(window, gradient.shape[-1], x.shape[-1]) and (reach := _reach(window, margins)):
        return _turned_round(windows.convolve_to_weight(gradient, x, window, reach))
    return None
