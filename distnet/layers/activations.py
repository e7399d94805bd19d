"""Functions without parameters that keep their input's shape."""

import math
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import flag, real_number
from ..core.layer import Layer
from ..tensor import special


class Identity(Layer):
    """y = x"""

    takes_anything, keeps_range = True, ("sigmoid", "softmax")

    def compute(self, x: Any) -> Any:
        return x


class Activation(Layer):
    is_base = True
    is_rectifier: ClassVar[bool] = True  # passes about half its input's variance


class ReLU(Activation):
    """y = max(x, 0)"""

    def compute(self, x: Any) -> Any:
        return np.maximum(x, 0)


class LeakyReLU(Activation):
    """y = x where x > 0, and `slope * x` elsewhere."""

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = real_number("slope", slope, least=0)

    def compute(self, x: Any) -> Any:
        return special.leaky_relu(x, self.slope)


class Tanh(Activation):
    """y = tanh(x)"""

    is_rectifier = False

    def compute(self, x: Any) -> Any:
        return np.tanh(x)


class Sigmoid(Activation):
    """y = 1 / (1 + exp(-x))"""

    is_rectifier = False

    def compute(self, x: Any) -> Any:
        return special.sigmoid(x)

    def ends_in(self, normalization: str) -> bool | None:
        return None if super().ends_in(normalization) is None else normalization == "sigmoid"


def gelu(x: Any, approximate: bool) -> Any:
    if approximate:  # (1 + tanh(u)) / 2 = sigmoid(2u)
        return x * special.sigmoid(x * (math.sqrt(8 / math.pi) * (1 + 0.044715 * np.square(x))))
    return x * special.ndtr(x)


class GELU(Activation):
    """y = x Φ(x), with the exact normal distribution Φ or, as in GPT-2, its approximation by tanh."""

    def __init__(self, approximate: bool = False) -> None:
        self.approximate = flag("approximate", approximate)

    def compute(self, x: Any) -> Any:
        return gelu(x, self.approximate)


class SiLU(Activation):
    """y = x sigmoid(x)"""

    def compute(self, x: Any) -> Any:
        return x * special.sigmoid(x)


class Softplus(Activation):
    """y = log(1 + exp(x))"""

    def compute(self, x: Any) -> Any:
        return special.softplus(x)


class Softmax(Layer):
    """y = exp(x) / sum(exp(x)), over the last axis."""

    input_axes = ("...", "classes")

    def compute(self, x: Any) -> Any:
        return special.softmax(x)

    def ends_in(self, normalization: str) -> bool | None:
        return None if super().ends_in(normalization) is None else normalization == "softmax"
