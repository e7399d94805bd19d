"""The geometry of a window that slides over the middle axes of `(batch, *space, channels)`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arguments import choice, whole_numbers
from ..kernels.elementwise import assign, converted
from ..kernels.offsets import strided
from ..kernels.runtime.tape import empty

Sizes = tuple[int, ...]
Margins = tuple[tuple[int, int], ...]


def checked_padding(padding: Any, axes: int) -> str | Sizes:
    if isinstance(padding, str):
        return choice("padding", padding, ("valid", "same"))
    return whole_numbers("padding", padding, axes, least=0)


@dataclass(frozen=True)
class Windows:
    size: Sizes
    stride: Sizes
    dilation: Sizes

    @property
    def span(self) -> Sizes:
        return tuple(step * (size - 1) + 1 for size, step in zip(self.size, self.dilation, strict=True))

    def margins(self, padding: str | Sizes, space: Sizes) -> Margins:
        """Padding before and after each axis. "same" gives ceil(length / stride) places, any odd pixel after."""
        if padding != "same":
            return tuple((margin, margin) for margin in ((0,) * len(space) if isinstance(padding, str) else padding))
        axes = zip(space, self.span, self.stride, strict=True)
        totals = (max(0, (-(-length // stride) - 1) * stride + span - length) for length, span, stride in axes)
        return tuple((total // 2, total - total // 2) for total in totals)

    def fit(self, space: Sizes, margins: Margins) -> bool:
        return all(length + sum(pair) >= span for length, pair, span in zip(space, margins, self.span, strict=True))

    def places(self, space: Sizes) -> Sizes:
        axes = zip(space, self.span, self.stride, strict=True)
        return tuple((length - span) // stride + 1 for length, span, stride in axes)

    def of(self, x: np.ndarray, places: Sizes | None = None, start: Sizes | None = None) -> np.ndarray:
        """A view `(batch, *places, *size, channels)` of contiguous `x`."""
        places = places or self.places(x.shape[1:-1])
        pitch = [math.prod(x.shape[axis + 1 :]) * x.itemsize for axis in range(x.ndim)]
        moves = [
            byte * step for steps in (self.stride, self.dilation) for byte, step in zip(pitch[1:], steps, strict=False)
        ]
        offset = sum(byte * first for byte, first in zip(pitch[1:], start or (), strict=False))
        return strided(x, (len(x), *places, *self.size, x.shape[-1]), (pitch[0], *moves, pitch[-1]), offset)


def interior(x: np.ndarray, margins: Margins) -> np.ndarray:
    inside = (slice(before, length - after) for length, (before, after) in zip(x.shape[1:], margins, strict=False))
    return x[(slice(None), *inside)]


def padded_shape(shape: Sizes, margins: Margins) -> Sizes:
    return (shape[0], *(length + sum(pair) for length, pair in zip(shape[1:], margins, strict=False)), shape[-1])


def pad(x: np.ndarray, margins: Margins, fill: float = 0.0) -> np.ndarray:
    if not any(map(any, margins)):
        return x
    padded = empty(padded_shape(x.shape, margins), x.dtype)
    for axis, (before, after) in enumerate(margins, 1):
        for edge in (slice(before), slice(padded.shape[axis] - after, None)):
            assign(padded[(*[slice(None)] * axis, edge)], fill)
    assign(interior(padded, margins), x)
    return padded


def crop(x: np.ndarray, margins: Margins) -> np.ndarray:
    return converted(interior(x, margins), x.dtype) if any(map(any, margins)) else x
