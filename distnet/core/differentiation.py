"""Gradients outside training: from a tape where Python would dominate, and without copies where memory would."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..kernels.elementwise import assign
from ..kernels.runtime.tape import empty, unrecorded
from . import inference
from .context import Context

if TYPE_CHECKING:
    from .function import ParametricFunction

_LARGEST_TAPED_BYTES = 1 << 21
Arrays = tuple[np.ndarray, ...]


def differentiate(
    model: ParametricFunction,
    arrays: Arrays,
    run: Callable[[Arrays, Context], Arrays],
    key: Any,
    training: bool = False,
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The results of `run`, a forward and a backward pass, and each parameter's gradient, in new arrays.

    `arrays` are as kernels read them. Calls with equal `key` and shapes must launch the same kernels.
    """
    runner, rows = inference.acquire(model), len(arrays[0])

    def trace(inputs: Arrays) -> Arrays:
        gradients = {id(array): empty(array.shape, runner.dtype) for array in runner.parameters.values()}
        context = Context(runner.dtype, training, rows, rows, differentiates=True, gradients=gradients)
        results = run(inputs, context)
        for unreached in gradients.keys() - context.written:
            assign(gradients[unreached], 0.0)
        return *results, *gradients.values()

    if runner.is_all_built_in and runner.parameter_bytes + sum(a.nbytes for a in arrays) <= _LARGEST_TAPED_BYTES:
        found = [array.copy() for array in runner.replay((key, training), arrays, trace)]
    else:
        found = []
        with unrecorded():
            for array in trace(arrays):
                is_borrowed = any(np.may_share_memory(array, other) for other in (*arrays, *found))
                found.append(array.copy() if is_borrowed else array)
    inference.release(model, runner)
    first = len(found) - len(runner.parameters)
    return found[:first], dict(zip(runner.parameters, found[first:], strict=True))
