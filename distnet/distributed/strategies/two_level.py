"""Several nodes: sum inside each through shared memory, then across them while backward goes on.

A gradient crosses the network once for each node. The ranks of a node share that work, and each
updates, and keeps optimizer state for, only the slices that it sent.
"""

import bisect
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ...core.flat import Layout, Span
from ...kernels.elementwise import Summed, assign
from ...kernels.runtime.tape import Tape, host
from ...kernels.runtime.workspace import Workspace
from ..communicator import Communicator
from .node import NodeStrategy, Window
from .strategy import SQUARES, STATUS_SIZE, Options, Transfer

_BUCKET_BYTES = 1 << 19
_OVERLAP_BYTES = 1 << 21  # below this a transfer is over before a helper thread would wake
_PROGRESS_NAP = 0.0003


@dataclass
class _Bucket:
    span: Span
    add_node: Tape
    transfer: Transfer | None


def _bucket_spans(layout: Layout) -> list[Span]:
    """Whole parameters, last first, since that is the order in which backward finishes them."""
    spans, stop = [], layout.size
    for slot in reversed(layout.slots):
        if (stop - slot.start) * layout.dtype.itemsize >= _BUCKET_BYTES or slot is layout.slots[0]:
            spans.append((slot.start, stop))
            stop = slot.start
    return spans


class TwoLevel(NodeStrategy):
    name = "two-level"

    def __init__(self, communicator: Communicator, layout: Layout, options: Options, window: Window) -> None:
        super().__init__(communicator, layout, window)
        self.status, self.owned, self._buckets = np.zeros(STATUS_SIZE), [], []
        senders, place = min(communicator.node_sizes), communicator.node.rank
        for start, stop in _bucket_spans(layout):
            bucket = _Bucket((start, stop), Tape(Workspace()), None)
            self._buckets.append(bucket)
            if place < senders:
                self.owned.append(layout.split((start, stop), senders, options.whole_parameters)[place])
                own = slice(*self.owned[-1])
                bucket.transfer = Transfer(
                    communicator.across_nodes, self.gradient[own], options.compression is not None
                )
                with bucket.add_node.recording(run=False):
                    if communicator.node.size > 1:
                        assign(self.gradient[own], Summed(window.gradients[:, own]))
        self._sent = 0
        self._squares = np.zeros(1)
        self._check = self._squares_tape(self.owned, self._squares)
        self._in_flight, self._closed = threading.Event(), False
        if place < senders and layout.size * layout.dtype.itemsize >= _OVERLAP_BYTES:
            threading.Thread(target=self._keep_moving, name="distnet-transfer", daemon=True).start()

    @contextmanager
    def overlapping(self) -> Iterator[Callable[[int], None] | None]:
        """Learn, while backward is recorded, after which write each bucket is complete."""
        writes: list[int] = []
        ready: list[int] = []  # after each write, how many buckets may go

        def on_gradient(parameter: int) -> None:
            place = len(writes)
            writes.append(parameter)
            host(lambda: self._send_up_to(ready[place] if ready else 0))

        yield on_gradient
        last_write = {parameter: place for place, parameter in enumerate(writes)}
        members = ([s for s in self.layout.slots if b.span[0] <= s.start < b.span[1]] for b in self._buckets)
        ends = [max((last_write.get(id(s.array), len(writes)) for s in slots), default=0) for slots in members]
        in_order = list(itertools.accumulate(ends, max))
        ready += [bisect.bisect_right(in_order, place) for place in range(len(writes))]

    def _send_up_to(self, count: int) -> None:
        """Buckets go in one fixed order, whenever each rank happens to finish them."""
        while self._sent < count:
            bucket = self._buckets[self._sent]
            self.waiting += self.window.wait()
            bucket.add_node.replay()
            if bucket.transfer:
                bucket.transfer.start()
            self._sent += 1
            self._in_flight.set()

    def _keep_moving(self) -> None:
        """MPI advances a transfer only while some thread is calling it."""
        while self._in_flight.wait() and not self._closed:
            self.communicator.across_nodes.progress()
            time.sleep(_PROGRESS_NAP)

    def exchange(self) -> list[float]:
        self._send_up_to(len(self._buckets))
        self._in_flight.clear()
        is_summed = self.communicator.start_sum(self.status)
        for bucket in self._buckets:
            if bucket.transfer:
                bucket.transfer.finish()
        self._sent, self._squares[0] = 0, 0
        self._check.replay()
        start = time.perf_counter()
        self.communicator.wait_until(is_summed)
        self.status[SQUARES] = self.window.sum(float(self._squares[0]), column=1)
        self.waiting += time.perf_counter() - start
        return self.status.tolist()

    def close(self) -> None:
        self._closed = True
        self._in_flight.set()
