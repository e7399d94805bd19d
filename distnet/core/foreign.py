"""Put a user's own layer on a tape: its Python runs at every replay, between the kernels."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..kernels.elementwise import assign
from ..kernels.runtime.tape import empty, host, unrecorded
from ..kernels.runtime.workspace import Workspace
from .arrays import Batch, like_batch, map_batch, members, row_count, shape_of
from .errors import ShapeError

if TYPE_CHECKING:
    from .context import Backward, Context
    from .function import ParametricFunction


def own_copy(batch: Batch) -> Batch:
    """What users' code may keep or change. A lone array of small integers is widened, not to wrap."""
    is_small_integer = not isinstance(batch, tuple) and batch.dtype.kind in "iu"
    return batch.astype(np.int64) if is_small_integer else map_batch(np.array, batch)


class _Call:
    """One use of the layer. Results are copied to arrays that the kernels around it know."""

    def __init__(self, function: ParametricFunction, x: Batch, context: Context) -> None:
        self._function, self._x, self._context = function, x, context
        self._name = f"layer {context.path}, {function!r}," if context.path else repr(function)
        self._workspace, self._stream = Workspace(), context.next_stream()
        # Its code may skip or repeat a child, so its gradients start at zero and always add.
        self._inner = replace(context, written=set(context.gradients), on_gradient=None, constants=[])
        self._backward: Any = None
        self.output: Batch = None

    def compute(self) -> Batch:
        self._inner.stream, self._inner.draws = self._stream, 0
        self._backward = None
        with unrecorded(self._workspace):
            result = self._function.forward(own_copy(self._x), self._inner)
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise TypeError(f"{self._name} must return (output, backward) from forward")
        output, self._backward = map_batch(np.asarray, result[0]), result[1]
        if any(array.shape[:1] != (row_count(self._x),) for array in members(output)):
            raise ShapeError(
                f"{self._name} must keep the batch axis, but made {shape_of(output)} of {shape_of(self._x)}"
            )
        return output

    def forward(self, result: Batch = None) -> None:
        result = self.compute() if result is None else result
        if shape_of(result) != shape_of(self.output):
            raise ShapeError(
                f"{self._name} gave shape {shape_of(self.output)} and then {shape_of(result)} for inputs of one "
                "shape; move the layers that follow it into its own forward"
            )
        for target, array in zip(members(self.output), members(result), strict=True):
            target[...] = array

    def backward(self, output_gradient: Batch, input_gradient: Batch) -> None:
        if self._context.stands_in and self._function._written_forward is None:
            return  # only `forward` can reach a sum over ranks
        filled = zip(members(self.output), members(output_gradient), strict=True)
        given = [np.zeros_like(output) if gradient is None else np.array(gradient) for output, gradient in filled]
        with unrecorded(self._workspace):
            result = self._backward(like_batch(self.output, given))
        if input_gradient is None:
            return
        found = members(result) if result is not None else (None,) * len(members(self._x))
        for x, target, gradient in zip(members(self._x), members(input_gradient), found, strict=True):
            is_missing = gradient is None and not self._context.is_constant(x) and x.dtype.kind == "f"
            if is_missing or (gradient is not None and np.shape(gradient) != target.shape):
                got = None if gradient is None else np.shape(gradient)
                raise ShapeError(f"{self._name} must return an input gradient of shape {target.shape}, not {got}")
            target[...] = 0 if gradient is None else gradient


def trace(function: ParametricFunction, x: Batch, context: Context) -> tuple[Batch, Backward]:
    call = _Call(function, x, context)
    first = [call.compute()]  # only running it tells the output's shape
    kinds = {"f": context.dtype, "b": context.dtype}
    call.output = map_batch(lambda y: empty(y.shape, kinds.get(y.dtype.kind, np.int64)), first[0])
    host(lambda: call.forward(first.pop() if first else None))

    def backward(output_gradient: Batch) -> Batch:
        trained = (
            [] if context.stands_in else [id(p) for p in function.parameters.values() if id(p) in context.gradients]
        )
        for key in trained:
            if key not in context.written:
                assign(context.gradients[key], 0.0)
                context.written.add(key)
        input_gradient = None if context.is_constant(x) else map_batch(lambda a: empty(a.shape, context.dtype), x)
        host(lambda: call.backward(output_gradient, input_gradient))
        if context.on_gradient:
            for key in trained:
                context.on_gradient(key)
        return input_gradient

    return call.output, backward
