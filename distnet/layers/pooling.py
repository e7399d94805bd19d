"""Layers that shrink or enlarge images, with channels last."""

import math
from typing import Any, ClassVar

from ..core.arguments import whole_numbers
from ..core.layer import Layer
from ..tensor import windows
from ..tensor.array import Array
from ..tensor.windows import Window
from .padding import checked_padding, margins_for


class Pool(Layer):
    """Windows of `size`, `stride` apart (by default, side by side). Pixels left over are dropped."""

    is_base = True
    axes: ClassVar[int]
    takes_largest: ClassVar[bool]
    keeps_range = ("sigmoid",)

    def __init__(self, size: Any = 2, stride: Any = None, padding: Any = "valid") -> None:
        self.size = whole_numbers("size", size, self.axes)
        self.stride = self.size if stride is None else whole_numbers("stride", stride, self.axes)
        self.padding = checked_padding(padding, self.axes)
        if not isinstance(self.padding, str) and any(2 * p > s for p, s in zip(self.padding, self.size, strict=True)):
            raise ValueError(f"padding must be at most half the size {self.size}, not {padding!r}")

    def compute(self, x: Any) -> Any:
        window = Window(self.size, self.stride, (1,) * self.axes)
        padded = windows.pad(x.node, margins_for(x, window, self.padding), -math.inf if self.takes_largest else 0)
        if self.takes_largest:
            return Array(windows.window_max(padded, window))
        return Array(windows.window_sum(padded, window, 1 / math.prod(self.size)))


class MaxPool1D(Pool):
    """The largest value of each window of `(batch, length, channels)`."""

    axes, takes_largest, input_axes = 1, True, ("length", "channels")


class MaxPool2D(Pool):
    """The largest value of each window of `(batch, height, width, channels)`."""

    axes, takes_largest, input_axes = 2, True, ("height", "width", "channels")


class MaxPool3D(Pool):
    """The largest value of each window of `(batch, depth, height, width, channels)`."""

    axes, takes_largest, input_axes = 3, True, ("depth", "height", "width", "channels")


class AveragePool1D(Pool):
    """The mean of each window of `(batch, length, channels)`. Padding counts, as zeros."""

    axes, takes_largest, input_axes = 1, False, ("length", "channels")


class AveragePool2D(Pool):
    """The mean of each window of `(batch, height, width, channels)`. Padding counts, as zeros."""

    axes, takes_largest, input_axes = 2, False, ("height", "width", "channels")


class AveragePool3D(Pool):
    """The mean of each window of `(batch, depth, height, width, channels)`. Padding counts, as zeros."""

    axes, takes_largest, input_axes = 3, False, ("depth", "height", "width", "channels")


class GlobalAveragePool(Layer):
    """The mean over all axes between the first and the last: to `(batch, channels)`."""

    input_axes, keeps_range = ("...", "length", "channels"), ("sigmoid", "softmax")

    def compute(self, x: Any) -> Any:
        return x.mean(tuple(range(1, x.ndim - 1)))


class Upsample(Layer):
    is_base, keeps_range = True, ("sigmoid", "softmax")
    axes: ClassVar[int]

    def __init__(self, size: Any = 2) -> None:
        self.size = whole_numbers("size", size, self.axes)

    def compute(self, x: Any) -> Any:
        space = (length * factor for length, factor in zip(x.shape[1:-1], self.size, strict=True))
        blocks = Window(self.size, self.size, (1,) * len(self.size))
        return Array(windows.spread(x.node, blocks, 1.0, (len(x), *space, x.shape[-1])))


class Upsample1D(Upsample):
    """Repeat each step of `(batch, length, channels)` `size` times."""

    axes, input_axes = 1, ("length", "channels")


class Upsample2D(Upsample):
    """Repeat each pixel of `(batch, height, width, channels)` `size` times along both axes."""

    axes, input_axes = 2, ("height", "width", "channels")


class Upsample3D(Upsample):
    """Repeat each voxel of `(batch, depth, height, width, channels)` `size` times along all three axes."""

    axes, input_axes = 3, ("depth", "height", "width", "channels")
