"""Recurrent layers, with PyTorch's arithmetic and order of gates."""

from typing import Any, ClassVar

import numpy as np

from ..core.arguments import flag, whole_number
from ..core.layer import Shapes
from ..core.tracing import running
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.special import sigmoid
from ..tensor.transforms import scan
from .affine import uniform_weights
from .sequences import SequenceLayer, without_padding

type State = tuple[Any, ...]


class Recurrent(SequenceLayer):
    """From `(batch, length, inputs)` to `(batch, length, size)`. It takes `x`, or a tuple with a mask, a state or both.

    `bidirectional` adds a pass from the end, with parameters named "reverse.", and its outputs after the first's.
    With `return_state` the result is `(outputs, state)`. A state is `(batch, vectors, size)`, with each direction's
    vectors in turn, and starts at zero unless given. Padded steps leave it as it is, and give zeros.
    """

    is_base, input_axes, companion = True, ("length", "inputs"), "a state (batch, vectors, size)"
    gates: ClassVar[int]
    vectors: ClassVar[int]  # in the state of one direction; the first is the output

    def __init__(self, inputs: int, size: int, *, bidirectional: bool = False, return_state: bool = False) -> None:
        self.inputs = whole_number("inputs", inputs)
        self.size = whole_number("size", size)
        self.bidirectional = flag("bidirectional", bidirectional)
        self.return_state = flag("return_state", return_state)

    def cell(self, state: State, from_input: Any, prefix: str) -> State:
        raise NotImplementedError

    def cell_shapes(self) -> Shapes:
        width = self.gates * self.size
        return {"weight": (self.inputs, width), "recurrent": (self.size, width), "bias": (width,)}

    def _prefixes(self) -> tuple[str, ...]:
        return ("", "reverse.") if self.bidirectional else ("",)

    def parameter_shapes(self) -> Shapes:
        return {prefix + name: shape for prefix in self._prefixes() for name, shape in self.cell_shapes().items()}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        """Uniform within 1 / sqrt(size)."""
        return {name: uniform_weights(random, shape, 6 * self.size) for name, shape in self.parameter_shapes().items()}

    def _sweep(self, x: Any, state: State, mask: Any, prefix: str) -> tuple[State, Any]:
        def step(state: State, given: Any) -> tuple[State, Any]:
            from_input, is_real = given
            new = self.cell(state, from_input, prefix)
            if is_real is not None:
                new = tuple(np.where(is_real[:, None], after, before) for after, before in zip(new, state, strict=True))
            return new, new[0]

        order = slice(None, None, -1 if prefix else 1)
        # With the steps first, each turn's share of the product lies together.
        from_inputs = x[:, order].swapaxes(0, 1) @ self.parameters[f"{prefix}weight"] + self.parameters[f"{prefix}bias"]
        state, outputs = scan(step, state, (from_inputs.swapaxes(0, 1), None if mask is None else mask[:, order]))
        return state, outputs[:, order]

    def compute(self, x: Any) -> Any:
        sequence, state, mask = self.unpacked(x)
        shape = (len(sequence), self.vectors * len(self._prefixes()), self.size)
        if state is None:
            state = Array(p.full(shape, 0, sequence.dtype))
        elif state.shape != shape:
            raise running().shape_error(f"a state of shape (batch, {shape[1]}, {shape[2]})", state)
        sequence, firsts = without_padding(sequence, mask), np.split(state, len(self._prefixes()), 1)
        sweeps = [
            self._sweep(sequence, tuple(first.swapaxes(0, 1)), mask, prefix)
            for first, prefix in zip(firsts, self._prefixes(), strict=True)
        ]
        outputs = without_padding(np.concatenate([outputs for _, outputs in sweeps], -1), mask)
        if not self.return_state:
            return outputs
        return outputs, np.stack([vector for last, _ in sweeps for vector in last], 1)


class LSTM(Recurrent):
    """Long short-term memory. The gates are input, forget, cell and output; the state holds the output and the cell."""

    gates, vectors = 4, 2

    def cell(self, state: State, from_input: Any, prefix: str) -> State:
        output, cell = state
        write, keep, candidate, show = np.split(from_input + output @ self.parameters[f"{prefix}recurrent"], 4, -1)
        cell = sigmoid(keep) * cell + sigmoid(write) * np.tanh(candidate)
        return sigmoid(show) * np.tanh(cell), cell


class GRU(Recurrent):
    """The gated recurrent unit. The gates are reset, update and new; the reset gate also scales `recurrent_bias`."""

    gates, vectors = 3, 1

    def cell_shapes(self) -> Shapes:
        return super().cell_shapes() | {"recurrent_bias": (self.size,)}

    def cell(self, state: State, from_input: Any, prefix: str) -> State:
        (output,), (reset, update, new) = state, np.split(from_input, 3, -1)
        to_reset, to_update, to_new = np.split(output @ self.parameters[f"{prefix}recurrent"], 3, -1)
        new = np.tanh(new + sigmoid(reset + to_reset) * (to_new + self.parameters[f"{prefix}recurrent_bias"]))
        return (new + sigmoid(update + to_update) * (output - new),)
