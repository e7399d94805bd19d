"""Convolution, with channels last."""

from typing import Any, ClassVar

from ..core.arguments import flag, whole_number, whole_numbers
from ..tensor.array import Array
from ..tensor.windows import Window, convolve
from .affine import Affine
from .padding import checked_padding, margins_for


class Convolution(Affine):
    """`weight` has shape `(*kernel_size, in_channels, out_channels)`.

    `padding` is "valid", "same", or the zeros to add on both sides of each axis.
    """

    is_base = True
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

    def linear(self, x: Any, weight: Any) -> Any:
        window = Window(self.kernel_size, self.stride, self.dilation)
        return Array(convolve(x.node, weight.node, window, margins_for(x, window, self.padding)))


class Conv1D(Convolution):
    """From `(batch, length, in_channels)` to `(batch, new length, out_channels)`."""

    axes = 1
    input_axes = ("length", "in_channels")


class Conv2D(Convolution):
    """From `(batch, height, width, in_channels)` to `(batch, new height, new width, out_channels)`."""

    axes = 2
    input_axes = ("height", "width", "in_channels")


class Conv3D(Convolution):
    """From `(batch, depth, height, width, in_channels)` to a volume of `out_channels`."""

    axes = 3
    input_axes = ("depth", "height", "width", "in_channels")
