"""The transforms of Winograd's convolution, which take squares of pixels or of taps to points, and back."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from .runtime.tracing import Pointer, Value
from .tile import WIDEST
from .vectors import chunks, lanes, load, prefetch, store, where

# By the side of a patch. These round least, and their powers are exact in float32.
_ROOTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
type Grid = list[list[Value]]


@dataclass(frozen=True)
class Scheme:
    """Along each axis, a patch gives so many `outputs` of a kernel of so many `taps`.

    The points are those of Toom and Cook: the polynomials' values at `_ROOTS`, and at infinity.
    """

    outputs: int
    taps: int

    @property
    def side(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def points(self) -> int:
        return self.side**2

    def of_pixels(self) -> np.ndarray:
        roots = _ROOTS[self.side]
        others = ([*polyfromroots([x for x in roots if x != root]), 0] for root in roots)
        return np.array([*others, polyfromroots(roots)])

    def of_outputs(self) -> np.ndarray:
        return self._powers(self.outputs)

    def of_taps(self) -> np.ndarray:
        scales = [*map(polyval, _ROOTS[self.side], self.of_pixels(), strict=False), 1]
        return self._powers(self.taps) / np.array(scales)[:, None]

    def _powers(self, count: int) -> np.ndarray:
        return np.vstack([np.vander(_ROOTS[self.side], count, increasing=True), np.eye(count)[-1]])


class Images(NamedTuple):
    """Contiguous `(volumes, depth, height, width, channels)`, with so many zeros in front, above and to the left."""

    base: Any
    spare: Any  # one pixel, which stands for all that lie outside
    depth: Any
    height: Any
    width: Any
    channels: Any
    front: Any
    top: Any
    left: Any


class Place(NamedTuple):
    """Of a patch."""

    volume: Value
    plane: Value
    line: Value
    column: Value
    exists: Value


class Points(NamedTuple):
    """A matrix for each point, stored as panels that are as wide as a tile."""

    base: Any
    point_stride: Any
    panel_stride: Any
    row_stride: Any

    def after(self, count: Value) -> Points:
        return self._replace(base=self.base + count * self.point_stride)

    def _places(self, count: int, row: Value, channel: Value) -> list[Pointer]:
        width = WIDEST * lanes(self.base)
        places = [self.base + channel // width * self.panel_stride + row * self.row_stride + channel % width]
        while len(places) < count:
            places.append(places[-1] + self.point_stride)
        return places

    def read(self, side: int, row: Value, channel: Value) -> Grid:
        values = [load(place, 0) for place in self._places(side * side, row, channel)]
        return [values[first : first + side] for first in range(0, len(values), side)]

    def write(self, values: list[Value], row: Value, channel: Value) -> None:
        for value, place in zip(values, self._places(len(values), row, channel), strict=True):
            store(place, 0, value)


def _combined(factors: np.ndarray, values: Sequence[Value]) -> Value:
    terms = sorted(((float(f), v) for f, v in zip(factors, values, strict=True) if f), key=lambda x: abs(x[0]) != 1)
    return functools.reduce(operator.add, (v if f == 1 else -v if f == -1 else v * f for f, v in terms))


def _sandwich(matrix: np.ndarray, grid: Grid) -> list[Value]:
    """matrix @ grid @ matrix.T, one row after another."""
    columns = [[_combined(factors, column) for factors in matrix] for column in zip(*grid, strict=True)]
    return [_combined(factors, row) for row in zip(*columns, strict=True) for factors in matrix]


def _pixels(scheme: Scheme, images: Images, place: Place, side: int) -> list[list[Pointer]]:
    """A square of them."""
    base, spare, depth, height, width, channels, front, top, left = images
    z, y, x = place.plane - front, scheme.outputs * place.line - top, scheme.outputs * place.column - left
    corner = base + (((place.volume * depth + z) * height + y) * width + x) * channels
    # As unsigned numbers, negative places are too large as well.
    height = where(place.exists & (z.view(np.uint64) < depth), height, 0)
    lines = [(corner + i * (width * channels), (y + i).view(np.uint64) < height) for i in range(side)]
    columns = [(j * channels, (x + j).view(np.uint64) < width) for j in range(side)]
    return [[where(has_line & has_column, line + at, spare) for at, has_column in columns] for line, has_line in lines]


def transform(
    scheme: Scheme, matrix: np.ndarray, images: Images, place: Place, channels: Any, points: Points, row: Value
) -> None:
    """A range of `channels` of a patch, or of the gradient of its outputs."""
    pixels, (first, last) = _pixels(scheme, images, place, matrix.shape[1]), channels
    for channel, count in chunks(first, last, lanes(points.base)):
        grid = [[load(pixel, channel, count) for pixel in line] for line in pixels]
        for pixel in (pixel for line in pixels for pixel in line[-scheme.outputs :]):
            prefetch(pixel, channel + 2 * scheme.outputs * images.channels)  # for the patch after the next
        points.write(_sandwich(matrix, grid), row, channel - first)


def write_outputs(scheme: Scheme, points: Points, row: Value, images: Images, place: Place, finish: Any) -> None:
    pixels = [pixel for line in _pixels(scheme, images, place, scheme.outputs) for pixel in line]
    bias, activation, slope = finish
    for channel, count in chunks(0, images.channels, lanes(bias)):
        biases, values = load(bias, channel, count), points.read(scheme.side, row, channel)
        for pixel, value in zip(pixels, _sandwich(scheme.of_outputs().T, values), strict=True):
            store(pixel, channel, activation(value + biases, slope) if activation else value + biases, count)


def transform_taps(scheme: Scheme, taps: Pointer, points: Points, row: Value, channel: Value) -> None:
    """`taps` holds a square of vectors for each."""
    side = scheme.taps
    grid = [[load(taps, (side * i + j) * lanes(taps) ** 2) for j in range(side)] for i in range(side)]
    points.write(_sandwich(scheme.of_taps(), grid), row, channel)


def write_taps(scheme: Scheme, points: Points, row: Value, out: Pointer, inputs: Value, outputs: Value) -> None:
    for channel, count in chunks(0, outputs, lanes(out)):
        for tap, value in enumerate(_sandwich(scheme.of_taps().T, points.read(scheme.side, row, channel))):
            store(out, (tap * inputs + row) * outputs + channel, value, count)
