"""A table of a model's layers."""

from typing import Any

import numpy as np

from .core.arguments import instance, whole_number
from .core.arrays import Batch, map_batch, members
from .core.calls import output_build
from .core.function import ParametricFunction
from .core.running import Request, Runner
from .core.tracing import ModelTrace, Rows, running
from .core.tree import owned_arrays
from .distributed.launcher import detect
from .layers.graph import Network


def sample_input(input_shape: Any, dtype: np.dtype) -> Batch:
    """One sample of zeros. `input_shape` leaves out the batch axis; several inputs have one each."""

    def zeros(shape: Any) -> np.ndarray:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        return np.zeros((1, *(whole_number("each size in input_shape", size) for size in sizes)), dtype)

    is_several = isinstance(input_shape, tuple | list) and any(isinstance(x, tuple | list) for x in input_shape)
    return tuple(map(zeros, input_shape)) if is_several else zeros(input_shape)


class Table(str):
    """Text that a notebook does not echo, since `summary` has printed it."""

    def _ipython_display_(self) -> None:
        pass


def summary(model: ParametricFunction, input_shape: Any) -> str:
    """Print each layer's output shape and parameter count, once for a job, and return that text."""
    instance("model", model, ParametricFunction, "dn.Sequential(...)")
    table, launch = Table(_tabulate(model, input_shape)), detect()
    if not (launch and launch.rank):
        print(table)
    return table


def _tabulate(model: ParametricFunction, input_shape: Any) -> str:
    rows = [("name", "layer", "output", "parameters")]
    counted: set[int] = set()

    def note(function: ParametricFunction, output: Batch) -> None:
        if not isinstance(function, Network):
            # The layers inside a `compute` have rows of their own, which come first.
            arrays = [array for *_, array in owned_arrays(function, "own_parameters")]
            arrays = arrays if function.is_opaque else list(function.own_parameters.values())
            is_shared = arrays and all(id(array) in counted for array in arrays)
            counted.update(map(id, arrays))
            shapes = map_batch(lambda array: f"({', '.join(['batch', *map(str, array.shape[1:])])})", output)
            count = "shared" if is_shared else f"{sum(array.size for array in arrays):,}"
            rows.append((running().path, repr(function).partition("(")[0], ", ".join(members(shapes)), count))

    def build(trace: ModelTrace, data: Any) -> Any:
        trace.on_output = note
        return output_build(model, isinstance(x, tuple))(trace, data)

    x = sample_input(input_shape, model.dtype)
    Runner().trace(Request(model, [Rows(1, members(x))], build))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths[:-1], strict=True), row[-1].rjust(widths[-1])]) for row in rows
    ]
    sizes = {name: array.size for name, array in model.parameters.items()}
    total, frozen = sum(sizes.values()), sum(sizes[name] for name in model.frozen)
    return "\n".join([*lines, f"{total:,} parameters in {model.dtype}, {total - frozen:,} of them trained"])
