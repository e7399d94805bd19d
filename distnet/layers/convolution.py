"""Convolution, as matrix products that read their patches where they lie in the image."""

import math
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import flag, whole_number, whole_numbers
from ..core.context import Backward, Context
from ..kernels import winograd
from ..kernels.elementwise import assign
from ..kernels.product import product
from ..kernels.runtime.tape import empty
from ..kernels.sparse import sparse_product
from . import phases
from .affine import Affine, as_rows
from .windows import Margins, Windows, checked_padding, crop, pad, padded_shape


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
        parameter, windows = self.own_parameters["weight"], Windows(self.kernel_size, self.stride, self.dilation)
        margins = windows.margins(self.padding, x.shape[1:-1])
        if not windows.fit(x.shape[1:-1], margins):
            raise context.shape_error(self, f"inputs of at least {windows.span} with their padding", x)
        products, is_first = _Products(x, context.value(parameter), windows, margins, context), context.is_constant(x)

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            context.write_gradient(parameter, lambda out: products.weight_gradient(gradient, out))
            return None if is_first else products.input_gradient(gradient)

        return products.output(**finish), backward


class Conv1D(Convolution):
    """From `(batch, length, in_channels)` to `(batch, new length, out_channels)`."""

    axes = 1
    input_axes = ("length", "in_channels")


class Conv2D(Convolution):
    """From `(batch, height, width, in_channels)` to `(batch, new height, new width, out_channels)`."""

    axes = 2
    input_axes = ("height", "width", "in_channels")


class _Products:
    """A convolution's three products, each by the fastest way for its shapes: direct, Winograd's or sparse."""

    def __init__(self, x: np.ndarray, weight: np.ndarray, windows: Windows, margins: Margins, context: Context) -> None:
        self._weight, self._windows, self._margins, self._context = weight, windows, margins, context
        self._shape, self._padded_shape = x.shape, padded_shape(x.shape, margins)
        self._output_shape = (len(x), *windows.places(self._padded_shape[1:-1]), weight.shape[-1])
        is_plain_3x3 = windows == Windows((3, 3), (1, 1), (1, 1)) and not context.bfloat16
        self._is_winograd = is_plain_3x3 and winograd.pays(self._output_shape, x.shape[-1])
        self._x = x if self._is_winograd else pad(x, margins)
        self._before = [before for before, _ in margins]

    def output(self, **finish: Any) -> np.ndarray:
        out, operand = empty(self._output_shape, self._x.dtype), self._context.operand
        if self._is_winograd:
            return winograd.convolve(self._x, self._weight, self._before, out, **finish)
        return product(self._windows.of(operand(self._x, -1)), operand(self._weight, -2), out, **finish)

    def weight_gradient(self, gradient: np.ndarray, out: np.ndarray) -> None:
        operand, axes = self._context.operand, gradient.ndim - 1
        if self._skips_zeros(gradient, gradient.shape[-1]):
            padded = pad(self._x, self._margins) if self._is_winograd else self._x
            sparse_product(as_rows(gradient).T, self._windows.of(padded), np.moveaxis(out, -1, 0), axes)
        elif self._is_winograd:
            winograd.weight_gradient(self._x, gradient, self._before, out)
        else:
            by_tap = np.moveaxis(self._windows.of(operand(self._x, 0)), range(axes), range(-axes, 0))
            product(by_tap, operand(gradient, 0), out)

    def input_gradient(self, gradient: np.ndarray) -> np.ndarray:
        weight, axes = self._weight, gradient.ndim - 1
        if self._skips_zeros(gradient, len(as_rows(gradient))):
            result, places = assign(empty(self._padded_shape, gradient.dtype), 0.0), math.prod(gradient.shape[1:-1])
            sparse_product(as_rows(gradient), np.moveaxis(weight, -1, 0), self._windows.of(result), axes, places)
            return crop(result, self._margins)
        if self._is_winograd:
            flipped, reach = weight[::-1, ::-1].swapaxes(2, 3), [2 - before for before in self._before]
            return winograd.convolve(gradient, flipped, reach, empty(self._shape, gradient.dtype))
        return phases.input_gradient(gradient, weight, self._windows, self._margins, self._shape, self._context)

    def _skips_zeros(self, gradient: np.ndarray, rows: int) -> bool:
        *window, channels, _ = self._weight.shape
        run = channels * (window[-1] if self._windows.dilation[-1] == 1 else 1)  # of a patch, contiguous in memory
        runs = math.prod(window) * channels // run
        return self._context.skips_zeros(gradient, rows, run, runs, winograd.COST if self._is_winograd else 1)
