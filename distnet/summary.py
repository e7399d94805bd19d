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

_SEVERAL_ROWS = 120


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
    x, launch = sample_input(input_shape, model.dtype), detect()
    try:
        table = Table(_tabulate(model, x))
    except (IndexError, ValueError) as error:  # a model that mixes rows may need several
        try:
            table = Table(_tabulate(model, map_batch(lambda row: row.repeat(_SEVERAL_ROWS, 0), x)))
        except IndexError, ValueError:
            raise error from None
    if not (launch and launch.rank):
        print(table)
    return table


def _tabulate(model: ParametricFunction, x: Batch) -> str:
    rows = [("name", "layer", "output", "parameters")]
    counted, count = set[int](), len(members(x)[0])

    def shown(array: Any) -> str:
        sizes = ("batch" if (axis, size) == (0, count) else str(size) for axis, size in enumerate(array.shape))
        return f"({', '.join(sizes)})"

    def note(function: ParametricFunction, output: Batch) -> None:
        if not isinstance(function, Network):
            # The layers inside a `compute` have rows of their own, which come first.
            arrays = [array for *_, array in owned_arrays(function, "own_parameters")]
            arrays = arrays if function.is_opaque else list(function.own_parameters.values())
            is_shared = arrays and all(id(array) in counted for array in arrays)
            counted.update(map(id, arrays))
            size = "shared" if is_shared else f"{sum(array.size for array in arrays):,}"
            rows.append(
                (running().path, repr(function).partition("(")[0], ", ".join(map(shown, members(output))), size)
            )

    def build(trace: ModelTrace, data: Any) -> Any:
        trace.on_output = note
        return output_build(model, isinstance(x, tuple))(trace, data)

    Runner().trace(Request(model, [Rows(count, members(x))], build))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths[:-1], strict=True), row[-1].rjust(widths[-1])]) for row in rows
    ]
    sizes = {name: array.size for name, array in model.parameters.items()}
    total, frozen = sum(sizes.values()), sum(sizes[name] for name in model.frozen)
    return "\n".join([*lines, f"{total:,} parameters in {model.dtype}, {total - frozen:,} of them trained"])
