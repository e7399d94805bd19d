"""Run a model without gradients, from tapes that are kept for as long as the model is unchanged."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..kernels.runtime.tape import Tape, empty
from ..kernels.runtime.workspace import Workspace
from .arrays import Batch, input_types, like_batch, map_batch, members, numeric_batch, row_count
from .context import Context
from .tree import Structure, walk

if TYPE_CHECKING:
    from .function import ParametricFunction

_MOST_TAPES = 8
_BLOCK_BYTES, _FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 1 << 21, 2, 1024


class Inference:
    """The tapes of one model, one for each shape of input."""

    def __init__(self, model: ParametricFunction) -> None:
        self.version, self.dtype = Structure.version, model.dtype
        self.is_all_built_in = all(function.is_built_in for _, function in walk(model))
        self.parameters = model.parameters.copy()
        self.parameter_bytes = sum(array.nbytes for array in self.parameters.values())
        self._workspace = Workspace()
        self._tapes: dict[Any, tuple[Tape, tuple[np.ndarray, ...], Batch]] = {}
        self._measured: dict[Any, tuple[int, Batch]] = {}

    def replay(self, key: Any, x: Batch, trace: Callable[[Batch], Batch], converts: bool = False) -> Batch:
        """What `trace` gives for `x`, in scratch memory that the next call overwrites."""
        key = (key, *((a.shape, a.dtype) for a in x)) if isinstance(x, tuple) else (key, x.shape, x.dtype)
        if key not in self._tapes:
            return self._record(key, x, trace, converts)
        tape, inputs, output = self._tapes[key]
        for target, array in zip(inputs, members(x), strict=True):
            target[...] = array
        tape.replay()
        return output

    def _record(self, key: Any, x: Batch, trace: Callable[[Batch], Batch], converts: bool) -> Batch:
        if len(self._tapes) >= _MOST_TAPES:
            self._tapes, self._workspace = {}, Workspace()
        tape, kinds = Tape(self._workspace), input_types(x, self.dtype) if converts else [a.dtype for a in members(x)]
        with tape.recording():
            inputs = [empty(array.shape, kind) for array, kind in zip(members(x), kinds, strict=True)]
            for target, array in zip(inputs, members(x), strict=True):
                target[...] = array
            output = trace(like_batch(x, inputs))
        self._tapes[key] = tape, tuple(inputs), output
        return output

    def run(self, model: ParametricFunction, x: Batch, on_output: Any = None) -> Batch:
        """The model's output, in scratch memory that the next call overwrites."""

        def trace(inputs: Batch) -> Batch:
            rows = row_count(inputs)
            return Context(self.dtype, rows=rows, local_rows=rows, on_output=on_output).call("", model, inputs)[0]

        return self.replay(None, x, trace, True) if on_output is None else self._record(None, x, trace, True)

    def measure(self, model: ParametricFunction, sample: Batch) -> tuple[int, Batch]:
        """How many rows to run at once (many, but few enough to stay in the cache), and one row's output."""
        key = tuple(array.shape[1:] for array in members(sample))
        if key not in self._measured:
            sizes = [array[:1].nbytes for array in members(sample)]

            def note(_path: str, _function: ParametricFunction, output: Batch) -> None:
                sizes.extend(array.nbytes for array in members(output))

            output = self.run(model, map_batch(lambda array: array[:1], sample), note)
            rows = min(max(_BLOCK_BYTES // max(1, *sizes), _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
            self._measured[key] = rows, map_batch(np.empty_like, output)
        return self._measured[key]


# An entry is taken out while in use, so that two threads never share scratch memory.
_idle: dict[int, tuple[weakref.ref[Any], Inference]] = {}


def acquire(model: ParametricFunction) -> Inference:
    kept = _idle.pop(id(model), None)
    return kept[1] if kept and kept[1].version == Structure.version else Inference(model)


def release(model: ParametricFunction, inference: Inference) -> None:
    if inference.is_all_built_in:  # other tapes refer to their layers, and would keep them alive
        key = id(model)
        _idle[key] = weakref.ref(model, lambda _: _idle.pop(key, None)), inference


def dtype_of(model: ParametricFunction) -> np.dtype:
    """`model.dtype`, without a walk over its layers where that is known."""
    kept = _idle.get(id(model))
    return kept[1].dtype if kept and kept[1].version == Structure.version else model.dtype


def blocks(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def output(model: ParametricFunction, data: Any) -> Batch:
    x, inference = numeric_batch(data, "x"), acquire(model)
    rows = row_count(x)
    # A user's layer may look across rows, so it sees them all at once.
    size = inference.measure(model, x)[0] if rows > _FEWEST_BLOCK_ROWS and inference.is_all_built_in else rows
    if rows <= size:
        result = map_batch(np.array, inference.run(model, x))
    else:
        result = None
        for block in blocks(0, rows, size):
            part = inference.run(model, map_batch(lambda array, block=block: array[block], x))  # type: ignore[misc]
            result = map_batch(lambda y: np.empty((rows, *y.shape[1:]), y.dtype), part) if result is None else result
            for target, array in zip(members(result), members(part), strict=True):
                target[block] = array
    release(model, inference)
    return result
