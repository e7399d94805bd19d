"""The fully connected layer."""

from typing import Any

import numpy as np

from ..core.arguments import flag, whole_number
from ..core.context import Backward, Context
from ..kernels.product import product
from .affine import Affine


class Dense(Affine):
    """y = x @ weight + bias, from `(batch, ..., inputs)` to `(batch, ..., outputs)`."""

    input_axes = ("...", "inputs")

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        self.inputs = whole_number("inputs", inputs)
        self.outputs = whole_number("outputs", outputs)
        self.bias = flag("bias", bias)

    def weight_shape(self) -> tuple[int, ...]:
        return self.inputs, self.outputs

    def linear(self, x: np.ndarray, context: Context, **finish: Any) -> tuple[np.ndarray, Backward]:
        parameter, operand = self.own_parameters["weight"], context.operand
        weight = context.value(parameter)

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            rows, gradient_rows = x.reshape(-1, self.inputs), gradient.reshape(-1, self.outputs)
            context.write_gradient(parameter, lambda out: product(operand(rows, 0).T, operand(gradient_rows, 0), out))
            return None if context.is_constant(x) else product(operand(gradient, -1), operand(weight, 1).T)

        return product(operand(x, -1), operand(weight, 0), **finish), backward
