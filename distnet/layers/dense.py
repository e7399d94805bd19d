"""The fully connected layer."""

from typing import Any

import numpy as np

from ..core.arguments import flag, whole_number
from ..core.context import Backward, Context
from ..kernels.product import product
from ..kernels.runtime.tape import empty
from ..kernels.sparse import sparse_product
from .affine import Affine, as_rows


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

        def weight_gradient(x: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
            if context.skips_zeros(x, *out.shape):
                sparse_product(as_rows(x).T, as_rows(gradient), out)
            elif context.skips_zeros(gradient, out.shape[1], len(out), rival=0.8):  # it writes transposed
                sparse_product(as_rows(gradient).T, as_rows(x), out.T)
            else:
                product(operand(as_rows(x), 0).T, operand(as_rows(gradient), 0), out)

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            context.write_outer_product(parameter, x, gradient, weight_gradient)
            return None if context.is_constant(x) else _times(gradient, weight, 1, context)

        return _times(x, weight, 0, context, **finish), backward


def _times(x: np.ndarray, weight: np.ndarray, summed_axis: int, context: Context, **finish: Any) -> np.ndarray:
    """`x @ weight`, or `x @ weight.T`."""
    out = empty((*x.shape[:-1], weight.shape[1 - summed_axis]), x.dtype)
    if context.skips_zeros(x, *as_rows(out).shape):
        sparse_product(as_rows(x), np.moveaxis(weight, summed_axis, 0), as_rows(out), **finish)
    else:
        product(
            context.operand(x, -1), np.moveaxis(context.operand(weight, summed_axis), summed_axis, 0), out, **finish
        )
    return out
