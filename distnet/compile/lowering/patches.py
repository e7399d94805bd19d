"""Views of real images `(batch, *space, channels)`."""

import math

import numpy as np

from ...kernels.offsets import strided
from ...tensor.graph import Shape
from ...tensor.windows import Margins, Window


def patches(x: np.ndarray, window: Window, places: Shape | None = None, start: Shape = ()) -> np.ndarray:
    """A view `(batch, *places, *size, channels)` of contiguous `x`."""
    places = places or window.places(x.shape[1:-1])
    pitch = [math.prod(x.shape[axis + 1 :]) * x.itemsize for axis in range(x.ndim)]
    steps = (window.stride, window.dilation)
    moves = [byte * step for each in steps for byte, step in zip(pitch[1:], each, strict=False)]
    offset = sum(byte * first for byte, first in zip(pitch[1:], start, strict=False))
    return strided(x, (len(x), *places, *window.size, x.shape[-1]), (pitch[0], *moves, pitch[-1]), offset)


def inside(x: np.ndarray, margins: Margins) -> np.ndarray:
    kept = (slice(before, length - after) for length, (before, after) in zip(x.shape[1:], margins, strict=False))
    return x[(slice(None), *kept)]
