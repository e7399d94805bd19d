"""Share a dense layer's inputs and output gradients, where they are smaller than its weight gradient.

That gradient is `x.T @ dy`. With all ranks' rows of both in shared memory, each rank computes just the slice
that it updates, and no rank writes or sums a whole one.
"""

import functools
from collections.abc import Callable
from time import perf_counter

import numpy as np

from ...core.context import Context, OuterProduct
from ...core.flat import ALIGNMENT, Layout, Slot, Span
from ...kernels.elementwise import converted
from ...kernels.lookup import put_rows
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import Workspace
from ...kernels.totals import square, total

SMALLEST = 1 << 15  # weights: below this the second barrier costs more than is saved
_LEAST_SAVING = 3  # that repays copying the factors


class Factors:
    """For one recorded pass. They meet in `shared`, in the place of the gradient that they stand for."""

    def __init__(
        self, context: Context, layout: Layout, ranks: int, owned: list[Span], shared: np.ndarray, out: np.ndarray
    ) -> None:
        self._context, self._layout, self._owned, self._shared, self._out = context, layout, owned, shared, out
        self._ranks = ranks
        self._large = {id(slot.array): slot for slot in layout.slots if slot.array.size >= SMALLEST}
        self.slots: list[Slot] = []  # that were taken
        self._products: list[Callable[[], None]] = []
        self._squares = np.zeros(1)
        self.seconds = 0.0  # of the last `multiply`

    def offer(self, parameter: np.ndarray, x: np.ndarray, gradient: np.ndarray, write: OuterProduct) -> bool:
        """Every rank gives the same answer, since it follows from the global batch."""
        context, slot = self._context, self._large.get(id(parameter))
        if slot is None or context.uses[id(parameter)] > 1:
            return False
        inputs, outputs = parameter.shape
        rows = context.rows * (x[0].size // inputs)
        middle = slot.start + -(-rows * inputs // ALIGNMENT) * ALIGNMENT
        read = rows * (outputs + inputs / self._ranks)  # by each rank
        if middle + rows * outputs > slot.stop or read * _LEAST_SAVING > parameter.size:
            return False
        factors = []
        for own, start, columns in ((x, slot.start, inputs), (gradient, middle, outputs)):
            factors.append(self._shared[start : start + rows * columns].reshape(rows, columns))
            context.thinned(factors[-1], context.density(own))
            if not context.stands_in:
                put_rows(factors[-1], context.place[2:], own)
        context.written.add(id(parameter))
        self.slots.append(slot)
        self._products.append(functools.partial(self._trace_product, slot, factors[0], factors[1], write))
        return True

    def record(self, workspace: Workspace) -> None:
        """After the backward pass has been recorded."""
        self.names = frozenset(slot.name for slot in self.slots)
        self._before, self._after = Tape(workspace), Tape(workspace)
        with self._before.recording(run=False):
            for slot in self._layout.slots:
                if not any(slot is taken for taken in self.slots):
                    total(square, self._context.gradients[id(slot.array)], self._squares, accumulate=True)
        with self._after.recording(run=False):
            while self._products:
                self._products.pop()()

    def squares_of_the_rest(self) -> float:
        """Of this rank's gradients for the parameters that were not taken."""
        return self._squares_from(self._before)

    def multiply(self) -> float:
        """Once all ranks have given their rows: compute the owned slices, and return the sum of their squares."""
        start = perf_counter()
        squares = self._squares_from(self._after)
        self.seconds = perf_counter() - start
        return squares

    def _squares_from(self, tape: Tape) -> float:
        self._squares[0] = 0
        tape.replay()
        return float(self._squares[0])

    def _trace_product(self, slot: Slot, x: np.ndarray, gradient: np.ndarray, write: OuterProduct) -> None:
        outputs = gradient.shape[1]
        for start, stop in filter(None, map(slot.overlap, self._owned)):
            rows = slice((start - slot.start) // outputs, -(-(stop - slot.start) // outputs))
            part = self._context.thinned(converted(x[:, rows], x.dtype), self._context.density(x))
            write(part, gradient, slot.view(self._out)[rows])
            total(square, self._out[start:stop], self._squares, accumulate=True)
