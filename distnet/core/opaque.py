"""Layers that bring their own gradient: their Python runs at every step, between the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..compile import place
from ..kernels import randomness
from ..kernels.runtime.tape import unrecorded
from ..tensor import opaque
from ..tensor.array import Array
from ..tensor.graph import INT, Shape
from ..tensor.opaque import RowsHere
from ..tensor.operands import node_of
from ..tensor.trace import current, suspended
from .arrays import Batch, like_batch, map_batch, members, shape_of
from .compiled import Compiled
from .context import Context
from .conversion import Swaps, same_view
from .errors import ShapeError
from .tracing import Mode, ModelTrace
from .tree import owned_arrays

type Backward = Callable[[Any], Any]


def _uniform(_x: Any, uniform: Any, _setting: Any) -> Any:
    return uniform


@dataclass
class ForwardContext(Context):
    """What `forward` is given: also a sum over ranks, and where gradients go."""

    dtype: np.dtype
    here: RowsHere
    mode: Mode = Mode()  # noqa: RUF009  (a tuple)
    key: int = 0
    step: int = 0
    # By the id of each parameter: it, and its gradient so far. None in a pass that needs no gradient.
    gradients: Swaps | None = field(default=None, repr=False)
    mixes_rows: bool | None = None  # where that is being found out: whether a layer that ran within it does

    training = property(lambda self: self.mode.training)
    rows = property(lambda self: self.here.rows)

    @property
    def has_no_rows(self) -> bool:
        """Such a rank runs a made-up row for the sake of the sums over ranks, and contributes nothing."""
        return self.here.own == 0 < self.here.rows

    def _uniform(self, shape: Shape) -> np.ndarray:
        self.mode = self.mode._replace(draws=self.mode.draws + 1)
        stream, length = randomness.derive_key(*self.mode.stream, self.mode.draws), shape[0] if shape else 1
        # A layer that folds another axis into the batch still keeps each sample together.
        rows = self.here.own if self.here.own and length % self.here.own == 0 else length
        numbers = np.array([self.key, self.step, self.here.start + self.here.offset])
        with unrecorded():
            return randomness.apply_random(_uniform, np.empty(shape, self.dtype), 0.0, numbers, stream, rows)

    def sum(self, array: Any) -> np.ndarray:
        """The sum over all ranks in training; a copy otherwise. Every rank must reach the call."""
        total = np.zeros(np.shape(array)) if self.has_no_rows else np.array(array, np.float64, order="C")
        if self.here.sum_in_place:
            self.here.sum_in_place(total)
        return total.astype(np.result_type(np.asarray(array).dtype, self.dtype))

    def add_gradient(self, parameter: np.ndarray, gradient: Any) -> None:
        """Add this rank's rows' part to the gradient of an array from `parameters`, or of a view of one."""
        if np.shape(gradient) != parameter.shape:
            raise ShapeError(f"a parameter of shape {parameter.shape} got a gradient of shape {np.shape(gradient)}")
        if self.gradients is None or self.has_no_rows:
            return
        known = self.gradients.get(id(parameter))
        total = known[1] if known else same_view(parameter, self.gradients)
        if total is parameter:
            raise ValueError(
                "add_gradient was given an array that is no parameter of this layer, nor a view of one; pass the "
                "array from self.parameters, and hold a layer or an array that you share in an attribute"
            )
        total += gradient


def zero_gradients(parameters: Sequence[np.ndarray], dtype: np.dtype) -> Swaps:
    return {id(array): (array, np.zeros_like(array, dtype)) for array in parameters}


def run_forward(forward: Any, x: Batch, context: ForwardContext, name: str) -> tuple[Batch, Backward]:
    outer, current.opaque_context = current.opaque_context, context
    try:
        with suspended():
            result = forward(x, context)
    finally:
        current.opaque_context = outer
    if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
        raise TypeError(f"{name} must return (output, backward) from forward")
    output = map_batch(np.asarray, result[0])
    if any(array.shape[:1] != members(x)[0].shape[:1] for array in members(output)):
        raise ShapeError(f"{name} must keep the batch axis, but made {shape_of(output)} of {shape_of(x)}")
    return output, result[1]


def note_inner_layer(compiled: Compiled) -> None:
    """An opaque layer whose own layers mix rows must get the global batch."""
    if (context := current.opaque_context) and context.mixes_rows is False:
        context.mixes_rows = compiled.mixes_rows


def as_given(x: Batch, dtype: np.dtype) -> Batch:
    """Copies that users' code may keep or change. A lone array comes in the model's type, or as int64."""
    if isinstance(x, tuple):
        return tuple(np.array(each, dtype if each.dtype.kind == "b" else each.dtype.newbyteorder("=")) for each in x)
    return np.array(x, np.int64 if x.dtype.kind in "iu" else dtype)


class ShapeChanged(ShapeError):
    """What was known of a layer's output no longer holds."""


@dataclass
class _Callee:
    """One use of a layer."""

    function: Any
    name: str
    is_tuple: bool
    dtype: np.dtype
    mode: Mode
    parameters: list[np.ndarray]
    sample: Sequence[np.ndarray] = ()
    output: Batch = None  # for the sample

    def forward(self, arrays: Sequence[np.ndarray], context: ForwardContext) -> tuple[Batch, Backward]:
        x = as_given(tuple(arrays) if self.is_tuple else arrays[0], self.dtype)
        return run_forward(self.function.forward, x, context, self.name)

    def as_sampled(self, arrays: Sequence[np.ndarray], *_: Any) -> tuple[Any, Any]:
        """In place of a call, where any likely values will do."""

        def no_gradients(*_: Any) -> list[np.ndarray]:
            return [np.zeros(x.shape) for x in (*arrays, *self.parameters)]

        return [np.resize(y, (len(arrays[0]), *y.shape[1:])) for y in members(self.output)], no_gradients

    def __call__(self, arrays: Sequence[np.ndarray], here: RowsHere | None, inputs: Any) -> tuple[Any, opaque.Backward]:
        rows = len(arrays[0])
        key, step = (int(inputs[label]) for label in (place.KEY, place.STEP))
        context = ForwardContext(self.dtype, here or RowsHere(rows, rows, 0, 0, None), self.mode, key, step, {})
        given = [array[:1] for array in self.sample] if context.has_no_rows else arrays
        output, backward = self.forward(given, context)
        if [y.shape[1:] for y in members(output)] != [y.shape[1:] for y in members(self.output)]:
            raise ShapeChanged(
                f"{self.name} gave shape {shape_of(self.output)} and then {shape_of(output)} for inputs of one "
                "shape; move the layers that follow it into its own forward"
            )

        def gradients(output_gradients: Sequence[np.ndarray], wanted: Sequence[bool]) -> list[Any]:
            context.gradients = zero_gradients(self.parameters, self.dtype)
            found: Sequence[Any] = [np.zeros(x.shape) for x in given]
            if not context.has_no_rows:
                found = self._input_gradients(
                    backward(like_batch(output, [*map(np.array, output_gradients)])), given, wanted
                )
            elif self.function.writes_forward:  # only that can reach a sum over ranks
                backward(map_batch(lambda y: np.zeros(y.shape, self.dtype), output))
            return [*(x[:rows] for x in found), *(total for _, total in context.gradients.values())]

        return [y[:rows] for y in members(output)], gradients

    def _input_gradients(self, result: Any, arrays: Sequence[np.ndarray], wanted: Sequence[bool]) -> list[Any]:
        found = members(result) if result is not None else (None,) * len(arrays)
        for x, gradient, is_wanted in zip(arrays, found, wanted[: len(arrays)], strict=True):
            if is_wanted and (gradient is None or np.shape(gradient) != x.shape):
                got = None if gradient is None else np.shape(gradient)
                raise ShapeError(f"{self.name} must return an input gradient of shape {x.shape}, not {got}")
        return [
            np.asarray(gradient if is_wanted else x)
            for x, gradient, is_wanted in zip(arrays, found, wanted, strict=False)
        ]


def _parameters_of(function: Any, trace: ModelTrace) -> list[np.ndarray]:
    """Its own, its children's, and those of the model that its attributes are tied to."""
    found = {id(array): array for _, _, _, array in owned_arrays(function, "own_parameters")}
    for value in vars(function).values():
        if isinstance(value, np.ndarray) and id(value) not in found:
            found |= {key: array for key, array in trace.parameters.items() if np.may_share_memory(array, value)}
    return list(found.values())


def call_opaque(function: Any, trace: ModelTrace, x: Batch) -> Batch:
    """Only running the layer tells its output's shape, so it runs once on a row that the data gives."""
    nodes, mode = [node_of(each) for each in members(x)], trace.mode._replace(stream=trace.next_stream(), draws=0)
    if len({node.shape[:1] for node in nodes}) > 1 or not nodes[0].shape:
        raise trace.shape_error("arrays with the rows on their first axis", x)
    callee = _Callee(function, trace.where(), isinstance(x, tuple), trace.dtype, mode, _parameters_of(function, trace))
    key = trace.path, type(function), *((node.shape[1:], node.dtype) for node in nodes)
    if key not in trace.notes:
        samples = trace.samples(nodes)
        rows = min(map(len, samples))
        copies = 2 if rows == 1 and function.children() else 1  # one row cannot show that its layers mix rows
        samples, rows = [np.repeat(sample[:rows], copies, 0) for sample in samples], rows * copies
        context = ForwardContext(trace.dtype, RowsHere(rows, rows, 0, 0, None), mixes_rows=False)
        trace.notes[key] = samples, callee.forward(samples, context)[0], context.mixes_rows
    callee.sample, callee.output, mixes_rows = trace.notes[key]
    results = tuple((y.shape[1:], INT if y.dtype.kind in "iu" else trace.dtype) for y in members(callee.output))
    handle = trace.outside_value(np.array(callee, object), (), np.dtype(object))
    parameters = [trace.stand_in(array).node for array in callee.parameters]
    outputs = opaque.call(opaque.Call(callee.name, len(nodes), results, mixes_rows), handle, nodes, parameters)
    return like_batch(callee.output, [Array(node) for node in outputs])


def forward_from_gradients(function: Any, x: Batch, context: ForwardContext) -> tuple[Batch, Backward]:
    """`forward` for a layer that writes `output` and `gradients`."""
    kept = x if context.gradients is None else map_batch(np.copy, x)  # `output` or the caller may change x in place
    name = type(function).__name__

    def backward(output_gradient: Batch) -> Batch:
        result = function.gradients(kept, output_gradient)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"{name}.gradients must return (input_gradient, {{name: gradient}})")
        parameters = function.parameters
        if missing := [each for each in function.own_parameters if each not in result[1]]:
            raise ValueError(f"{name}.gradients gave no gradient for {missing}")
        for each, gradient in result[1].items():
            if each not in parameters:
                raise ValueError(f"{name}.gradients gave one for {each!r}, which is no parameter")
            context.add_gradient(parameters[each], gradient)
        return result[0]

    return function.output(x), backward
