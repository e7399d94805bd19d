"""Layers that give each sample another shape."""

import math
from typing import Any

import numpy as np

from ..core.arguments import whole_number
from ..core.context import Backward, Context
from ..core.layer import Layer


def _reshaped(x: np.ndarray, sample_shape: tuple[int, ...]) -> tuple[np.ndarray, Backward]:
    shape = x.shape
    return x.reshape(len(x), *sample_shape), lambda gradient: gradient.reshape(shape)


class Flatten(Layer):
    """Each sample as one row, with the last axis changing fastest."""

    takes_ids = True

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        return _reshaped(x, (math.prod(x.shape[1:]),))


class Reshape(Layer):
    """Each sample in `shape`, which leaves out the batch axis. One size may be -1."""

    takes_ids = True

    def __init__(self, shape: Any, *more: int) -> None:
        sizes = (*shape, *more) if isinstance(shape, tuple | list) else (shape, *more)
        self.shape = tuple(whole_number("each size in shape", size, least=-1) for size in sizes)
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ValueError(f"shape must hold positive sizes and at most one -1, not {self.shape}")

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        size, known = math.prod(x.shape[1:]), abs(math.prod(self.shape))
        shape = tuple(size // known if length == -1 else length for length in self.shape)
        if math.prod(shape) != size:
            raise context.shape_error(self, f"samples that fill shape {self.shape}", x)
        return _reshaped(x, shape)
