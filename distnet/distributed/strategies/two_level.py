"""Several nodes: sum inside each through shared memory, then across them while backward goes on.

A gradient crosses the network once for each node. The ranks of a node share that work, and each
updates, and keeps optimizer state for, only the slices that it sent.
"""

import bisect
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np

from ...core.arrays import even_edge
from ...core.flat import Layout
from ...kernels.runtime.tape import host
from ..communicator import Communicator
from ..transfer import Swap
from .buckets import Buckets, large_matrices
from .factors import Factors, Meeting, Pair
from .node import NodeStrategy, Window
from .strategy import SQUARES, STATUS_SIZE, Options

# Factors travel in place of a gradient if they are this much of it at most. Every node then multiplies the whole
# batch, which for this many rows on each rank takes about half the time that it saves at 10 Gbit/s.
_LARGEST_SHARE, _MOST_ROWS = 0.75, 256


class TwoLevel(NodeStrategy):
    name = "two-level"

    def __init__(self, communicator: Communicator, layout: Layout, options: Options, window: Window) -> None:
        super().__init__(communicator, layout, window)
        compressed, whole = options.compression is not None, options.whole_parameters
        self._allows_factors = not (compressed or whole)
        alone = large_matrices(layout) if self._allows_factors else []
        self._buckets = Buckets(communicator, layout, window, compressed, whole, alone=alone)
        self.status, self.owned = np.zeros(STATUS_SIZE), self._buckets.owned
        # For each rank, the first rank of its node.
        self._first_ranks = np.array(communicator.all_gather(self.owners.share(communicator.rank)))
        self._swaps: weakref.WeakKeyDictionary[Factors, dict[int, Swap]] = weakref.WeakKeyDictionary()

    def factors_for(self, samples: int, offset: np.ndarray, is_split_evenly: bool) -> Factors | None:
        """The samples of one node lie together, so that one message holds them."""
        if not (self._allows_factors and is_split_evenly):
            return None

        def pays(pair: Pair, density: float) -> bool:
            rows = len(pair.x) * density / min(self.communicator.node_sizes)
            return rows <= _MOST_ROWS and pair.x.size + pair.dy.size <= _LARGEST_SHARE * pair.slot.array.size

        order = np.argsort(self._first_ranks, kind="stable")
        before = order[: order.tolist().index(self.communicator.rank)]
        first_row = self._samples_of_ranks(samples)[before].sum(keepdims=True)
        return self._new_factors(samples, Meeting(large_matrices(self.layout), pays, first_row))

    def _samples_of_ranks(self, samples: int) -> np.ndarray:
        size = self.communicator.size
        return np.diff(even_edge(samples, np.arange(size + 1), size))

    def use(self, factors: Factors | None) -> None:
        super().use(factors)
        if factors and factors not in self._swaps:
            self._swaps[factors] = self._swaps_for(factors)
        self._buckets.swaps = self._swaps[factors] if factors else {}

    def _swaps_for(self, factors: Factors) -> dict[int, Swap]:
        """A node's first rank sends for all of them."""
        samples = self._samples_of_ranks(factors.samples)
        cuts = np.cumsum([samples[self._first_ranks == first].sum() for first in np.unique(self._first_ranks)])[:-1]
        numbers, swaps = {start: number for number, (start, _) in enumerate(self._buckets.spans)}, {}
        for slot, *arrays in factors.pairs:
            parts = [np.split(array.reshape(factors.samples, -1), cuts) for array in arrays if self.owners.rank == 0]
            swaps[numbers[slot.start]] = Swap(self.communicator.across_nodes, parts, numbers[slot.start])
        return swaps

    @contextmanager
    def overlapping(self) -> Iterator[Callable[[int], None] | None]:
        """Learn, while backward is recorded, after which write each bucket is complete."""
        writes: list[int] = []
        offers: dict[int, int] = {}  # after a write, how many buckets may go

        def on_gradient(parameter: int) -> None:
            place = len(writes)
            writes.append(parameter)
            host(lambda: self._buckets.offer(offers[place]) if place in offers else None)

        early = self._buckets.spans[:-1]  # nothing is left to overlap with the last
        yield on_gradient if early else None
        last_write = {parameter: place for place, parameter in enumerate(writes)}
        members = (
            [slot for slot in self.layout.slots if slot.start < stop and start < slot.stop] for start, stop in early
        )
        ends = [max((last_write.get(id(slot.array), len(writes)) for slot in slots), default=0) for slots in members]
        in_order = list(itertools.accumulate(ends, max))
        offers |= {place: bisect.bisect_right(in_order, place) for place in in_order}

    def exchange(self) -> list[float]:
        is_summed = self.communicator.start_sum(self.status)
        self._buckets.finish()
        squares = self._squares_outside_factors(self.owned)
        if self.factors:
            self.waiting += self.window.wait()  # until the node's first rank has all rows
            squares += self.factors.multiply()
        start = perf_counter()
        self.communicator.wait_until(is_summed)
        self.status[SQUARES] = squares = self.window.sum(squares, column=1)
        self.waiting += perf_counter() - start
        if not squares < float(np.finfo(self.layout.dtype).max):
            self._buckets.forget_rounding()
        return self.status.tolist()

    def close(self) -> None:
        self._buckets.close()
