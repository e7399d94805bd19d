"""3x3 and 5x5 convolutions with a quarter to a half of the multiplications (Lavin and Gray, 2016).

With d a patch and w a kernel, the patch's outputs are Aᵀ [(G w Gᵀ) ∘ (Bᵀ d B)] A. Summed over the input
channels, each point in the brackets is a matrix product. Patches go through in blocks that stay in the cache.
For volumes, the planes that the kernel spans count as further input channels.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .elementwise import Summed, assign, converted
from .panels import packable
from .runtime.arguments import Setting, setting
from .runtime.processor import LINE_BYTES, lanes_of
from .runtime.tape import empty, launch
from .runtime.threads import thread_count
from .runtime.workspace import aligned_zeros
from .tile import WIDEST, tile_codes
from .winograd_loops import Blocking, convolve_blocks, correlate_blocks, transform_kernel, write_kernel
from .winograd_transforms import Images, Points, Scheme

_BLOCK_BYTES, _FEWEST_ROWS, _MOST_ROWS, _MOST_PLANES = 384 << 10, 30, 120, 10
_ROWS_IN_SPLIT, _MOST_SPLITS = 512, 16
_TRANSFORM_COST, _KERNEL_COST = 2.5, 20  # of one number of a point, in multiplications for each pixel of a patch's side


def cost(scheme: Scheme, output: tuple[int, ...], kernel: tuple[int, ...]) -> float:
    """The time as a share of the direct product's."""
    images, (height, width, outputs), (*planes, _, _, inputs, _) = math.prod(output[:-3]), output[-3:], kernel
    patches, depth = images * -(-height // scheme.outputs) * -(-width // scheme.outputs), math.prod(planes) * inputs
    if min(inputs, outputs) < 16 or patches < _FEWEST_ROWS:
        return math.inf
    transforms = _TRANSFORM_COST * patches * (inputs + outputs) + _KERNEL_COST * depth * outputs
    return (
        scheme.points
        * (patches * depth * outputs + scheme.side * transforms)
        / (math.prod(output[:-1]) * math.prod(kernel))
    )


def schemes(size: tuple[int, ...], is_gradient: bool) -> list[Scheme]:
    """Those for a kernel of this size.

    With two outputs, no pixel beyond the kernel has any part in a result, so zeros stay zeros and NaN stays in place.
    With four, such pixels add their rounding, which only a gradient can bear: it decides no ReLU.
    """
    if len(size) not in (2, 3) or size[-2:] not in ((3, 3), (5, 5)):
        return []
    return [Scheme(2, size[-1]), *([Scheme(4, 3)] if is_gradient and size[-1] == 3 else [])]


def _blocking(scheme: Scheme, y: np.ndarray, planes: int, channels: int) -> Blocking:
    down, across = (-(-size // scheme.outputs) for size in y.shape[-3:-1])
    patches, depth = len(y) * down * across, math.prod(y.shape[1:-3])
    rows = min(max(_BLOCK_BYTES // (scheme.points * channels * y.itemsize), _FEWEST_ROWS), _MOST_ROWS)
    slabs = -(-depth // _MOST_PLANES)
    slab = -(-depth // slabs)
    spans = -(-patches // (2 * max(1, round(rows / slab / 2))))
    span = 2 * -(-patches // (2 * spans))
    return Blocking(down, across, patches, depth, planes - 1, span, slab, slabs, slabs * -(-patches // span))


def _new_points(count: int, rows: int, channels: int, dtype: np.dtype) -> Points:
    size = lanes_of(dtype)
    width = min(WIDEST, -(-channels // size)) * size
    panel = (rows + rows % 2) * width
    stride = -(-channels // width) * panel + LINE_BYTES // dtype.itemsize  # else all points share cache sets
    return Points(empty((count, stride), dtype), stride, panel, width)


def _row_offsets(points: Points, rows: int) -> np.ndarray:
    return np.arange(rows + 1) * points.row_stride


def _scratch(scheme: Scheme, blocking: Blocking, x: np.ndarray, y: np.ndarray, workers: int) -> Any:
    """The points of patches and of outputs; and the offsets of a patch's rows, and of each plane's channels."""
    span, planes, count = blocking.span, blocking.reach + 1, scheme.points * workers
    patches = _new_points(count, span * (blocking.slab + blocking.reach), x.shape[-1], x.dtype)
    outputs = _new_points(count, span * blocking.slab, y.shape[-1], x.dtype)
    depth = planes * x.shape[-1]
    plane, channel = np.divmod(np.minimum(np.arange(depth + 1), depth - 1), x.shape[-1])  # with one to spare
    panel, within = np.divmod(channel, patches.row_stride)
    steps = plane * span * patches.row_stride + panel * patches.panel_stride + within
    return (patches, outputs, workers), _row_offsets(patches, span * blocking.slab), steps


def _images(array: np.ndarray, before: Sequence[int] = ()) -> Images:
    spare = aligned_zeros(array.shape[-1:], array.dtype)
    return Images(array, spare, math.prod(array.shape[1:-3]), *array.shape[-3:], *(0, 0, 0, *before)[-3:])


def _planes_inside(weight: np.ndarray) -> np.ndarray:
    """A view `(taps, taps, planes, in, out)`."""
    return weight[:, :, None] if weight.ndim == 4 else weight.transpose(1, 2, 0, 3, 4)


def _work(scheme: Scheme, blocking: Blocking, weight: np.ndarray) -> int:
    multiplications = blocking.patches * blocking.depth * scheme.points * weight.size // scheme.taps**2
    return multiplications // lanes_of(weight.dtype) // 2


def convolve(
    scheme: Scheme,
    x: np.ndarray,
    weight: np.ndarray,
    before: Sequence[int],
    out: np.ndarray,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: Setting = 0.0,
) -> np.ndarray:
    """For contiguous images or volumes with `before` zeros before each axis, and as many as needed after."""
    weight, dtype = _planes_inside(weight), x.dtype
    (planes, channels, outputs), inputs = weight.shape[2:], math.prod(weight.shape[2:4])
    kernel, blocking = (
        _new_points(scheme.points, inputs, outputs, dtype),
        _blocking(scheme, out, planes, channels + outputs),
    )
    launch(transform_kernel, scheme, packable(weight), inputs, outputs, kernel, work=weight.size // 2)
    scratch, rows, steps = _scratch(scheme, blocking, x, out, min(thread_count(), blocking.blocks))
    zeros = aligned_zeros((outputs + WIDEST * lanes_of(dtype),), dtype)
    tables = rows, steps, _row_offsets(scratch[1], len(rows)), zeros
    finish = zeros if bias is None else bias, activation, setting(slope)
    arguments = (_images(x, before), _images(out)), kernel, scratch, tables, blocking, finish
    launch(convolve_blocks, scheme, tile_codes(dtype, outputs), *arguments, work=_work(scheme, blocking, weight))
    return out


def weight_gradient(
    scheme: Scheme, x: np.ndarray, gradient: np.ndarray, before: Sequence[int], out: np.ndarray
) -> None:
    target, dtype = _planes_inside(out), x.dtype
    (planes, channels, outputs), inputs = target.shape[2:], math.prod(target.shape[2:4])
    blocking, width = _blocking(scheme, gradient, planes, min(channels, outputs, 64)), WIDEST * lanes_of(dtype)
    most_splits = max(1, min(blocking.patches * blocking.depth // _ROWS_IN_SPLIT, _MOST_SPLITS))
    splits = 1 << most_splits.bit_length() - 1
    groups = min(-(-outputs // width), -(-thread_count() // splits))
    sums = _new_points(scheme.points * splits, inputs, outputs, dtype)
    scratch, steps, rows = _scratch(scheme, blocking, x, gradient, min(thread_count(), splits * groups))
    tables = rows, steps, _row_offsets(sums, inputs), aligned_zeros((width,), dtype)
    arguments = (_images(x, before), _images(gradient)), (sums, splits, groups), scratch, tables, blocking
    launch(correlate_blocks, scheme, tile_codes(dtype, outputs, inputs), *arguments, work=_work(scheme, blocking, out))
    if splits > 1:
        sums = sums._replace(base=converted(Summed(sums.base.reshape(splits, scheme.points, -1)), dtype))
    taps = out if planes == 1 else empty(target.shape, dtype)
    launch(write_kernel, scheme, sums, taps, inputs, outputs, work=out.size // 2)
    if planes > 1:
        assign(target, taps)
