"""What the layers over `(batch, length, channels)` share: a padding mask, a further input, and positions."""

from typing import Any, ClassVar

import numpy as np

from ..core.arguments import real_number, whole_number
from ..core.arrays import Batch, members
from ..core.layer import Layer, Shapes
from ..core.tracing import in_model_type, running
from ..tensor import primitives as p
from ..tensor.array import Array


class SequenceLayer(Layer):
    """Takes a sequence, or a tuple of it and either or both of a companion, of three axes, and a mask, of two.

    The mask is true, or 1, at the steps that are real, and false, or 0, at padding.
    """

    is_base = True
    companion: ClassVar[str | None] = None  # what it is, in words

    def prepare(self, x: Batch) -> Batch:
        first, *others = members(x)
        self._check_shape(first)
        allowed = ([], [2], [3], [2, 3]) if self.companion else ([], [2])
        if sorted(each.ndim for each in others) not in allowed or any(len(each) != len(first) for each in others):
            companion = f" or {self.companion}, or both" if self.companion else ""
            raise running().shape_error(f"a sequence, alone or with a mask (batch, length){companion}", x)
        if not first.shape[1]:
            raise running().shape_error("sequences of at least one step", x)
        prepared = tuple(self._as_mask(each) if each.ndim == 2 else in_model_type(each) for each in (first, *others))
        return prepared if others else prepared[0]

    def _as_mask(self, x: Any) -> Any:
        if x.dtype.kind == "b":
            return x
        message = f"{type(self).__name__} takes a mask of 1 at real steps and 0 at padding, but got {{}}"
        return Array(p.checked(x.node, ((x != 0) & (x != 1)).node, ValueError, message)) != 0

    def unpacked(self, x: Batch) -> tuple[Any, Any, Any]:
        """The sequence, the companion and the mask, with None for what is not given."""
        first, *others = members(x)
        by_axes = {each.ndim: each for each in others}
        return first, by_axes.get(3), by_axes.get(2)


def without_padding(x: Any, mask: Any) -> Any:
    """Zeros for whatever the padding holds, such as NaN."""
    if mask is None:
        return x
    if mask.shape != x.shape[:2]:
        raise running().shape_error(f"a mask with one value for each of the {x.shape[1]} steps", mask)
    return np.where(mask[..., None], x, 0)


def _waves(length: int, size: int, period: float, dtype: np.dtype) -> np.ndarray:
    angles = np.arange(length)[:, None] * period ** (-np.arange(0, size, 2) / size)
    return np.stack([np.sin(angles), np.cos(angles)], -1).astype(dtype)


def waves(x: Any, period: float) -> Any:
    """The sine and cosine of `t / period ** (2 * i / size)` at `[t, i]`, for `x` of shape `(..., length, size)`."""
    return Array(p.table(_waves, *x.shape[-2:], period, x.dtype))


class SinusoidalPositions(Layer):
    """Add sin(t / period^(2i / size)) to channel 2i of step t, and the cosine to the next. It takes any length."""

    input_axes = ("length", "channels")

    def __init__(self, period: float = 10_000.0) -> None:
        self.period = real_number("period", period, above=0)

    def compute(self, x: Any) -> Any:
        return x + waves(x, self.period).reshape(x.shape[1], -1)[:, : x.shape[2]]


class LearnedPositions(Layer):
    """Add `weight[t]` to step t of `(batch, length, size)`, for lengths up to `longest`."""

    input_axes = ("length", "size")

    def __init__(self, longest: int, size: int) -> None:
        self.longest = whole_number("longest", longest)
        self.size = whole_number("size", size)

    def parameter_shapes(self) -> Shapes:
        return {"weight": (self.longest, self.size)}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": 0.02 * random.standard_normal((self.longest, self.size), np.float32)}

    def compute(self, x: Any) -> Any:
        if x.shape[1] > self.longest:
            raise running().shape_error(f"sequences of at most {self.longest} steps", x)
        return x + self.parameters["weight"][: x.shape[1]]
