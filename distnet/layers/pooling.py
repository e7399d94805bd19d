"""Layers that shrink or enlarge images, with channels last."""

import math
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import whole_numbers
from ..core.context import Backward, Context
from ..core.layer import Layer
from ..kernels import pooling
from ..kernels.elementwise import assign
from ..kernels.runtime.tape import empty
from .windows import Windows, checked_padding, crop, pad


class Pool(Layer):
    """Windows of `size`, `stride` apart (by default, side by side). Pixels left over are dropped."""

    axes: ClassVar[int]
    takes_largest: ClassVar[bool]

    def __init__(self, size: Any = 2, stride: Any = None, padding: Any = "valid") -> None:
        self.size = whole_numbers("size", size, self.axes)
        self.stride = self.size if stride is None else whole_numbers("stride", stride, self.axes)
        self.padding = checked_padding(padding, self.axes)
        if not isinstance(self.padding, str) and any(2 * p > s for p, s in zip(self.padding, self.size, strict=True)):
            raise ValueError(f"padding must be at most half the size {self.size}, not {padding!r}")

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        windows = Windows(self.size, self.stride, (1,) * self.axes)
        margins = windows.margins(self.padding, x.shape[1:-1])
        if not windows.fit(x.shape[1:-1], margins):
            raise context.shape_error(self, f"inputs of at least {self.size} with their padding", x)
        padded = pad(x, margins, -math.inf if self.takes_largest else 0.0)
        shape, scale = padded.shape, 1.0 if self.takes_largest else 1 / math.prod(self.size)
        if self.takes_largest:
            y, winners = pooling.largest(windows.of(padded), with_winners=context.differentiates)
        else:
            y, winners = pooling.summed(windows.of(padded), scale), None

        def backward(gradient: np.ndarray) -> np.ndarray:
            result = empty(shape, gradient.dtype)
            targets = windows.of(result)
            overlaps = any(stride < size for stride, size in zip(self.stride, self.size, strict=True))
            if overlaps or targets.size != result.size:
                assign(result, 0.0)
            pooling.spread(targets, gradient, scale, winners, accumulate=overlaps)
            winners_share = context.density(gradient) / math.prod(self.stride)
            return context.thinned(crop(result, margins), winners_share if self.takes_largest else 1)

        return y, backward


class MaxPool1D(Pool):
    """The largest value of each window of `(batch, length, channels)`."""

    axes, takes_largest, input_axes = 1, True, ("length", "channels")


class MaxPool2D(Pool):
    """The largest value of each window of `(batch, height, width, channels)`."""

    axes, takes_largest, input_axes = 2, True, ("height", "width", "channels")


class AveragePool1D(Pool):
    """The mean of each window of `(batch, length, channels)`. Padding counts, as zeros."""

    axes, takes_largest, input_axes = 1, False, ("length", "channels")


class AveragePool2D(Pool):
    """The mean of each window of `(batch, height, width, channels)`. Padding counts, as zeros."""

    axes, takes_largest, input_axes = 2, False, ("height", "width", "channels")


class GlobalAveragePool(Layer):
    """The mean over all axes between the first and the last: to `(batch, channels)`."""

    input_axes = ("...", "length", "channels")

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        shape, pixels = x.shape, math.prod(x.shape[1:-1])
        one_window = (len(x), 1, pixels, x.shape[-1])

        def backward(gradient: np.ndarray) -> np.ndarray:
            result = empty(shape, gradient.dtype)
            pooling.spread(result.reshape(one_window), gradient, 1 / pixels, None, accumulate=False)
            return result

        return pooling.summed(x.reshape(one_window), 1 / pixels).reshape(len(x), x.shape[-1]), backward


class Upsample2D(Layer):
    """Repeat each pixel of `(batch, height, width, channels)` `size` times along both axes."""

    input_axes = ("height", "width", "channels")

    def __init__(self, size: Any = 2) -> None:
        self.size = whole_numbers("size", size, 2)

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        rows, height, width, channels = x.shape
        blocks = Windows(self.size, self.size, (1, 1))
        y = empty((rows, height * self.size[0], width * self.size[1], channels), x.dtype)
        pooling.spread(blocks.of(y), x, 1.0, None, accumulate=False)
        return y, lambda gradient: pooling.summed(blocks.of(gradient), 1.0)
