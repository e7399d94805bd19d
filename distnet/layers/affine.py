"""What dense and convolution layers share: weights, a bias, and the layers fused into them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.context import Backward, Context
from ..core.layer import Layer, Shapes
from ..kernels.elementwise import Summed, identity, sum_columns
from ..kernels.runtime.tape import empty
from .activations import Activation


def as_rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[-1])


class Affine(Layer):
    """y = linear(x, weight) + bias. A subclass writes `linear`."""

    bias: bool

    def weight_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def linear(
        self, x: np.ndarray, context: Context, **finish: Any
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray | None]]:
        """The product and its backward. `finish` goes to the kernel: the bias and an activation."""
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
        return {"weight": (random.random(shape, np.float32) - 0.5) * (2 * math.sqrt(6 / fan))}

    def trace(
        self, x: np.ndarray, context: Context, activation: Activation | None = None, pool: Any = None
    ) -> tuple[np.ndarray, Backward]:
        """A following activation runs inside the product. Its gradient needs only what a max pool kept."""
        bias = self.own_parameters.get("bias")
        finish: dict[str, Any] = {"activation": activation.function, "slope": activation.slope} if activation else {}
        y, linear_backward = self.linear(x, context, bias=None if bias is None else context.value(bias), **finish)
        y = context.thinned(y, activation.density) if activation else y
        y, unpool = context.call_sibling(pool[0], pool[1], y) if pool else (y, None)
        activated = y if activation else None

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            if activation and activated is not None:
                inner = empty(gradient.shape, gradient.dtype)
                sums = sum_columns(activation.gradient, gradient, activated, activation.slope, outputs=(inner,))
                gradient = context.thinned(inner, activation.density)
            elif bias is not None:
                sums = sum_columns(identity, gradient)
            if bias is not None:
                context.add_gradient(bias, Summed(sums.terms[:, 0]))
            return linear_backward(unpool(gradient) if unpool else gradient)

        return y, backward
