"""Ranks on one node: each sums and updates its slice of the model in one pass over shared memory."""

import itertools
from time import perf_counter

import numpy as np

from ...core.context import Context
from ...core.flat import Layout, Span
from ...kernels.elementwise import Summed, assign
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import Workspace, aligned_zeros
from ..communicator import Communicator
from .factors import SMALLEST, Factors
from .node import NodeStrategy, Window
from .strategy import SQUARES, STATUS_SIZE, Options


def _sections(layout: Layout) -> list[Span]:
    """Each large parameter, and each run of small ones, so that all ranks share the work on each."""
    ends = [*(slot.start for slot in layout.slots), layout.size]
    large = [span for span in itertools.pairwise(ends) if span[1] - span[0] >= SMALLEST]
    return list(itertools.pairwise(sorted({0, layout.size}.union(*large))))


class SharedMemory(NodeStrategy):
    name = "shared memory"
    keeps_weights_identical = True

    def __init__(self, communicator: Communicator, layout: Layout, options: Options, window: Window) -> None:
        super().__init__(communicator, layout, window)
        self._whole = whole = options.whole_parameters
        sections = [(0, layout.size)] if whole else _sections(layout)
        self.owned = [layout.split(section, communicator.size, whole)[communicator.rank] for section in sections]
        self.status, self._totals = window.statuses[communicator.rank], np.zeros(STATUS_SIZE)
        self._products = aligned_zeros((layout.size,), layout.dtype)  # only owned slices are ever touched
        # Each rank vouches for its own gradient, so that nothing is read twice after the barrier.
        self._check = self._squares_tape([(0, layout.size)], self.status[SQUARES:])
        self._add_statuses = Tape(Workspace())
        with self._add_statuses.recording(run=False):
            assign(self._totals, Summed(window.statuses))

    def factors_for(self, context: Context) -> Factors | None:
        if self._whole:
            return None
        return Factors(context, self.layout, self.owners.size, self.owned, self.window.gradients[0], self._products)

    def exchange(self) -> list[float]:
        factors = self.factors
        if factors:
            self.status[SQUARES] = factors.squares_of_the_rest()
        else:
            self._check.replay()
        self.waiting += self.window.wait()
        self._add_statuses.replay()
        if factors:
            squares, start = factors.multiply(), perf_counter()
            self._totals[SQUARES] += self.window.sum(squares, column=1)
            self.waiting += perf_counter() - start
        return self._totals.tolist()

    def terms(self, span: Span) -> np.ndarray | Summed:
        if self.factors and any(slot.overlap(span) for slot in self.factors.slots):
            return self._products[slice(*span)]
        return Summed(self.window.gradients[:, slice(*span)])
