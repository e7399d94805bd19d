"""3x3 convolution with 16 multiplications for each 2x2 outputs instead of 36 (Lavin and Gray, 2016).

With d a 4x4 patch and w a kernel, those outputs are Aᵀ [(G w Gᵀ) ∘ (Bᵀ d B)] A. Summed over the input
channels, each of the 16 points in the brackets is a matrix product. Patches go through in blocks that stay
in the cache. For volumes, the planes that the kernel spans count as further input channels.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .elementwise import Summed, assign, converted
from .panels import Matrix, packable
from .runtime.arguments import Setting, setting
from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES, lanes_of
from .runtime.tape import empty, launch
from .runtime.threads import thread_count
from .runtime.tracing import Pointer, Value, Variable, loop, quotient, share, when
from .runtime.workspace import aligned_zeros
from .tile import WIDEST, Tiles, tile_codes
from .vectors import broadcast, lanes, minimum, stack_array, where
from .winograd_transforms import transform_patch, transform_quarter, transform_taps, write_outputs, write_taps

_BLOCK, _GRADIENT_BLOCK, _BLOCKS_IN_SPLIT, _MOST_SPLITS = 48, 128, 16, 16
COST = 0.6  # as a share of the direct product's


@Kernel
def _transform_kernel(task: Any, weight: Matrix, inputs: Value, outputs: Value, points: Any) -> None:
    size = lanes(weight.base)
    taps = stack_array(weight.base.dtype, 9 * size * size)
    for first in loop(*share(task, inputs, size), size):
        last = minimum(inputs, first + size)
        for channel in loop(0, outputs, size):
            for tap in loop(0, 9):
                rows = tap * inputs + first, tap * inputs + last
                weight.pack(taps + tap * (size * size), size, channel, minimum(outputs - channel, size), *rows)
            for row in loop(first, last):
                transform_taps(taps + (row - first) * size, points, row, channel)


@Kernel
def _transform_kernel_gradient(task: Any, points: Any, out: Pointer, inputs: Value, outputs: Value) -> None:
    for row in loop(*share(task, inputs)):
        write_taps(points, row, out, inputs, outputs)


def _multiply(
    tiles: Tiles, count: int, left: Any, right: Any, out: Any, shape: Any, zeros: Pointer, adds: Value | None = None
) -> None:
    """`count` points' products. `left` is its points, its rows' and steps' offsets, and its depth."""
    (points, left_rows, steps, depth), (rows, columns) = left, shape
    (base, point_stride, panel_stride, _), out_rows = out
    size = lanes(base)
    for point in loop(0, count):
        for column in loop(0, columns, WIDEST * size):
            panel, vectors = column // (WIDEST * size), minimum((columns - column + size - 1) // size, WIDEST)
            source = right[0] + (point * right[1] + panel * right[2])
            target, tallest = base + (point * point_stride + panel * panel_stride), tiles.height(vectors)
            start = (zeros, 0) if adds is None else where(adds, (target, 1), (zeros, 0))
            for row in loop(0, rows, tallest):
                operand = points[0] + point * points[1], left_rows + row, steps, depth
                height, result = minimum(tallest, rows - row), (target, out_rows + row, vectors * size)
                tiles.run(height, vectors, operand, (source, right[3]), result, start, (source, steps))


def _part_of(points: Any, first: Value) -> Any:
    return points[0] + first * points[1], *points[1:]


def _places(start: Value, count: Value, rows: Value, grid: Any) -> Iterator[tuple[Value, Any]]:
    """Loop over `rows` rows and the places of `count` patches from `start` on. The last patch fills any further row."""
    down, across, _ = grid
    lines = quotient(start, across)
    first_image = quotient(lines, down)
    image, line, column = Variable(first_image), Variable(lines - first_image * down), Variable(start - lines * across)
    for row in loop(0, rows):
        yield row, (image.value, line.value, column.value)
        column.value += row + 1 < count
        with when(column.value == across):
            column.value, line.value = 0, line.value + 1
            image.value, line.value = where(line.value == down, (image.value + 1, 0), (image.value, line.value))


@Kernel
def _convolve(
    task: Any, codes: Any, x: Any, y: Any, kernel: Any, scratch: Any, tables: Any, grid: Any, finish: Any
) -> None:
    (rows, steps, out_rows, zeros), (bias, activation, slope), tiles = tables, finish, Tiles(codes)
    finish = bias, activation, broadcast(bias, slope[0])
    for worker in loop(*share(task, scratch[2])):
        patches, products = _part_of(scratch[0], 16 * worker), _part_of(scratch[1], 16 * worker)
        first, last = share((worker, scratch[2]), grid[2])
        for start in loop(first, last, _BLOCK):
            count = minimum(last - start, _BLOCK)
            for row, place in _places(start, count, count + count % 2, grid):  # a tile has an even number of rows
                transform_patch(x, place, patches, row)
            _multiply(
                tiles, 16, (patches, rows, steps, x[4] * x[7][0]), kernel, (products, out_rows), (count, y[4]), zeros
            )
            for row, place in _places(start, count, count, grid):
                write_outputs(products, row, y, place, finish)


@Kernel
def _correlate(
    task: Any, codes: Any, x: Any, gradient: Any, sums: Any, splits: Value, scratch: Any, tables: Any, grid: Any
) -> None:
    """Each item is a quarter of the points for a share of the patches."""
    (rows, steps, out_rows, zeros), tiles = tables, Tiles(codes)
    for worker in loop(*share(task, scratch[2])):
        patches, outputs = _part_of(scratch[0], 4 * worker), _part_of(scratch[1], 4 * worker)
        for item in loop(*share((worker, scratch[2]), 4 * splits)):
            first, last = share((item // 4, splits), grid[2])
            for start in loop(first, last, _GRADIENT_BLOCK):
                count = minimum(last - start, _GRADIENT_BLOCK)
                for quarter in range(4):
                    with when(item % 4 == quarter):
                        for row, place in _places(start, count, count, grid):
                            transform_quarter(quarter, x, gradient, place, patches, outputs, row)
                left, target = (patches, rows, steps, count), (_part_of(sums, 4 * item), out_rows)
                _multiply(tiles, 4, left, outputs, target, (x[4] * x[7][0], gradient[4]), zeros, start > first)


def pays(shape: tuple[int, ...], in_channels: int) -> bool:
    """Whether an output of this shape has the channels and the pixels to repay the transforms."""
    images, (height, width, channels) = math.prod(shape[:-3]), shape[-3:]
    patches = -(-height // 2) * -(-width // 2)
    return min(in_channels, channels) >= 16 and height * width >= 2.75 * patches and images * patches >= _BLOCK


def _new_points(count: int, rows: int, channels: int, dtype: np.dtype) -> tuple[Any, ...]:
    size = lanes_of(dtype)
    width = min(WIDEST, -(-channels // size)) * size
    panel = (rows + rows % 2) * width
    stride = -(-channels // width) * panel + LINE_BYTES // dtype.itemsize  # else all points share cache sets
    return empty((count, stride), dtype), stride, panel, width


def _offsets(points: tuple[Any, ...], rows: int, channels: int, planes: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Of each row and of each plane's channels, with one to spare."""
    base, _, panel, width = points
    plane, channel = np.divmod(np.minimum(np.arange(planes * channels + 1), planes * channels - 1), channels)
    each = plane * _padded(channels, base.dtype) + channel
    return np.arange(rows + 1) * width, each // width * panel + each % width


def _padded(channels: int, dtype: np.dtype) -> int:
    return -(-channels // lanes_of(dtype)) * lanes_of(dtype)


def _images(array: np.ndarray, before: Sequence[int] = (0, 0), planes: int = 1, output_depth: int = 1) -> Any:
    in_depth = planes, math.prod(array.shape[1:-3]), output_depth, sum(before[:-2])
    return array, aligned_zeros(array.shape[-1:], array.dtype), *array.shape[-3:], *before[-2:], in_depth


def _grid(y: np.ndarray) -> tuple[int, int, int]:
    down, across = -(-y.shape[-3] // 2), -(-y.shape[-2] // 2)
    return down, across, math.prod(y.shape[:-3]) * down * across


def _planes_inside(weight: np.ndarray) -> np.ndarray:
    """A view `(3, 3, planes, in, out)`."""
    return weight[:, :, None] if weight.ndim == 4 else weight.transpose(1, 2, 0, 3, 4)


def convolve(
    x: np.ndarray,
    weight: np.ndarray,
    before: Sequence[int],
    out: np.ndarray,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: Setting = 0.0,
) -> np.ndarray:
    """For contiguous images or volumes with `before` zeros before each axis, and as many as needed after."""
    weight, grid, dtype = _planes_inside(weight), _grid(out), x.dtype
    (planes, channels, outputs), inputs = weight.shape[2:], math.prod(weight.shape[2:4])
    kernel, workers = _new_points(16, inputs, outputs, dtype), min(thread_count(), -(-grid[2] // 12))
    launch(_transform_kernel, packable(weight), inputs, outputs, kernel, work=weight.size // 2)
    widths = planes * _padded(channels, dtype), outputs
    patches, products = (_new_points(16 * workers, _BLOCK, width, dtype) for width in widths)
    zeros = aligned_zeros((outputs + WIDEST * lanes_of(dtype),), dtype)
    tables = *_offsets(patches, _BLOCK, channels, planes), _offsets(products, _BLOCK, outputs)[0], zeros
    finish = zeros if bias is None else bias, activation, setting(slope)
    images = _images(x, before, planes, math.prod(out.shape[1:-3])), _images(out)
    arguments = *images, kernel, (patches, products, workers), tables, grid, finish
    launch(_convolve, tile_codes(dtype, outputs), *arguments, work=grid[2] * weight.size // lanes_of(dtype))
    return out


def weight_gradient(x: np.ndarray, gradient: np.ndarray, before: Sequence[int], out: np.ndarray) -> None:
    target, grid, dtype = _planes_inside(out), _grid(gradient), x.dtype
    (planes, channels, outputs), inputs = target.shape[2:], math.prod(target.shape[2:4])
    splits = max(1, min(grid[2] // (_GRADIENT_BLOCK * _BLOCKS_IN_SPLIT), _MOST_SPLITS))
    sums, workers = _new_points(16 * splits, inputs, outputs, dtype), min(thread_count(), 4 * splits)
    widths = planes * _padded(channels, dtype), outputs
    patches, transformed = (_new_points(4 * workers, _GRADIENT_BLOCK, width, dtype) for width in widths)
    steps, rows = _offsets(patches, _GRADIENT_BLOCK, channels, planes)
    tables = rows, steps, _offsets(sums, inputs, outputs)[0], aligned_zeros((WIDEST * lanes_of(dtype),), dtype)
    images = _images(x, before, planes, math.prod(gradient.shape[1:-3])), _images(gradient)
    arguments = *images, sums, splits, (patches, transformed, workers), tables, grid
    launch(_correlate, tile_codes(dtype, outputs, inputs), *arguments, work=grid[2] * out.size // lanes_of(dtype))
    total = converted(Summed(sums[0].reshape(splits, 16, -1)), dtype) if splits > 1 else sums[0]
    taps = out if planes == 1 else empty(target.shape, dtype)
    launch(_transform_kernel_gradient, (total, *sums[1:]), taps, inputs, outputs, work=out.size // 2)
    if planes > 1:
        assign(target, taps)
