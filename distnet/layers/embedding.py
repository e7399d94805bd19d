"""Learned vectors for categories."""

from typing import Any

import numpy as np

from ..core.arguments import whole_number
from ..core.context import Backward, Context
from ..core.layer import Layer, Shapes
from ..kernels.elementwise import assign
from ..kernels.lookup import add_rows, take_rows
from ..kernels.runtime.tape import empty, host


class Embedding(Layer):
    """y = weight[ids], from whole numbers `(batch, ...)` to `(batch, ..., size)`."""

    takes_ids = True

    def __init__(self, categories: int, size: int) -> None:
        self.categories = whole_number("categories", categories)
        self.size = whole_number("size", size)

    def parameter_shapes(self) -> Shapes:
        return {"weight": (self.categories, self.size)}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": random.standard_normal((self.categories, self.size), np.float32)}

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        weight, count, name = self.own_parameters["weight"], self.categories, repr(self)
        ids, y = empty(x.shape, np.int64), empty((*x.shape, self.size), context.dtype)

        def check_ids() -> None:
            is_whole = x.dtype.kind != "f" or (x == np.floor(x)).all()
            if x.size and not (is_whole and x.min() >= 0 and x.max() < count):
                wrong = x[(x < 0) | (x >= count) | (x != np.floor(x))][0]
                raise ValueError(f"{name} takes whole numbers from 0 to {count - 1}, but got {wrong}")
            ids[...] = x

        def backward(gradient: np.ndarray) -> None:
            context.write_gradient(weight, lambda out: add_rows(assign(out, 0.0), ids, gradient))

        host(check_ids)
        take_rows(context.value(weight), ids, y)
        return y, backward
