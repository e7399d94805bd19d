"""The transforms of Winograd's convolution, which take squares of pixels or taps to 16 points and back.

`images` is a base, a spare pixel, the height, width and channels, the padding above and to the left, and
its `planes`: how many the kernel spans, the depths of the input and of the output, and the padding in front.
`place` is an image and a patch's row and column. `points` is a base and the strides of a point, a panel and a row.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .runtime.tracing import Pointer, Value, loop, quotient
from .tile import WIDEST
from .vectors import broadcast, chunks, lanes, load, store, where

_B_T = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_A_T = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
type Grid = list[list[Value]]


def _sandwich(matrix: np.ndarray, grid: Grid, rows: slice = slice(None)) -> list[Value]:
    """Some `rows` of matrix @ grid @ matrix.T, one after another."""

    def combine(factors: np.ndarray, values: Sequence[Value]) -> Value:
        terms = (v if f == 1 else -v if f == -1 else v * float(f) for f, v in zip(factors, values, strict=True) if f)
        return functools.reduce(operator.add, terms)

    half = [[combine(factors, column) for column in zip(*grid, strict=True)] for factors in matrix[rows]]
    return [combine(factors, row) for row in half for factors in matrix]


def _pixels(images: Any, place: Any, side: int) -> list[list[Pointer]]:
    """A square of pixels. Those outside the image are all the one spare pixel."""
    (base, spare, height, width, channels, top, left, _), (image, tile_row, tile_column) = images, place
    y, x = 2 * tile_row - top, 2 * tile_column - left
    corner = base + ((image * height + y) * width + x) * channels
    # As unsigned numbers, negative places are too large as well.
    lines = [(corner + i * (width * channels), (y + i).view(np.uint64) < height) for i in range(side)]
    columns = [(j * channels, (x + j).view(np.uint64) < width) for j in range(side)]
    return [[where(has_line & has_column, line + at, spare) for at, has_column in columns] for line, has_line in lines]


def _points(points: Any, row: Value, channel: Value) -> Iterator[Pointer]:
    """The 16 places of one vector. Each point's matrix is stored as panels, each as wide as a tile."""
    base, point_stride, panel_stride, row_stride = points
    width = WIDEST * lanes(base)
    first = base + channel // width * panel_stride + row * row_stride + channel % width
    return (first + point * point_stride for point in range(16))


def _read_points(points: Any, row: Value, channel: Value) -> Grid:
    values = [load(point, 0) for point in _points(points, row, channel)]
    return [values[first : first + 4] for first in range(0, 16, 4)]


def _write_points(values: list[Value], points: Any, row: Value, channel: Value) -> None:
    for value, target in zip(values, _points(points, row, channel), strict=False):
        store(target, 0, value)


def _planes(images: Any, place: Any) -> Iterator[tuple[Value, Any]]:
    """Loop over the planes of a volume that a patch meets: where their channels go in a point, and their pixels."""
    (count, depth, output_depth, front), size = images[7], lanes(images[0])
    volume = quotient(place[0], output_depth)
    for plane in loop(0, count):
        at = place[0] - volume * output_depth + plane - front
        inside = (*images[:2], where(at.view(np.uint64) < depth, images[2], 0), *images[3:])
        yield plane * ((images[4] + size - 1) & -size), _pixels(inside, (volume * depth + at, *place[1:]), 4)


def _transform(
    matrix: np.ndarray, pixels: Any, channels: Value, points: Any, row: Value, rows: slice, first: Any = 0
) -> None:
    is_used = matrix[rows].any(axis=0)
    for channel, count in chunks(0, channels, lanes(points[0])):
        unused = [broadcast(points[0], 0)] * len(pixels)
        grid = [
            [load(x, channel, count) for x in line] if used else unused
            for line, used in zip(pixels, is_used, strict=True)
        ]
        _write_points(_sandwich(matrix, grid, rows), points, row, channel + first)


def transform_patch(images: Any, place: Any, points: Any, row: Value) -> None:
    for first, pixels in _planes(images, place):
        _transform(_B_T, pixels, images[4], points, row, slice(None), first)


def transform_quarter(quarter: int, x: Any, gradient: Any, place: Any, left: Any, right: Any, row: Value) -> None:
    """Four of the points of a patch, and of the gradient of its outputs."""
    for first, pixels in _planes(x, place):
        _transform(_B_T, pixels, x[4], left, row, slice(quarter, quarter + 1), first)
    _transform(_A_T.T, _pixels(gradient, place, 2), gradient[4], right, row, slice(quarter, quarter + 1))


def write_outputs(points: Any, row: Value, images: Any, place: Any, finish: Any) -> None:
    pixels, (bias, activation, slope) = [pixel for line in _pixels(images, place, 2) for pixel in line], finish
    for channel, count in chunks(0, images[4], lanes(bias)):
        biases = load(bias, channel, count)
        for pixel, value in zip(pixels, _sandwich(_A_T, _read_points(points, row, channel)), strict=True):
            store(pixel, channel, activation(value + biases, slope) if activation else value + biases, count)


def transform_taps(taps: Pointer, points: Any, row: Value, channel: Value) -> None:
    """`taps` holds a square of vectors for each of the nine."""
    grid = [[load(taps, (3 * i + j) * lanes(taps) ** 2) for j in range(3)] for i in range(3)]
    _write_points(_sandwich(_G, grid), points, row, channel)


def write_taps(points: Any, row: Value, out: Pointer, inputs: Value, outputs: Value) -> None:
    for channel, count in chunks(0, outputs, lanes(out)):
        for tap, value in enumerate(_sandwich(_G.T, _read_points(points, row, channel))):
            store(out, (tap * inputs + row) * outputs + channel, value, count)
