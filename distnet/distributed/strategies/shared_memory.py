"""Ranks on one node: each sums and updates its slice of the model in one pass over shared memory."""

import itertools
from time import perf_counter

import numpy as np

from ...core.flat import Layout, Span
from ...kernels.elementwise import Summed, assign
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import Workspace
from ..communicator import Communicator
from .factors import Factors, Meeting, Pair
from .node import NodeStrategy, Window
from .strategy import SQUARES, STATUS_SIZE, Options

_LARGE = 1 << 15  # weights: with fewer, the second barrier that factors need costs more than they save
_LEAST_SAVING = 3  # in memory traffic, that repays copying the factors


def _sections(layout: Layout) -> list[Span]:
    """Each large parameter, and each run of small ones, so that all ranks share the work on each."""
    ends = [*(slot.start for slot in layout.slots), layout.size]
    large = [span for span in itertools.pairwise(ends) if span[1] - span[0] >= _LARGE]
    return list(itertools.pairwise(sorted({0, layout.size}.union(*large))))


class SharedMemory(NodeStrategy):
    name = "shared memory"
    keeps_weights_identical = is_reusable = True

    def __init__(self, communicator: Communicator, layout: Layout, options: Options, window: Window) -> None:
        super().__init__(communicator, layout, window)
        self._whole = whole = options.whole_parameters
        self._sections = [(0, layout.size)] if whole else _sections(layout)
        self.owned = [layout.split(section, communicator.size, whole)[communicator.rank] for section in self._sections]
        self.status, self._totals = window.statuses[communicator.rank], np.zeros(STATUS_SIZE)
        self._add_statuses = Tape(Workspace())
        with self._add_statuses.recording(run=False):
            assign(self._totals, Summed(window.statuses))

    def factors_for(self, samples: int, offset: np.ndarray, is_split_evenly: bool) -> Factors | None:
        def pays(pair: Pair, _density: float) -> bool:
            return _LEAST_SAVING * (pair.x.size / self.owners.size + pair.dy.size) <= pair.slot.array.size

        large = [slot for slot in self.layout.slots if slot.array.size >= _LARGE]
        return None if self._whole else self._new_factors(samples, Meeting(large, pays, offset))

    def exchange(self) -> list[float]:
        # Each rank vouches for its own gradient, so that nothing is read twice after the barrier.
        self.status[SQUARES] = self._squares_outside_factors(self._sections)
        self.waiting += self.window.wait()
        self._add_statuses.replay()
        if self.factors:
            squares, start = self.factors.multiply(), perf_counter()
            self._totals[SQUARES] += self.window.sum(squares, column=1)
            self.waiting += perf_counter() - start
        return self._totals.tolist()

    def _sums(self, span: Span) -> Summed:
        return Summed(self.window.gradients[:, slice(*span)])
