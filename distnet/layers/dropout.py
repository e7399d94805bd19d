"""Dropout whose masks are those of one process at any rank count."""

from typing import Any

from ..core.arguments import real_number
from ..core.context import context
from ..core.layer import Layer


def dropped(x: Any, rate: float) -> Any:
    return _masked(x, rate) if rate else x


def _masked(x: Any, rate: float) -> Any:
    return x * ((context().random(x.shape) >= rate) * (1 / (1 - rate))) if context().training else x


class Dropout(Layer):
    """In training, zero each value with probability `rate` and divide the rest by `1 - rate`."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = real_number("rate", rate, least=0, below=1)

    def compute(self, x: Any) -> Any:
        return _masked(x, self.rate)  # at a rate of 0 too, so that a change of rate shifts no other layer's masks
