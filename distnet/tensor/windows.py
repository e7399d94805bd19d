"""Composites over a window that slides along the middle axes of `(batch, *space, channels)`.

The compiler has tuned kernels for them. `definition` says what each means in simpler primitives.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from . import primitives as p
from .graph import BOOL, INT, Node, Shape

type Margins = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    size: Shape
    stride: Shape
    dilation: Shape

    @property
    def span(self) -> Shape:
        return tuple(step * (size - 1) + 1 for size, step in zip(self.size, self.dilation, strict=True))

    def places(self, space: Shape) -> Shape:
        axes = zip(space, self.span, self.stride, strict=True)
        return tuple((length - span) // stride + 1 for length, span, stride in axes)

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], *self.places(shape[1:-1]), shape[-1]

    def taps(self, shape: Shape) -> Iterator[p.Ranges]:
        """For each place in the window, the pixels that it meets."""
        for tap in np.ndindex(self.size):
            axes = zip(tap, self.dilation, self.stride, self.places(shape[1:-1]), strict=True)
            yield None, *(range(at * gap, at * gap + count * step, step) for at, gap, step, count in axes), None


def padded_shape(shape: Shape, margins: Margins) -> Shape:
    return shape[0], *(length + sum(pair) for length, pair in zip(shape[1:-1], margins, strict=True)), shape[-1]


def pad(x: Node, margins: Margins, fill: float = 0) -> Node:
    return p.pad(x, ((0, 0), *margins, (0, 0)), fill)


def crop(x: Node, margins: Margins) -> Node:
    return p.select(x, p.interior(x.shape, ((0, 0), *margins, (0, 0))))


def convolve(x: Node, weight: Node, window: Window, margins: Margins) -> Node:
    """`weight` is `(*window.size, in, out)`. The margins hold zeros."""
    shape = (*window.output_shape(padded_shape(x.shape, margins))[:-1], weight.shape[-1])
    return Node("convolve", (x, weight), (window, margins), shape, x.dtype)


def convolve_to_input(gradient: Node, weight: Node, window: Window, margins: Margins, shape: Shape) -> Node:
    return Node("convolve_to_input", (gradient, weight), (window, margins), shape, gradient.dtype)


def convolve_to_weight(x: Node, gradient: Node, window: Window, margins: Margins) -> Node:
    shape = (*window.size, x.shape[-1], gradient.shape[-1])
    return Node("convolve_to_weight", (x, gradient), (window, margins), shape, x.dtype)


def window_sum(x: Node, window: Window, scale: float) -> Node:
    return Node("window_sum", (x,), (window, scale), window.output_shape(x.shape), x.dtype)


def spread(pixels: Node, window: Window, scale: float, shape: Shape, winners: Node | None = None) -> Node:
    """The adjoint of `window_sum` or, with `winners`, of `window_max`."""
    return Node("spread", (pixels, winners) if winners else (pixels,), (window, scale), shape, pixels.dtype)


def window_max(x: Node, window: Window) -> Node:
    return p.result(Node("window_max", (x,), window, (), BOOL), 0, window.output_shape(x.shape), x.dtype)


def winners_of(maxima: Node) -> Node:
    """The second result of a "window_max": the first tap at which each maximum stands."""
    window, shape = maxima.setting, maxima.inputs[0].shape
    return p.result(maxima, 1, window.output_shape(shape), np.dtype("i1" if math.prod(window.size) <= 127 else "i4"))


def at_winners(x: Node, winners: Node, window: Window) -> Node:
    return _sum([_if_winner(p.select(x, tap), winners, number) for number, tap in enumerate(window.taps(x.shape))])


def _if_winner(values: Node, winners: Node, tap: int) -> Node:
    return p.where(p.apply("equal", p.cast(winners, INT), tap), values, 0)


def _sum(terms: Sequence[Node]) -> Node:
    return functools.reduce(p.add, terms)


def _overlaid(parts: Sequence[Node], window: Window, shape: Shape) -> Node:
    zeros = p.full(shape, 0, parts[0].dtype)
    return _sum([p.replace(zeros, part, tap) for part, tap in zip(parts, window.taps(shape), strict=True)])


def _tap_matrices(weight: Node) -> list[Node]:
    stack = p.reshape(weight, (math.prod(weight.shape[:-2]), *weight.shape[-2:]))
    taps = (p.select(stack, p.along(0, range(tap, tap + 1), 3)) for tap in range(stack.shape[0]))
    return [p.reshape(tap, weight.shape[-2:]) for tap in taps]


def _tap_pixels(x: Node, window: Window) -> list[Node]:
    return [p.select(x, tap) for tap in window.taps(x.shape)]


def as_matrix(x: Node) -> Node:
    return p.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def definition(node: Node, inputs: Sequence[Node]) -> list[Node]:
    """The results of a composite, applied to `inputs`."""
    first = inputs[0]
    if node.op == "window_max":
        best, *others = _tap_pixels(first, node.setting)
        winner = p.full(best.shape, 0, INT)
        for number, value in enumerate(others, 1):
            wins = p.apply("bitwise_or", p.apply("less", best, value), p.apply("not_equal", value, value))
            best, winner = p.where(wins, value, best), p.where(wins, number, winner)
        return [best, winner]
    window, extra = node.setting
    if node.op == "window_sum":
        return [p.multiply(_sum(_tap_pixels(first, window)), extra)]
    if node.op == "spread":
        taps = range(math.prod(window.size))
        parts = [_if_winner(first, inputs[1], tap) if len(inputs) > 1 else first for tap in taps]
        return [p.multiply(_overlaid(parts, window, node.shape), extra)]
    if node.op == "convolve_to_input":
        parts = [p.matmul(first, p.swap_last_axes(matrix)) for matrix in _tap_matrices(inputs[1])]
        return [crop(_overlaid(parts, window, padded_shape(node.shape, extra)), extra)]
    pixels = _tap_pixels(pad(first, extra), window)
    if node.op == "convolve":
        return [_sum(list(map(p.matmul, pixels, _tap_matrices(inputs[1]), strict=True)))]
    taps_gradients = [p.matmul(p.swap_last_axes(as_matrix(each)), as_matrix(inputs[1])) for each in pixels]
    return [p.reshape(p.concatenate(taps_gradients, 0), node.shape)]


COMPOSITES = ("convolve", "convolve_to_input", "convolve_to_weight", "window_sum", "spread", "window_max")
