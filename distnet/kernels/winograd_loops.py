"""The loops of Winograd's convolution: transform a block of patches, multiply at each point, and transform back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .panels import Matrix
from .runtime.launch import Kernel
from .runtime.tracing import Pointer, Value, Variable, loop, quotient, share, when
from .tile import WIDEST, Tiles
from .vectors import broadcast, lanes, minimum, stack_array, where
from .winograd_transforms import Images, Place, Points, Scheme, transform, transform_taps, write_outputs, write_taps


class Blocking(NamedTuple):
    """A block is a `span` of patches in each of a `slab` of planes, with a row for each.

    So the planes that a kernel reaches lie a span of rows apart, and each is transformed once for the whole slab.
    """

    down: Any
    across: Any
    patches: Any  # in one plane of all volumes
    depth: Any  # of the output
    reach: Any  # the kernel's planes, less one
    span: Any
    slab: Any
    slabs: Any
    blocks: Any


class _Block:
    def __init__(self, blocking: Blocking, number: Value) -> None:
        self._blocking, spans = blocking, quotient(number, blocking.slabs)
        self._first, self._front = spans * blocking.span, (number - spans * blocking.slabs) * blocking.slab
        self._planes, left = minimum(blocking.slab, blocking.depth - self._front), blocking.patches - self._first
        is_flat = blocking.slab + blocking.reach == 1
        self._span = where(is_flat, minimum(blocking.span, left + left % 2), blocking.span)  # tiles have even heights
        self.rows = self._planes * self._span

    def places(self, further_planes: Value | int = 0) -> Iterator[tuple[Value, Place]]:
        """Loop over the rows."""
        down, across, patches, *_ = self._blocking
        lines = quotient(self._first, across)
        volumes = quotient(lines, down)
        for plane in loop(0, self._planes + further_planes):
            volume, line, column = map(Variable, (volumes, lines - volumes * down, self._first - lines * across))
            for patch in loop(0, self._span):
                place = Place(
                    volume.value, self._front + plane, line.value, column.value, self._first + patch < patches
                )
                yield plane * self._span + patch, place
                column.value += 1
                with when(column.value == across):
                    column.value, line.value = 0, line.value + 1
                    volume.value, line.value = where(
                        line.value == down, (volume.value + 1, 0), (volume.value, line.value)
                    )


def _multiply(
    tiles: Tiles, count: int, left: Any, right: Points, out: Any, shape: Any, zeros: Pointer, adds: Value | None = None
) -> None:
    """`count` points' products. `left` is its points, its rows' and steps' offsets, and its depth."""
    (points, left_rows, steps, depth), (results, out_rows), (rows, columns) = left, out, shape
    size = lanes(zeros)
    for point in loop(0, count):
        for column in loop(0, columns, WIDEST * size):
            panel, vectors = column // (WIDEST * size), minimum((columns - column + size - 1) // size, WIDEST)
            source, target = (each.after(point).base + panel * each.panel_stride for each in (right, results))
            start = (zeros, 0) if adds is None else where(adds, (target, 1), (zeros, 0))
            operand, result = (points.after(point).base, left_rows, steps, depth), (target, out_rows, vectors * size, 0)
            tiles.run(rows, vectors, operand, (source, right.row_stride), result, start, (source, steps, 0))


@Kernel
def transform_kernel(task: Any, scheme: Scheme, weight: Matrix, inputs: Value, outputs: Value, points: Points) -> None:
    size = lanes(weight.base)
    taps = stack_array(weight.base.dtype, (scheme.taps * size) ** 2)
    for first in loop(*share(task, inputs, size), size):
        last = minimum(inputs, first + size)
        for channel in loop(0, outputs, size):
            for tap in loop(0, scheme.taps**2):
                rows = tap * inputs + first, tap * inputs + last
                weight.pack(taps + tap * (size * size), size, channel, minimum(outputs - channel, size), *rows)
            for row in loop(first, last):
                transform_taps(scheme, taps + (row - first) * size, points, row, channel)


@Kernel
def write_kernel(task: Any, scheme: Scheme, points: Points, out: Pointer, inputs: Value, outputs: Value) -> None:
    for row in loop(*share(task, inputs)):
        write_taps(scheme, points, row, out, inputs, outputs)


@Kernel
def convolve_blocks(
    task: Any,
    scheme: Scheme,
    codes: Any,
    images: Any,
    kernel: Points,
    scratch: Any,
    tables: Any,
    blocking: Blocking,
    finish: Any,
) -> None:
    (x, y), (*points, workers), (rows, steps, out_rows, zeros), tiles = images, scratch, tables, Tiles(codes)
    finish = *finish[:2], broadcast(zeros, finish[2][0])
    for worker in loop(*share(task, workers)):
        patches, products = (each.after(scheme.points * worker) for each in points)
        for number in loop(*share((worker, workers), blocking.blocks)):
            block = _Block(blocking, number)
            for row, place in block.places(blocking.reach):
                transform(scheme, scheme.of_pixels(), x, place, (0, x.channels), patches, row)
            left = patches, rows, steps, x.channels * (blocking.reach + 1)
            _multiply(tiles, scheme.points, left, kernel, (products, out_rows), (block.rows, y.channels), zeros)
            for row, place in block.places():
                write_outputs(scheme, products, row, y, place, finish)


@Kernel
def correlate_blocks(
    task: Any,
    scheme: Scheme,
    codes: Any,
    images: tuple[Images, Images],
    sums: Any,
    scratch: Any,
    tables: Any,
    blocking: Blocking,
) -> None:
    """Each item is a group of the gradient's panels, for a share of the blocks, which has sums of its own."""
    (x, gradient), (totals, splits, groups), (*points, workers), tiles = images, sums, scratch, Tiles(codes)
    (rows, steps, out_rows, zeros), width = tables, WIDEST * lanes(totals.base)
    for worker in loop(*share(task, workers)):
        patches, outputs = (each.after(scheme.points * worker) for each in points)
        for item in loop(*share((worker, workers), splits * groups)):
            split = quotient(item, groups)
            channels = share((item - split * groups, groups), gradient.channels, width)
            own, (first, last) = totals.after(scheme.points * split), share((split, splits), blocking.blocks)
            own = own._replace(base=own.base + channels[0] // width * own.panel_stride)
            for number in loop(first, last):
                block = _Block(blocking, number)
                for row, place in block.places(blocking.reach):
                    transform(scheme, scheme.of_pixels(), x, place, (0, x.channels), patches, row)
                for row, place in block.places():
                    transform(scheme, scheme.of_outputs(), gradient, place, channels, outputs, row)
                left, shape = (
                    (patches, rows, steps, block.rows),
                    (x.channels * (blocking.reach + 1), channels[1] - channels[0]),
                )
                _multiply(tiles, scheme.points, left, outputs, (own, out_rows), shape, zeros, number > first)
