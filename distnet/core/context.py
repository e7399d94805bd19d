"""What a layer may know of the pass that it is part of."""

import math
from typing import Any, Protocol

import numpy as np

from ..compile import place
from ..kernels.randomness import derive_key
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.errors import refusal
from ..tensor.graph import Node, Shape
from ..tensor.trace import current


class Context:
    """The mode, the step, and randomness that is keyed by row, and so is the same on any number of ranks."""

    training: bool
    step: Any  # the steps taken
    rows: int  # of the global batch, or micro-batch

    def _uniform(self, shape: Shape) -> Any:
        raise NotImplementedError

    def random(self, shape: Any = ()) -> Any:
        """Uniform numbers between 0 and 1 that follow from the seed, the step, the layer and each row's place."""
        return self._uniform(tuple(map(int, shape)) if np.iterable(shape) else (int(shape),))

    def normal(self, shape: Any = ()) -> Any:
        """Standard normal numbers, likewise."""
        return np.sqrt(-2 * np.log(self.random(shape))) * np.cos(2 * math.pi * self.random(shape))


class _Pass(Protocol):
    dtype: np.dtype
    rows: tuple[int, ...]
    scan_turns: list[Node]

    def next_stream(self) -> tuple[int, ...]: ...
    def constant(self, value: Any, dtype: np.dtype) -> Node: ...


class TracedContext(Context):
    def __init__(self, trace: _Pass, training: bool) -> None:
        self._trace, self.training, self.rows = trace, training, trace.rows[0]

    @property
    def step(self) -> Array:
        return Array(place.number(place.STEP))

    def _row_numbers(self, length: int) -> Node:
        """An axis that holds the rows, perhaps with another folded in, counts from the start of the batch."""
        fitting = [number for number, rows in enumerate(self._trace.rows) if rows and length and length % rows == 0]
        if not fitting:
            return p.iota(length, 0, 2)
        data_set = max(fitting, key=self._trace.rows.__getitem__)
        counted = p.add(p.iota(self._trace.rows[data_set], 0, 2), place.number((place.START, data_set)))
        return p.by_rows(counted, data_set)

    def _uniform(self, shape: Shape) -> Array:
        trace = self._trace
        key = p.apply("mix", place.number(place.KEY), place.number(place.STEP))
        for counter in (trace.constant(derive_key(*trace.next_stream()), key.dtype), *trace.scan_turns):
            key = p.apply("mix", key, counter)
        rows = self._row_numbers(shape[0] if shape else 1)
        columns = p.iota(math.prod(shape) // max(1, rows.size), 1, 2)
        uniform = p.apply("uniform", p.apply("mix", key, rows), columns, dtype=trace.dtype)
        return Array(p.reshape(uniform, shape))


def context() -> Context:
    """The pass under way."""
    found = getattr(current.trace, "context", None) or current.opaque_context
    if found is None:
        raise refusal("dn.context() works inside a layer, a loss or an objective, while distnet runs it")
    return found
