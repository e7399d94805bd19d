"""Dropout whose masks are those of one process at any rank count."""

from typing import Any

from ..core.arguments import real_number
from ..core.context import context
from ..core.layer import Layer


class Dropout(Layer):
    """In training, zero each value with probability `rate` and divide the rest by `1 - rate`."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = real_number("rate", rate, least=0, below=1)

    def compute(self, x: Any) -> Any:
        if not context().training:
            return x
        return x * ((context().random(x.shape) >= self.rate) * (1 / (1 - self.rate)))
