"""What dense and convolution layers share: weights, and a bias."""

import math
from typing import Any

import numpy as np

from ..core.layer import Layer, Shapes
from .activations import Activation


def uniform_weights(random: np.random.Generator, shape: tuple[int, ...], fan: float) -> np.ndarray:
    """Of variance 2 / fan."""
    return (random.random(shape, np.float32) - 0.5) * (2 * math.sqrt(6 / fan))


class Affine(Layer):
    """y = linear(x, weight) + bias. A subclass writes `linear`."""

    is_base = True
    bias: bool

    def weight_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def linear(self, x: Any, weight: Any) -> Any:
        raise NotImplementedError

    def parameter_shapes(self) -> Shapes:
        shape = self.weight_shape()
        return {"weight": shape, "bias": shape[-1:]} if self.bias else {"weight": shape}

    def precedes(self, follower: Any) -> None:
        vars(self)["_feeds_rectifier"] = isinstance(follower, Activation) and follower.is_rectifier

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        """He's uniform weights before a rectifier, and Glorot's elsewhere."""
        *window, inputs, outputs = shape = self.weight_shape()
        fan = math.prod(window) * (inputs if vars(self).get("_feeds_rectifier") else inputs + outputs)
        return {"weight": uniform_weights(random, shape, fan)}

    def compute(self, x: Any) -> Any:
        parameters = self.parameters
        y = self.linear(x, parameters["weight"])
        return y + parameters["bias"] if self.bias else y
