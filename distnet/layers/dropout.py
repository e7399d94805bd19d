"""Dropout whose masks are those of one process at any rank count."""

from typing import Any

import numpy as np

from ..core.arguments import real_number
from ..core.context import Backward, Context
from ..core.layer import Layer
from ..kernels.elementwise import formula
from ..kernels.vectors import where


@formula
def _drop(x: Any, uniform: Any, rate: Any) -> Any:
    return x * where(uniform < rate, 0, (1 / (1 - rate)).astype(x.dtype))


class Dropout(Layer):
    """In training, zero each value with probability `rate` and divide the rest by `1 - rate`."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = real_number("rate", rate, least=0, below=1)

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        if not context.training:
            return x, lambda gradient: gradient
        mask = context.randomized(_drop, self.rate)  # drawn again for the gradient, never stored
        return context.thinned(mask(x), context.density(x) * (1 - self.rate)), mask
