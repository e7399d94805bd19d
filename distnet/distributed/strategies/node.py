"""The memory that the ranks of a node train in."""

from time import perf_counter
from typing import Self

import numpy as np

from ...core.flat import Layout, Span
from ...kernels.barrier import WORDS_PER_MEMBER, Barrier
from ...kernels.elementwise import Summed
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import aligned_zeros
from ..communicator import Communicator
from ..memory import shared_bytes
from .factors import Factors, Meeting
from .strategy import STATUS_SIZE, Strategy, filled

_SPINS_BEFORE_YIELD = 4000


class Window:
    """A node's one copy of the weights, and a gradient and a status for each of its ranks."""

    def __init__(self, node: Communicator, layout: Layout, memory: np.ndarray) -> None:
        self._node = node
        counts, numbers, models = np.split(memory, np.cumsum(self._sizes(node, layout))[:-1])
        self.statuses, self._addends = numbers.view(np.float64).reshape(2, node.size, STATUS_SIZE)
        buffers = models.view(layout.dtype).reshape(node.size + 1, layout.size)
        self.weights, self.gradients = buffers[0], buffers[1:]
        self._barrier = Barrier(counts.view(np.int64), node.rank, 0 if node.is_oversubscribed else _SPINS_BEFORE_YIELD)

    @staticmethod
    def _sizes(node: Communicator, layout: Layout) -> list[int]:
        models = (node.size + 1) * layout.size * layout.dtype.itemsize
        return [8 * node.size * WORDS_PER_MEMBER, 2 * 8 * node.size * STATUS_SIZE, models]

    @classmethod
    def open(cls, communicator: Communicator, layout: Layout) -> Self | None:
        memory = shared_bytes(communicator, sum(cls._sizes(communicator.node, layout)))
        return None if memory is None else cls(communicator.node, layout, memory)

    def wait(self) -> float:
        """A barrier for the node. Returns the seconds that it took."""
        start = perf_counter()
        if not self._barrier.arrive():
            self._node.wait_until(self._barrier.has_passed)
        return perf_counter() - start

    def sum(self, value: float, column: int) -> float:
        """A sum over the node. A column may be used again after the next barrier."""
        self._addends[self._node.rank, column] = value
        self.wait()
        return sum(self._addends[:, column].tolist())


class NodeStrategy(Strategy):
    """The weights live in the window, and each rank of a node owns a part of them."""

    def __init__(self, communicator: Communicator, layout: Layout, window: Window) -> None:
        super().__init__(communicator, layout)
        self.window, self.owners = window, communicator.node
        self.weights, self.gradient = window.weights, window.gradients[self.owners.rank]
        self._products = aligned_zeros((layout.size,), layout.dtype)  # of factors; only owned slices are ever touched
        self._squares = np.zeros(1)
        self._checks: dict[frozenset[str] | None, Tape] = {}

    def _new_factors(self, samples: int, meeting: Meeting) -> Factors:
        return Factors(samples, meeting, self.owned, self.window.gradients[0], self._products)

    def _squares_outside_factors(self, spans: list[Span]) -> float:
        factors = self.factors
        if (key := factors.names if factors else None) not in self._checks:
            summed = [span for span in spans if not (factors and factors.cover(span))]
            self._checks[key] = self._squares_tape(summed, self._squares)
        self._squares[0] = 0
        self._checks[key].replay()
        return float(self._squares[0])

    def terms(self, span: Span) -> np.ndarray | Summed:
        return self._products[slice(*span)] if self.factors and self.factors.cover(span) else self._sums(span)

    def _sums(self, span: Span) -> np.ndarray | Summed:
        return self.gradient[slice(*span)]

    def sum_over_owners(self, value: float) -> float:
        return self.window.sum(value, column=0)

    def gather(self, parts: list[tuple[Span, np.ndarray]]) -> np.ndarray:
        meeting_place = filled(self.window.gradients[0], parts)  # the next step overwrites it anyway
        self.window.wait()
        whole = super().gather([((0, self.layout.size), meeting_place)])
        self.window.wait()
        return whole

    def publish(self) -> None:
        self.waiting += self.window.wait()
