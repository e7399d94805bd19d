"""3x3 convolution with 16 multiplications for each 2x2 outputs instead of 36 (Lavin and Gray, 2016).

With d a 4x4 patch and w a kernel, those outputs are Aᵀ [(G w Gᵀ) ∘ (Bᵀ d B)] A. Summed over the input
channels, each of the 16 points in the brackets is a matrix product. Patches go through in blocks that stay
in the cache.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .activations import FUSABLE, activate
from .elementwise import Summed, converted
from .panels import pack, packable
from .runtime.launch import NumbaKernel
from .runtime.processor import LINE_BYTES, lanes_of
from .runtime.tape import empty, launch
from .runtime.threads import share, thread_count
from .runtime.tracing import Pointer, Value, builder, inlined, loop, traced, when
from .runtime.workspace import aligned_zeros
from .tile import HEIGHTS, WIDEST, tile
from .vectors import broadcast, lanes, load, shifted, stack_array, store

_B_T = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_A_T = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
_BLOCK, _GRADIENT_BLOCK, _BLOCKS_IN_SPLIT, _MOST_SPLITS = 48, 128, 16, 16
COST = 0.6  # as a share of the direct product's
Grid = list[list[Value]]


def _sandwich(matrix: np.ndarray, grid: Grid) -> Grid:
    """matrix @ grid @ matrix.T. LLVM drops the factors of one, and the results that are not used."""

    def combine(factors: np.ndarray, values: Sequence[Value]) -> Value:
        return functools.reduce(operator.add, (v * float(f) for f, v in zip(factors, values, strict=True) if f))

    half = [[combine(factors, column) for column in zip(*grid, strict=True)] for factors in matrix]
    return [[combine(factors, row) for factors in matrix] for row in half]


def _pixels(images: Any, place: Any, side: int) -> list[list[Pointer]]:
    """A square of pixels. Those outside the image are all the one spare pixel."""
    (base, spare, height, width, channels, top, left), (image, tile_row, tile_column) = images, place

    y, x = 2 * tile_row - top, 2 * tile_column - left
    corner = base + ((image * height + y) * width + x) * channels

    def pixel(i: int, j: int) -> Pointer:
        is_inside = ((y + i).view(np.uint64) < height) & ((x + j).view(np.uint64) < width)  # and not negative
        inside = corner + i * (width * channels) + j * channels
        return Pointer(builder().select(is_inside.ir, inside.ir, spare.ir), base.dtype)

    return [[pixel(i, j) for j in range(side)] for i in range(side)]


def _vectors(like: Pointer, channels: Value, run: Callable[[Value, Value | None], None]) -> None:
    """Emit `run(channel, count)` for the whole vectors, and once more for any rest."""
    size = lanes_of(like.dtype)
    whole = channels >> (size.bit_length() - 1)
    for index in loop(0, whole):
        run(index * size, None)
    with when(whole * size < channels):
        run(whole * size, channels - whole * size)


def _points(points: Any, row: Value, channel: Value) -> Iterator[Pointer]:
    """The 16 places of one vector. Each point's matrix is stored as panels, each as wide as a tile."""
    base, point_stride, panel_stride, row_stride = points
    width = WIDEST * lanes_of(base.dtype)
    first = base + (channel >> (width.bit_length() - 1)) * panel_stride + row * row_stride + (channel & (width - 1))
    return (first + point * point_stride for point in range(16))


def _transform(matrix: np.ndarray, images: Any, place: Any, points: Any, row: Value, only: int | None = None) -> None:
    pixels = _pixels(images, place, matrix.shape[1])

    def run(channel: Value, count: Value | None) -> None:
        grid = _sandwich(matrix, [[load(pixel, channel, count) for pixel in line] for line in pixels])
        values = [value for line in (grid if only is None else [grid[only]]) for value in line]
        for target, value in zip(_points(points, row, channel), values, strict=False):
            store(target, 0, value)

    _vectors(images[0], images[4], run)


@traced
def _transform_patch(images: Any, place: Any, points: Any, row: Any) -> None:
    _transform(_B_T, images, place, points, row)


@traced
def _transform_quarter(quarter: Any, x: Any, gradient: Any, place: Any, left: Any, right: Any, row: Any) -> None:
    for only in range(4):
        with when(quarter == only):
            _transform(_B_T, x, place, left, row, only)
            _transform(_A_T.T, gradient, place, right, row, only)


def _read_points(points: Any, row: Value, channel: Value) -> Grid:
    values = [load(point, 0) for point in _points(points, row, channel)]
    return [values[first : first + 4] for first in range(0, 16, 4)]


@traced
def _write_outputs(points: Any, row: Any, images: Any, place: Any, finish: Any) -> None:
    pixels, (bias, activation, slope) = _pixels(images, place, 2), finish

    def run(channel: Value, count: Value | None) -> None:
        for line, values in zip(pixels, _sandwich(_A_T, _read_points(points, row, channel)), strict=True):
            for pixel, value in zip(line, values, strict=True):
                value = activate(activation, value + load(bias, channel, count), broadcast(bias, slope))
                store(pixel, channel, value, count)

    _vectors(bias, images[4], run)


@traced
def _transform_taps(taps: Any, points: Any, row: Any, channel: Any) -> None:
    square = lanes_of(taps.dtype) ** 2
    grid = _sandwich(_G, [[load(taps, (3 * i + j) * square) for j in range(3)] for i in range(3)])
    for target, value in zip(_points(points, row, channel), (v for line in grid for v in line), strict=True):
        store(target, 0, value)


@traced
def _new_taps(like: Any) -> Any:
    return stack_array(like.dtype, 9 * lanes_of(like.dtype) ** 2)


@NumbaKernel
def _transform_kernel(task: Any, weight: Any, inputs: int, outputs: int, points: Any) -> None:
    size, taps = lanes(weight[0]), _new_taps(weight[0])
    for first in range(*share(task, inputs, size), size):
        last = min(inputs, first + size)
        for channel in range(0, outputs, size):
            for tap in range(9):
                rows = tap * inputs + first, tap * inputs + last
                pack(shifted(taps, tap * size * size), size, weight, channel, min(size, outputs - channel), *rows)
            for row in range(first, last):
                _transform_taps(shifted(taps, (row - first) * size), points, row, channel)


@traced
def _write_taps(points: Any, row: Any, out: Any, inputs: Any, outputs: Any) -> None:
    def run(channel: Value, count: Value | None) -> None:
        grid = _sandwich(_G.T, _read_points(points, row, channel))
        for tap, value in enumerate(value for line in grid for value in line):
            store(out, (tap * inputs + row) * outputs + channel, value, count)

    _vectors(out, outputs, run)


@NumbaKernel
def _transform_kernel_gradient(task: Any, points: Any, out: Any, inputs: int, outputs: int) -> None:
    for row in range(*share(task, inputs)):
        _write_taps(points, row, out, inputs, outputs)


@inlined
def _multiply(count: int, left: Any, right: Any, out: Any, rows: int, columns: int, zeros: Any, adds: bool) -> None:
    """`count` points' products. `left` is its points, its rows' and steps' offsets, and its depth."""
    points, left_rows, steps, depth = left
    (base, point_stride, panel_stride, _), out_rows = out
    size = lanes(base)
    for point in range(count):
        for column in range(0, columns, WIDEST * size):
            panel, vectors = column // (WIDEST * size), min(WIDEST, (columns - column + size - 1) // size)
            source = shifted(right[0], point * right[1] + panel * right[2])
            target = shifted(base, point * point_stride + panel * panel_stride)
            for row in range(0, rows, HEIGHTS[vectors]):
                operand = shifted(points[0], point * points[1]), shifted(left_rows, row), steps, depth
                result, start = (target, shifted(out_rows, row), vectors * size), (target, 1) if adds else (zeros, 0)
                tile(
                    min(HEIGHTS[vectors], rows - row),
                    vectors,
                    operand,
                    (source, right[3]),
                    result,
                    start,
                    (source, steps),
                )


@inlined
def _part_of(points: Any, first: int) -> Any:
    return shifted(points[0], first * points[1]), points[1], points[2], points[3]


@inlined
def _place(index: int, grid: Any) -> Any:
    return index // (grid[0] * grid[1]), index // grid[1] % grid[0], index % grid[1]


@inlined
def _next(place: Any, grid: Any) -> Any:
    image, row, column = place
    if column + 1 < grid[1]:
        return image, row, column + 1
    return (image, row + 1, 0) if row + 1 < grid[0] else (image + 1, 0, 0)


@NumbaKernel
def _convolve(task: Any, x: Any, y: Any, kernel: Any, scratch: Any, tables: Any, grid: Any, finish: Any) -> None:
    rows, steps, out_rows, zeros = tables
    for worker in range(*share(task, scratch[2])):
        patches, products = _part_of(scratch[0], 16 * worker), _part_of(scratch[1], 16 * worker)
        first, last = share((worker, scratch[2]), grid[2])
        for start in range(first, last, _BLOCK):
            count = min(_BLOCK, last - start)
            place = _place(start, grid)
            for row in range(count + count % 2):  # a tile has an even number of rows
                _transform_patch(x, place, patches, row)
                place = _next(place, grid) if row + 1 < count else place
            _multiply(16, (patches, rows, steps, x[4]), kernel, (products, out_rows), count, y[4], zeros, False)
            place = _place(start, grid)
            for row in range(count):
                _write_outputs(products, row, y, place, finish)
                place = _next(place, grid)


@NumbaKernel
def _correlate(task: Any, x: Any, gradient: Any, sums: Any, splits: int, scratch: Any, tables: Any, grid: Any) -> None:
    """Each item is a quarter of the points for a share of the patches."""
    rows, steps, out_rows, zeros = tables
    for worker in range(*share(task, scratch[2])):
        patches, outputs = _part_of(scratch[0], 4 * worker), _part_of(scratch[1], 4 * worker)
        for item in range(*share((worker, scratch[2]), 4 * splits)):
            first, last = share((item // 4, splits), grid[2])
            for start in range(first, last, _GRADIENT_BLOCK):
                count = min(_GRADIENT_BLOCK, last - start)
                place = _place(start, grid)
                for row in range(count):
                    _transform_quarter(item % 4, x, gradient, place, patches, outputs, row)
                    place = _next(place, grid)
                target = _part_of(sums, 4 * item), out_rows
                _multiply(4, (patches, rows, steps, count), outputs, target, x[4], gradient[4], zeros, start > first)


def pays(shape: tuple[int, ...], in_channels: int) -> bool:
    """Whether an output of this shape has the channels and the pixels to repay the transforms."""
    images, height, width, channels = shape
    patches = -(-height // 2) * -(-width // 2)
    return min(in_channels, channels) >= 16 and height * width >= 2.75 * patches and images * patches >= _BLOCK


def _new_points(count: int, rows: int, channels: int, dtype: np.dtype) -> tuple[Any, ...]:
    size = lanes_of(dtype)
    width = min(WIDEST, -(-channels // size)) * size
    panel = (rows + rows % 2) * width
    stride = -(-channels // width) * panel + LINE_BYTES // dtype.itemsize  # else all points share cache sets
    return empty((count, stride), dtype), stride, panel, width


def _offsets(points: tuple[Any, ...], rows: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Of each row and of each channel, with one to spare."""
    _, _, panel, width = points
    each = np.minimum(np.arange(channels + 1), channels - 1)
    return np.arange(rows + 1) * width, each // width * panel + each % width


def _images(array: np.ndarray, before: Sequence[int] = (0, 0)) -> tuple[Any, ...]:
    return array, aligned_zeros(array.shape[-1:], array.dtype), *array.shape[1:], *before


def _grid(y: np.ndarray) -> tuple[int, int, int]:
    down, across = -(-y.shape[1] // 2), -(-y.shape[2] // 2)
    return down, across, len(y) * down * across


def convolve(
    x: np.ndarray,
    weight: np.ndarray,
    before: Sequence[int],
    out: np.ndarray,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: float = 0.0,
) -> np.ndarray:
    """For contiguous images with `before` zeros above and to the left, and as many as needed after."""
    (inputs, outputs), grid, dtype = weight.shape[2:], _grid(out), x.dtype
    kernel, workers = _new_points(16, inputs, outputs, dtype), min(thread_count(), -(-grid[2] // 12))
    launch(_transform_kernel, packable(weight), inputs, outputs, kernel, work=weight.size // 2)
    patches, products = (_new_points(16 * workers, _BLOCK, channels, dtype) for channels in (inputs, outputs))
    zeros = aligned_zeros((outputs + WIDEST * lanes_of(dtype),), dtype)
    tables = *_offsets(patches, _BLOCK, inputs), _offsets(products, _BLOCK, outputs)[0], zeros
    finish = zeros if bias is None else bias, FUSABLE.index(activation), slope
    arguments = _images(x, before), _images(out), kernel, (patches, products, workers), tables, grid, finish
    launch(_convolve, *arguments, work=grid[2] * weight.size // lanes_of(dtype))
    return out


def weight_gradient(x: np.ndarray, gradient: np.ndarray, before: Sequence[int], out: np.ndarray) -> None:
    (inputs, outputs), grid, dtype = out.shape[2:], _grid(gradient), x.dtype
    splits = max(1, min(grid[2] // (_GRADIENT_BLOCK * _BLOCKS_IN_SPLIT), _MOST_SPLITS))
    sums, workers = _new_points(16 * splits, inputs, outputs, dtype), min(thread_count(), 4 * splits)
    patches, transformed = (_new_points(4 * workers, _GRADIENT_BLOCK, size, dtype) for size in (inputs, outputs))
    steps, rows = _offsets(patches, _GRADIENT_BLOCK, inputs)
    tables = rows, steps, _offsets(sums, inputs, outputs)[0], aligned_zeros((WIDEST * lanes_of(dtype),), dtype)
    arguments = _images(x, before), _images(gradient), sums, splits, (patches, transformed, workers), tables, grid
    launch(_correlate, *arguments, work=grid[2] * out.size // lanes_of(dtype))
    total = converted(Summed(sums[0].reshape(splits, 16, -1)), dtype) if splits > 1 else sums[0]
    launch(_transform_kernel_gradient, (total, *sums[1:]), out, inputs, outputs, work=out.size // 2)
