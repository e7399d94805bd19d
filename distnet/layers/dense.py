"""The fully connected layer."""

from typing import Any

from ..core.arguments import flag, whole_number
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

    def linear(self, x: Any, weight: Any) -> Any:
        return x @ weight
