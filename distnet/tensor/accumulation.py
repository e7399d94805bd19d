"""Add up the terms of a value's gradient, one from each of its uses."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from . import primitives as p
from .graph import Node


def add_up(terms: Sequence[Node]) -> Node:
    """Parts that were selected are added into their places, and not each into zeros of the whole size."""
    parts = [term for term in terms if term.op == "replace" and p.filling(term.inputs[0]) == 0]
    if len(parts) < 2:
        return functools.reduce(p.add, terms)
    by_place: dict[p.Ranges, list[Node]] = defaultdict(list)
    for part in parts:
        by_place[part.setting].append(part.inputs[1])
    sums = {ranges: functools.reduce(p.add, each) for ranges, each in by_place.items()}
    whole = [term for term in terms if term.op != "replace" or p.filling(term.inputs[0]) != 0]
    if joined := _joined(sums, terms[0].shape) or _as_stencil(sums, terms[0].shape):
        return functools.reduce(p.add, whole, joined)
    result = functools.reduce(p.add, whole) if whole else p.zeros_like(terms[0])
    for ranges, part in sums.items():
        result = p.replace(result, p.add(p.select(result, ranges), part), ranges)
    return result


def _joined(parts: dict[p.Ranges, Node], shape: tuple[int, ...]) -> Node | None:
    """The parts side by side, if they fill one axis."""
    axes = {axis for ranges in parts for axis, each in enumerate(ranges) if each is not None}
    if len(axes) != 1:
        return None
    axis = axes.pop()
    pieces = sorted(((ranges[axis] or range(0), part) for ranges, part in parts.items()), key=lambda x: x[0].start)
    edges = list(itertools.accumulate((len(each) for each, _ in pieces), initial=0))
    fills = [each for each, _ in pieces] == [range(*pair) for pair in itertools.pairwise(edges)]
    return p.concatenate([part for _, part in pieces], axis) if fills and edges[-1] == shape[axis] else None


def _as_multiple(part: Node, axes: set[int]) -> tuple[Node, Callable[[Node], Node]]:
    """What `part` is a multiple of, by factors that are the same along `axes`, and how to apply those."""

    def long_axes(x: Node) -> list[int]:
        return [axis for axis, size in enumerate(x.shape, part.ndim - x.ndim) if size != 1]

    if part.is_map("negative", "strong_multiply"):
        varying = [x for x in part.inputs if not axes.isdisjoint(long_axes(x))]
        if len(varying) == 1 and varying[0].shape == part.shape:
            base, scaled = _as_multiple(varying[0], axes)
            return base, lambda y: p.apply(part.setting, *(scaled(y) if x is varying[0] else x for x in part.inputs))
    return part, lambda y: y


def _as_stencil(parts: dict[p.Ranges, Node], shape: tuple[int, ...]) -> Node | None:
    """Shifted multiples of one array, as from `x[:-2] - 2 * x[1:-1] + x[2:]`, need only one loop."""
    ranges = [(axis, each) for place in parts for axis, each in enumerate(place) if each is not None]
    multiples = [_as_multiple(part, {axis for axis, _ in ranges}) for part in parts.values()]
    base = multiples[0][0]
    is_shifted = all(each.step == 1 for _, each in ranges) and 2 * base.size > math.prod(shape)
    if len(parts) < 3 or not is_shifted or any(other is not base for other, _ in multiples):
        return None
    margins = [whole - size for whole, size in zip(shape, base.shape, strict=True)]
    padded = p.pad(base, [(margin, margin) for margin in margins])

    def moved_back(place: p.Ranges) -> p.Ranges:
        axes = zip(place, margins, shape, strict=True)
        return tuple(
            range(margin - at.start, margin - at.start + size) if margin and at else None for at, margin, size in axes
        )

    terms = (scaled(p.select(padded, moved_back(place))) for place, (_, scaled) in zip(parts, multiples, strict=True))
    return functools.reduce(p.add, terms)
