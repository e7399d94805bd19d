"""Several nodes: sum inside each through shared memory, then across them while backward goes on.

A gradient crosses the network once for each node. The ranks of a node share that work, and each
updates, and keeps optimizer state for, only the slices that it sent.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np

from ...core.flat import Layout
from ...kernels.runtime.tape import host
from ..communicator import Communicator
from .buckets import Buckets
from .node import NodeStrategy, Window
from .strategy import SQUARES, STATUS_SIZE, Options


class TwoLevel(NodeStrategy):
    name = "two-level"

    def __init__(self, communicator: Communicator, layout: Layout, options: Options, window: Window) -> None:
        super().__init__(communicator, layout, window)
        self._buckets = Buckets(communicator, layout, window, options.compression is not None, options.whole_parameters)
        self.status, self.owned, self._squares = np.zeros(STATUS_SIZE), self._buckets.owned, np.zeros(1)
        self._check = self._squares_tape(self.owned, self._squares)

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
        self._squares[0] = 0
        self._check.replay()
        start = perf_counter()
        self.communicator.wait_until(is_summed)
        self.status[SQUARES] = squares = self.window.sum(float(self._squares[0]), column=1)
        self.waiting += perf_counter() - start
        if not squares < float(np.finfo(self.layout.dtype).max):
            self._buckets.forget_rounding()
        return self.status.tolist()

    def close(self) -> None:
        self._buckets.close()
