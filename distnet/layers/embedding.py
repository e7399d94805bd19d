"""Learned vectors for categories."""

from typing import Any

import numpy as np

from ..core.arguments import whole_number
from ..core.layer import Layer, Shapes
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.graph import INT


def checked_ids(x: Any, least: int, limit: int, wanted: str) -> Any:
    """`x` as whole numbers, from `least` and below `limit`."""
    is_wrong = (x < least) | (x >= limit)
    is_wrong = is_wrong | (x != np.floor(x)) if x.dtype.kind == "f" else is_wrong
    return Array(p.cast(p.checked(x.node, is_wrong.node, ValueError, f"{wanted}, but got {{}}"), INT))


class Embedding(Layer):
    """y = weight[ids], from whole numbers `(batch, ...)` to `(batch, ..., size)`."""

    keeps_input_type = looks_up_ids = True

    def __init__(self, categories: int, size: int) -> None:
        self.categories = whole_number("categories", categories)
        self.size = whole_number("size", size)

    def parameter_shapes(self) -> Shapes:
        return {"weight": (self.categories, self.size)}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": random.standard_normal((self.categories, self.size), np.float32)}

    def compute(self, x: Any) -> Any:
        ids = checked_ids(x, 0, self.categories, f"{self!r} takes whole numbers from 0 to {self.categories - 1}").node
        table: Any = self.parameters["weight"][None]
        return Array(p.gather(table.node, p.reshape(ids, (1, x.size)))).reshape(*x.shape, self.size)
