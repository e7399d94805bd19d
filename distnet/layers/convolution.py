"""Convolution, as matrix products that read their patches where they lie in the image."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import flag, whole_number, whole_numbers
from ..core.context import Backward, Context
from ..kernels.elementwise import assign
from ..kernels.product import product
from ..kernels.runtime.tape import empty
from ..kernels.sparse import sparse_product
from .affine import Affine, as_rows
from .windows import Margins, Windows, checked_padding, crop, pad


class Convolution(Affine):
    """`weight` has shape `(*kernel_size, in_channels, out_channels)`.

    `padding` is "valid", "same", or the zeros to add on both sides of each axis.
    """

    axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = "valid",
        dilation: Any = 1,
        bias: bool = True,
    ) -> None:
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.kernel_size = whole_numbers("kernel_size", kernel_size, self.axes)
        self.stride = whole_numbers("stride", stride, self.axes)
        self.padding = checked_padding(padding, self.axes)
        self.dilation = whole_numbers("dilation", dilation, self.axes)
        self.bias = flag("bias", bias)

    def weight_shape(self) -> tuple[int, ...]:
        return *self.kernel_size, self.in_channels, self.out_channels

    def linear(self, x: np.ndarray, context: Context, **finish: Any) -> tuple[np.ndarray, Backward]:
        parameter, operand = self.own_parameters["weight"], context.operand
        weight, windows = context.value(parameter), Windows(self.kernel_size, self.stride, self.dilation)
        margins = windows.margins(self.padding, x.shape[1:-1])
        if not windows.fit(x.shape[1:-1], margins):
            raise context.shape_error(self, f"inputs of at least {windows.span} with their padding", x)
        padded, shape, is_first = pad(x, margins), x.shape, context.is_constant(x)

        run = self.in_channels * (self.kernel_size[-1] if self.dilation[-1] == 1 else 1)  # contiguous in a patch
        runs, patch_axes = weight[..., 0].size // run, self.axes + 1

        def weight_gradient(gradient: np.ndarray, out: np.ndarray) -> None:
            if context.skips_zeros(gradient, self.out_channels, run, runs):
                sparse_product(as_rows(gradient).T, windows.of(padded), np.moveaxis(out, -1, 0), patch_axes)
                return
            patches = windows.of(operand(padded, 0))
            by_tap = np.moveaxis(patches, range(1 + self.axes), range(-1 - self.axes, 0))
            product(by_tap, operand(gradient, 0), out)

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            context.write_gradient(parameter, lambda out: weight_gradient(gradient, out))
            if is_first:
                return None
            if not context.skips_zeros(gradient, len(as_rows(gradient)), run, runs):
                return _input_gradient(gradient, weight, windows, margins, shape, context)
            result, places = assign(empty(padded.shape, padded.dtype), 0.0), math.prod(gradient.shape[1:-1])
            sparse_product(as_rows(gradient), np.moveaxis(weight, -1, 0), windows.of(result), patch_axes, places)
            return crop(result, margins)

        return product(windows.of(operand(padded, -1)), operand(weight, -2), **finish), backward


class Conv1D(Convolution):
    """From `(batch, length, in_channels)` to `(batch, new length, out_channels)`."""

    axes = 1
    input_axes = ("length", "in_channels")


class Conv2D(Convolution):
    """From `(batch, height, width, in_channels)` to `(batch, new height, new width, out_channels)`."""

    axes = 2
    input_axes = ("height", "width", "in_channels")


@dataclass
class _Phase:
    """Along one axis, every stride-th input pixel: they all met the same taps of the kernel."""

    pixels: slice
    count: int
    taps: range  # last tap first
    first_output: int  # that the first pixel reached through the last tap; may lie outside
    spacing: int  # between the outputs that one pixel reached

    @property
    def end(self) -> int:
        return self.first_output + self.count + self.spacing * (len(self.taps) - 1)


def _phases(length: int, size: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    common, phases = math.gcd(stride, dilation), []
    for first in range(min(stride, length)):
        last_tap = next((tap for tap in reversed(range(size)) if (first + before - tap * dilation) % stride == 0), -1)
        taps = range(last_tap, -1, -(stride // common))
        first_output = (first + before - last_tap * dilation) // stride
        count = len(range(first, length, stride))
        phases.append(_Phase(slice(first, None, stride), count, taps, first_output, dilation // common))
    return phases


def _input_gradient(
    gradient: np.ndarray,
    weight: np.ndarray,
    windows: Windows,
    margins: Margins,
    shape: tuple[int, ...],
    context: Context,
) -> np.ndarray:
    """For each phase, an unstrided convolution of the output's gradient with the flipped kernel."""
    geometry = zip(shape[1:-1], windows.size, windows.stride, windows.dilation, margins, strict=True)
    axes = [_phases(*sizes, before) for *sizes, (before, _) in geometry]  # type: ignore[call-arg]
    reach = tuple(
        (max([0, *(-p.first_output for p in phases if p.taps)]), max([0, *(p.end - length for p in phases if p.taps)]))
        for phases, length in zip(axes, gradient.shape[1:-1], strict=True)
    )
    source, kernel = context.operand(pad(gradient, reach), -1), context.operand(weight, -1).swapaxes(-1, -2)
    result = empty(shape, gradient.dtype)
    for phases in itertools.product(*axes):
        target = result[(slice(None), *(phase.pixels for phase in phases))]
        if not all(phase.taps for phase in phases):
            assign(target, 0.0)
            continue
        flipped = kernel[tuple(slice(phase.taps.start, None, phase.taps.step) for phase in phases)]
        reached = Windows(flipped.shape[:-2], (1,) * len(phases), tuple(phase.spacing for phase in phases))
        start = tuple(phase.first_output + before for phase, (before, _) in zip(phases, reach, strict=True))
        product(reached.of(source, target.shape[1:-1], start), flipped, target)
    return result
