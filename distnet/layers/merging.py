"""Layers that join the branches of a graph. They take a tuple of arrays."""

import functools
import operator
from typing import Any

import numpy as np

from ..core.arguments import whole_number
from ..core.layer import Layer
from ..core.tracing import running

type Arrays = tuple[Any, ...]


def stretchable(x: Arrays) -> Arrays:
    """An axis of size 1 stretches, as a gate of shape (batch, 1, 1, channels) needs. None is added."""
    sizes = zip(*(array.shape for array in x), strict=False)
    if len(x) < 2 or len({array.ndim for array in x}) > 1 or any(len(set(axis) - {1}) > 1 for axis in sizes):
        raise running().shape_error("two or more arrays of one shape, or with axes of size 1", x)
    return x


class Add(Layer):
    """The sum of its inputs."""

    takes_several = True

    def compute(self, x: Arrays) -> Any:
        return functools.reduce(operator.add, stretchable(x))


class Multiply(Layer):
    """The product of its inputs, element by element."""

    takes_several = True

    def compute(self, x: Arrays) -> Any:
        return functools.reduce(operator.mul, stretchable(x))


class Concatenate(Layer):
    """Its inputs side by side along `axis`, which cannot be the batch axis."""

    takes_several, keeps_input_type, keeps_range = True, True, ("sigmoid",)

    def __init__(self, axis: int = -1) -> None:
        self.axis = whole_number("axis", axis, least=-32)
        if axis == 0:
            raise ValueError("axis 0 is the batch axis; Concatenate joins along another, such as -1")

    def compute(self, x: Arrays) -> Any:
        axis = self.axis + x[0].ndim * (self.axis < 0)
        others = {(array.ndim, *array.shape[:axis], *array.shape[axis + 1 :]) for array in x}
        if not 0 < axis < x[0].ndim or len(others) > 1:
            raise running().shape_error(f"arrays that differ only along axis {self.axis}, after the batch axis", x)
        return np.concatenate([each if each.dtype.kind == "f" else each.astype(float) for each in x], axis)
