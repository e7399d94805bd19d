"""The `forward` of a layer that writes `compute`, for use inside one that writes its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..compile.lowering import Hooks
from .arrays import Batch, like_batch, members, numeric_batch, shape_of
from .calls import gradients_build, output_build
from .errors import ShapeError
from .opaque import Backward, ForwardContext, note_inner_layer
from .running import Build, Request, Traced, key_of
from .tracing import Mode, Rows


def nested_forward(function: Any, data: Any, context: ForwardContext) -> tuple[Batch, Backward]:
    """Its backward computes the output again, from the same draws."""
    x, here, mode = numeric_batch(data, "x"), context.here, context.mode
    inputs, is_tuple = (
        [np.array(each) if context.gradients is not None else each for each in members(x)],
        isinstance(x, tuple),
    )
    length = len(inputs[0])
    factor, rest = divmod(length, max(1, here.own))
    is_split = (here.sum_in_place is not None or here.own < here.rows) and not rest and factor > 0
    rows, factor = (length, 1) if rest or not factor else (here.rows if is_split else length // factor, factor)
    hooks = Hooks(here.sum_in_place) if is_split else None

    def run(goal: str, arrays: Sequence[np.ndarray], build: Build, mode: Mode) -> tuple[Traced, list[np.ndarray]]:
        with function.runner() as runner:
            key = goal, is_tuple, rows, mode, key_of(arrays)
            runner.place.set_run(context.key, here.offset == 0 and not context.has_no_rows)
            runner.place.set_step(context.step)
            runner.place.set_rows(here.start + (0 if is_split else here.offset), here.offset if is_split else 0)
            traced = runner.traced(key, Request(function, [Rows(rows, arrays, factor)], build, mode))
            own = [array[:0] for array in arrays] if context.has_no_rows and is_split else arrays
            outputs = runner.run(traced, own, here.own if is_split else None, hooks)
            traced.store_buffers(outputs)
            runner.place.set_run(0, True)
            runner.place.set_step(0)
            return traced, [output.copy() for output in outputs[: len(outputs) - len(traced.buffers)]]

    def padded(array: np.ndarray) -> np.ndarray:
        return np.ones((length, *array.shape[1:]), array.dtype) if context.has_no_rows else array

    traced, outputs = run("forward", inputs, output_build(function, is_tuple, True), mode)
    note_inner_layer(traced.compiled)
    context.mode = context.mode._replace(draws=traced.draws)

    def backward(output_gradient: Any) -> Batch:
        given = [np.asarray(each) for each in (output_gradient if traced.form else (output_gradient,))]
        if any(each.shape[:1] != (length,) for each in given):
            raise ShapeError(f"{function!r} was given {length} rows, but got a gradient of {shape_of(tuple(given))}")
        build = gradients_build(function, is_tuple, len(inputs))
        again, found = run("backward", [*inputs, *given], build, mode._replace(updates_buffers=False))
        for parameter, gradient in zip(again.form, found[len(inputs) :], strict=True):
            context.add_gradient(parameter, gradient)
        return like_batch(x, [padded(each) for each in found[: len(inputs)]])

    return tuple(map(padded, outputs)) if traced.form else padded(outputs[0]), backward
