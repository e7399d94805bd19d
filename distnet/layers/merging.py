"""Layers that join the branches of a graph. They take a tuple of arrays."""

import functools
import itertools
import math

import numpy as np

from ..core.arguments import whole_number
from ..core.context import Backward, Context
from ..core.layer import Layer
from ..kernels import pooling
from ..kernels.elementwise import add, apply, assign, converted, multiply
from ..kernels.runtime.tape import empty

Arrays = tuple[np.ndarray, ...]


def _check_broadcast(layer: Layer, x: Arrays, context: Context) -> None:
    """An axis of size 1 stretches, as a gate of shape (batch, 1, 1, channels) needs. None is added."""
    sizes = zip(*(array.shape for array in x), strict=False)
    if len(x) < 2 or len({array.ndim for array in x}) > 1 or any(len(set(axis) - {1}) > 1 for axis in sizes):
        raise context.shape_error(layer, "two or more arrays of one shape, or with axes of size 1", x)


def _sum_to(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(shape):
        if size != gradient.shape[axis]:
            before, after = gradient.shape[:axis], gradient.shape[axis + 1 :]
            windows = gradient.reshape(math.prod(before), 1, gradient.shape[axis], math.prod(after))
            gradient = pooling.summed(windows, 1.0).reshape(*before, 1, *after)
    return gradient


class Add(Layer):
    """The sum of its inputs."""

    takes_several = True

    def trace(self, x: Arrays, context: Context) -> tuple[np.ndarray, Backward]:
        _check_broadcast(self, x, context)
        shapes = [array.shape for array in x]
        total = functools.reduce(functools.partial(apply, add), x)
        return total, lambda gradient: tuple(_sum_to(gradient, shape) for shape in shapes)


class Multiply(Layer):
    """The product of its inputs, element by element."""

    takes_several = True

    def trace(self, x: Arrays, context: Context) -> tuple[np.ndarray, Backward]:
        _check_broadcast(self, x, context)
        product = functools.partial(functools.reduce, functools.partial(apply, multiply))

        def backward(gradient: np.ndarray) -> Arrays:
            return tuple(_sum_to(product((gradient, *x[:i], *x[i + 1 :])), x[i].shape) for i in range(len(x)))

        return product(x), backward


class Concatenate(Layer):
    """Its inputs side by side along `axis`, which cannot be the batch axis."""

    takes_several = True

    def __init__(self, axis: int = -1) -> None:
        self.axis = whole_number("axis", axis, least=-32)
        if axis == 0:
            raise ValueError("axis 0 is the batch axis; Concatenate joins along another, such as -1")

    def trace(self, x: Arrays, context: Context) -> tuple[np.ndarray, Backward]:
        axis = self.axis + x[0].ndim * (self.axis < 0)
        others = {(array.ndim, *array.shape[:axis], *array.shape[axis + 1 :]) for array in x}
        if not 0 < axis < x[0].ndim or len(others) > 1:
            raise context.shape_error(self, f"arrays that differ only along axis {self.axis}, after the batch axis", x)
        edges = [0, *itertools.accumulate(array.shape[axis] for array in x)]
        parts = [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(edges)]
        y = empty((*x[0].shape[:axis], edges[-1], *x[0].shape[axis + 1 :]), context.dtype)
        for part, array in zip(parts, x, strict=True):
            assign(y[part], array)
        return y, lambda gradient: tuple(converted(gradient[part], gradient.dtype) for part in parts)
