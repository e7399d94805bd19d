"""Convolution and its transpose, with channels last."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import flag, whole_number, whole_numbers
from ..core.tracing import running
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.graph import Node
from ..tensor.windows import Window, convolve, convolve_to_input
from .affine import Affine
from .padding import checked_modes, checked_padding, margins_around, margins_for, padded


class Sliding(Affine):
    """`weight` has shape `(*kernel_size, in_channels / groups, out_channels)`.

    Each of `groups` equal runs of output channels reads only its own run of input channels.
    """

    is_base = True
    axes: ClassVar[int]
    paddings: ClassVar[tuple[str, ...]] = ("valid", "same")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        bias: bool,
        groups: int,
    ) -> None:
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.kernel_size = whole_numbers("kernel_size", kernel_size, self.axes)
        self.stride = whole_numbers("stride", stride, self.axes)
        self.padding = checked_padding(padding, self.axes, self.paddings)
        self.dilation = whole_numbers("dilation", dilation, self.axes)
        self.bias = flag("bias", bias)
        self.groups = whole_number("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")

    @property
    def window(self) -> Window:
        return Window(self.kernel_size, self.stride, self.dilation)

    def weight_shape(self) -> tuple[int, ...]:
        return *self.kernel_size, self.in_channels // self.groups, self.out_channels

    def _by_group(self, slide: Callable[[Node, Node], Node], x: Any, weight: Any) -> Any:
        pairs = zip(np.split(x, self.groups, -1), np.split(weight, self.groups, -1), strict=True)
        return Array(p.concatenate([slide(part.node, weights.node) for part, weights in pairs], x.ndim - 1))


class Convolution(Sliding):
    """`padding` is "valid", "same", or the pixels to add on both sides of each axis.

    `padding_mode` fills them: "zeros", "circular", "reflect" or "replicate", or one of these for each axis.
    """

    is_base = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = "valid",
        dilation: Any = 1,
        bias: bool = True,
        *,
        groups: int = 1,
        padding_mode: Any = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, bias, groups)
        self.padding_mode = checked_modes("padding_mode", padding_mode, self.axes)
        if self.padding_mode != "zeros" and self.padding == "valid":
            raise ValueError(f'padding_mode={padding_mode!r} has no padding to fill; pass padding="same", or a width')
        if self.padding == "causal" and self.padding_mode not in ("zeros", "replicate", ("zeros",), ("replicate",)):
            raise ValueError(f'padding_mode={padding_mode!r} copies later steps; "causal" takes zeros or replicate')

    def linear(self, x: Any, weight: Any) -> Any:
        margins, is_depthwise = margins_for(x, self.window, self.padding), 1 < self.groups == self.in_channels
        if self.padding_mode != "zeros" or is_depthwise:
            x, margins = padded(x, margins, self.padding_mode), ((0, 0),) * self.axes
        if is_depthwise:  # there is no sum over channels, and so no product of matrices
            x = np.repeat(x, self.out_channels // self.groups, -1) if self.out_channels > self.groups else x
            taps = zip(self.window.taps(x.shape), weight.reshape(-1, self.out_channels), strict=True)
            return functools.reduce(operator.add, (x[p.as_slices(tap)] * weights for tap, weights in taps))
        return self._by_group(lambda part, weights: convolve(part, weights, self.window, margins), x, weight)


class Conv1D(Convolution):
    """From `(batch, length, in_channels)` to `(batch, new length, out_channels)`.

    `padding="causal"` pads only the start, so that no output depends on a later step.
    """

    axes, input_axes, paddings = 1, ("length", "in_channels"), ("valid", "same", "causal")


class Conv2D(Convolution):
    """From `(batch, height, width, in_channels)` to `(batch, new height, new width, out_channels)`."""

    axes, input_axes = 2, ("height", "width", "in_channels")


class Conv3D(Convolution):
    """From `(batch, depth, height, width, in_channels)` to a volume of `out_channels`."""

    axes, input_axes = 3, ("depth", "height", "width", "in_channels")


class TransposedConvolution(Sliding):
    """Each pixel adds the kernel, times its values, to the output, `stride` pixels from its neighbour.

    `padding` crops the output: "same" to length × stride, and a number by that much on both sides.
    `output_padding` then adds to the end of each axis.
    """

    is_base = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = "valid",
        dilation: Any = 1,
        bias: bool = True,
        *,
        groups: int = 1,
        output_padding: Any = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, bias, groups)
        self.output_padding = whole_numbers("output_padding", output_padding, self.axes, least=0)
        if any(map(operator.ge, self.output_padding, self.stride, strict=True)):
            raise ValueError(f"output_padding must be less than the stride {self.stride}, not {output_padding!r}")
        if self.padding == "same" and any(self.output_padding):
            raise ValueError('padding="same" fixes the output at length × stride; leave out output_padding')

    def linear(self, x: Any, weight: Any) -> Any:
        space = tuple(map(operator.mul, x.shape[1:-1], self.stride, strict=True))
        margins = margins_around(space, self.window, self.padding)
        if self.padding != "same":
            axes = zip(space, self.stride, self.window.span, margins, self.output_padding, strict=True)
            space = tuple(length - stride + span - sum(pair) + extra for length, stride, span, pair, extra in axes)
        if min(*space, *x.shape[1:-1]) < 1:
            raise running().shape_error("inputs large enough that its padding does not crop the whole output", x)
        shape = (len(x), *space, self.out_channels // self.groups)

        def spread(part: Node, weights: Node) -> Node:
            return convolve_to_input(part, p.swap_last_axes(weights), self.window, margins, shape)

        return self._by_group(spread, x, weight)


class ConvTranspose1D(TransposedConvolution):
    """From `(batch, length, in_channels)` to a longer sequence of `out_channels`."""

    axes, input_axes = 1, Conv1D.input_axes


class ConvTranspose2D(TransposedConvolution):
    """From `(batch, height, width, in_channels)` to a larger image of `out_channels`."""

    axes, input_axes = 2, Conv2D.input_axes


class ConvTranspose3D(TransposedConvolution):
    """From `(batch, depth, height, width, in_channels)` to a larger volume of `out_channels`."""

    axes, input_axes = 3, Conv3D.input_axes
