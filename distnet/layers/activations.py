"""Functions without parameters that keep their input's shape."""

from typing import Any, ClassVar

import numpy as np

from ..core.arguments import real_number
from ..core.context import Backward, Context
from ..core.layer import Layer
from ..kernels import activations, functions
from ..kernels.elementwise import apply, formula
from ..kernels.softmax import softmax, softmax_gradient
from ..kernels.vectors import where


class Identity(Layer):
    """y = x"""

    takes_anything = True

    def trace(self, x: Any, context: Context) -> tuple[Any, Backward]:
        return x, lambda output_gradient: output_gradient


class Activation(Layer):
    """`function(x, slope)`, with the chain rule `gradient(dy, y, slope)`, or `gradient(dy, x, slope)`."""

    function: ClassVar[Any]
    gradient: ClassVar[Any]
    is_rectifier: ClassVar[bool] = True  # passes about half its input's variance
    density: ClassVar[float] = 1.0  # the share of outputs, and of gradients, that are likely not zero
    slope = 0.0

    @property
    def is_fusable(self) -> bool:
        """Whether the gradient follows from the output, so that the input need not be kept."""
        return self.function in activations.FUSABLE

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        y = context.thinned(apply(self.function, x, self.slope), self.density)
        kept = y if self.is_fusable else x
        return y, lambda gradient: context.thinned(apply(self.gradient, gradient, kept, self.slope), self.density)


class ReLU(Activation):
    """y = max(x, 0)"""

    function = staticmethod(activations.relu)
    density = 0.5

    @staticmethod
    @formula
    def gradient(dy: Any, y: Any, slope: Any) -> Any:
        return where(y > 0, dy, dy * slope)


class LeakyReLU(Activation):
    """y = x where x > 0, and `slope * x` elsewhere."""

    function = staticmethod(activations.leaky_relu)
    gradient = staticmethod(ReLU.gradient)

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = real_number("slope", slope, least=0)


class Tanh(Activation):
    """y = tanh(x)"""

    function = staticmethod(activations.tanh)
    is_rectifier = False

    @staticmethod
    @formula
    def gradient(dy: Any, y: Any, _slope: Any) -> Any:
        return dy * (1 - y * y)


class Sigmoid(Activation):
    """y = 1 / (1 + exp(-x))"""

    function = staticmethod(activations.sigmoid)
    is_rectifier = False

    def without_final(self, normalization: str) -> Layer | None:
        return Identity() if self.is_built_in and normalization == "sigmoid" else None

    @staticmethod
    @formula
    def gradient(dy: Any, y: Any, _slope: Any) -> Any:
        return dy * y * (1 - y)


class GELU(Activation):
    """y = x Φ(x), with the exact normal distribution Φ."""

    @staticmethod
    @formula
    def function(x: Any, _slope: Any) -> Any:
        return x * functions.normal_distribution(x)[0]

    @staticmethod
    @formula
    def gradient(dy: Any, x: Any, _slope: Any) -> Any:
        cumulative, density = functions.normal_distribution(x)
        return dy * (cumulative + x * density)


class SiLU(Activation):
    """y = x sigmoid(x)"""

    @staticmethod
    @formula
    def function(x: Any, _slope: Any) -> Any:
        return x * functions.sigmoid(x)

    @staticmethod
    @formula
    def gradient(dy: Any, x: Any, _slope: Any) -> Any:
        gate = functions.sigmoid(x)
        return dy * gate * (1 + x * (1 - gate))


class Softplus(Activation):
    """y = log(1 + exp(x))"""

    @staticmethod
    @formula
    def function(x: Any, _slope: Any) -> Any:
        return functions.softplus(x)

    @staticmethod
    @formula
    def gradient(dy: Any, x: Any, _slope: Any) -> Any:
        return dy * functions.sigmoid(x)


class Softmax(Layer):
    """y = exp(x) / sum(exp(x)), over the last axis."""

    input_axes = ("...", "classes")

    def without_final(self, normalization: str) -> Layer | None:
        return Identity() if self.is_built_in and normalization == "softmax" else None

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        y = softmax(x)
        return y, lambda output_gradient: softmax_gradient(y, output_gradient)
