"""Share a dense layer's inputs and output gradients, where they are smaller than its weight gradient.

That gradient is `x.T @ dy`. With all ranks' rows of both at hand, each rank computes just the slice that it
updates, and no rank writes, sums or sends a whole one.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...core.flat import ALIGNMENT, Slot, Span
from ...kernels.elementwise import converted
from ...kernels.lookup import put_rows
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import Workspace
from ...kernels.totals import square, total

type Multiply = Callable[[np.ndarray, np.ndarray, np.ndarray], None]  # (left, right, out)


class Pair(NamedTuple):
    """The factors of one parameter's gradient, for the global batch."""

    slot: Slot
    x: np.ndarray
    dy: np.ndarray


class Meeting(NamedTuple):
    """A strategy's terms for one pass."""

    slots: list[Slot]  # that may be taken
    pays: Callable[[Pair, float], bool]  # given the density of x; the same answer on every rank
    first_row: np.ndarray  # holds the place of this rank's samples among all


class Factors:
    """For one recorded pass. They meet in `shared`, in the place of the gradient that they stand for."""

    def __init__(self, samples: int, meeting: Meeting, owned: list[Span], shared: np.ndarray, out: np.ndarray) -> None:
        self._meeting, self._owned, self._shared, self._out = meeting, owned, shared, out
        self._slots = {id(slot.array): slot for slot in meeting.slots}
        self._products: list[Callable[[], None]] = []
        self._squares = np.zeros(1)
        self.samples = samples
        self.pairs: list[Pair] = []
        self.seconds = 0.0  # of the last `multiply`

    def may_take(self, parameter: np.ndarray) -> bool:
        return id(parameter) in self._slots

    def offer(
        self, parameter: np.ndarray, x: np.ndarray, dy: np.ndarray, rows: int, density: float, write: Multiply
    ) -> bool:
        """Whether `x.T @ dy` is taken. Both are this rank's part of matrices with so many `rows`."""
        slot, (inputs, outputs) = self._slots[id(parameter)], parameter.shape
        middle = slot.start + -(-rows * inputs // ALIGNMENT) * ALIGNMENT
        if middle + rows * outputs > slot.stop:
            return False
        all_x, all_dy = self._shared[slot.start :][: rows * inputs], self._shared[middle:][: rows * outputs]
        pair = Pair(slot, all_x.reshape(rows, inputs), all_dy.reshape(rows, outputs))
        if not self._meeting.pays(pair, density):
            return False
        for whole, own in ((pair.x, x), (pair.dy, dy)) if len(x) else ():
            by_sample = (own if own.flags.c_contiguous else converted(own, own.dtype)).reshape(
                -1, whole.size // self.samples
            )
            put_rows(whole, self._meeting.first_row, by_sample)
        self.pairs.append(pair)
        self._products.append(functools.partial(self._trace_product, pair, write))
        return True

    def record(self, workspace: Workspace) -> None:
        """After the backward pass has been recorded."""
        self.names, self._tape = frozenset(pair.slot.name for pair in self.pairs), Tape(workspace)
        with self._tape.recording(run=False):
            while self._products:
                self._products.pop()()

    def _trace_product(self, pair: Pair, write: Multiply) -> None:
        slot, outputs = pair.slot, pair.dy.shape[1]
        for start, stop in filter(None, map(slot.overlap, self._owned)):
            rows = slice((start - slot.start) // outputs, -(-(stop - slot.start) // outputs))
            write(converted(pair.x[:, rows], pair.x.dtype).T, pair.dy, slot.view(self._out)[rows])
            total(square, self._out[start:stop], self._squares, accumulate=True)

    def cover(self, span: Span) -> bool:
        return any(pair.slot.overlap(span) for pair in self.pairs)

    def multiply(self) -> float:
        """Once all ranks have given their rows: compute the owned slices, and return the sum of their squares."""
        start, self._squares[0] = perf_counter(), 0
        self._tape.replay()
        self.seconds = perf_counter() - start
        return float(self._squares[0])
