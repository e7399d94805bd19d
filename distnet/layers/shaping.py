"""Layers that give each sample another shape."""

import math
from typing import Any

from ..core.arguments import whole_number
from ..core.layer import Layer
from ..core.tracing import running


class Flatten(Layer):
    """Each sample as one row, with the last axis changing fastest."""

    keeps_input_type, keeps_range = True, ("sigmoid",)

    def compute(self, x: Any) -> Any:
        return x.reshape(len(x), math.prod(x.shape[1:]))


class Reshape(Layer):
    """Each sample in `shape`, which leaves out the batch axis. One size may be -1."""

    keeps_input_type, keeps_range = True, ("sigmoid",)

    def __init__(self, shape: Any, *more: int) -> None:
        sizes = (*shape, *more) if isinstance(shape, tuple | list) else (shape, *more)
        self.shape = tuple(whole_number("each size in shape", size, least=-1) for size in sizes)
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ValueError(f"shape must hold positive sizes and at most one -1, not {self.shape}")

    def compute(self, x: Any) -> Any:
        size, known = math.prod(x.shape[1:]), abs(math.prod(self.shape))
        shape = tuple(size // known if length == -1 else length for length in self.shape)
        if math.prod(shape) != size:
            raise running().shape_error(f"samples that fill shape {self.shape}", x)
        return x.reshape(len(x), *shape)
