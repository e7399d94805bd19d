"""Sum a window's gradients in two levels: through shared memory inside each node, then across the nodes."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from ...core.flat import ALIGNMENT, Layout, Slot, Span
from ...kernels.barrier import WORDS_PER_MEMBER
from ...kernels.elementwise import Summed, assign
from ...kernels.runtime.atomics import read_shared, write_shared
from ...kernels.runtime.launch import Kernel
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.tracing import loop, minimum
from ...kernels.runtime.workspace import Workspace
from ..communicator import Communicator
from ..memory import shared_bytes
from ..transfer import BFLOAT16, Poller, Rounding, Swap, Transfer
from .node import Window

_BUCKET_BYTES, _BUCKET_BYTES_FOR_EACH_RANK = 1 << 19, 1 << 14
_NAP_SECONDS = 0.0004


@Kernel
def _count_up(_task: Any, counts: Any, member: int, count: Any) -> None:
    write_shared(counts, member * WORDS_PER_MEMBER, count[0])


@Kernel
def _least(_task: Any, counts: Any, members: int, out: Any) -> None:
    out[0] = read_shared(counts, 0)
    for member in loop(1, members):
        out[0] = minimum(out[0], read_shared(counts, member * WORDS_PER_MEMBER))


def large_matrices(layout: Layout) -> list[Slot]:
    return [slot for slot in layout.slots if slot.array.ndim == 2 and slot.array.nbytes >= _BUCKET_BYTES]


def bucket_spans(layout: Layout, ranks: int, alone: Sequence[Slot] = ()) -> list[Span]:
    """Whole parameters, last first, since that is the order in which backward finishes them."""
    spans, stop, least = [], layout.size, max(_BUCKET_BYTES, ranks * _BUCKET_BYTES_FOR_EACH_RANK)
    cuts = {edge for slot in alone for edge in (slot.start, -(-slot.stop // ALIGNMENT) * ALIGNMENT)}
    for slot in reversed(layout.slots):
        if (stop - slot.start) * layout.dtype.itemsize >= least or slot.start in cuts or slot is layout.slots[0]:
            spans.append((slot.start, stop))
            stop = slot.start
    return spans


class Buckets:
    """A node's ranks share each bucket. Each ends with the sum of its `owned` spans in its own gradient.

    Buckets go in one fixed order, each once the whole node has offered it. An offer never waits: another
    rank of the node may be in a sum of its own, such as batch norm's, that needs this one.
    """

    def __init__(
        self,
        communicator: Communicator,
        layout: Layout,
        window: Window,
        compressed: bool,
        whole_parameters: bool = False,
        rounding: Rounding = BFLOAT16,
        alone: Sequence[Slot] = (),
    ) -> None:
        node, senders = communicator.node, min(communicator.node_sizes)
        self.spans, self._node = bucket_spans(layout, communicator.size, alone), node
        self.swaps: dict[int, Swap] = {}  # that go in place of some buckets' sums in this step
        self.owned = [
            layout.split(span, senders, whole_parameters)[node.rank] for span in self.spans if node.rank < senders
        ]
        self._work: list[tuple[Tape, Transfer]] = []
        for number, span in enumerate(self.owned):
            terms, add_node = window.gradients[:, slice(*span)], Tape(Workspace())
            with add_node.recording(run=False):
                if node.size > 1:
                    assign(terms[node.rank], Summed(terms))
            transfer = Transfer(communicator.across_nodes, terms[node.rank], compressed, number, rounding)
            self._work.append((add_node, transfer))

        counts = shared_bytes(communicator, 8 * node.size * WORDS_PER_MEMBER)
        if counts is None:
            raise MemoryError("a node has no shared memory left")
        self._offered, self._offered_by_all = np.zeros((2, 1), np.int64)  # counted over all steps
        self._publish = _count_up.bind(counts.view(np.int64), node.rank, self._offered)
        self._look = _least.bind(counts.view(np.int64), node.size, self._offered_by_all)
        self._earlier = self._started = 0
        self._under_way: deque[Transfer | Swap] = deque()
        self._poll = Poller()
        self._lock, self._is_helped, self._failure = threading.Lock(), False, list[Exception]()
        self._helper: threading.Thread | None = None
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._dismiss = weakref.finalize(self, self._calls.put, None)

    def offer(self, count: int) -> None:
        """The first `count` buckets are complete on this rank. They travel while it goes on computing."""
        self._note_offer(count)
        if self._work and not self._advance() and not self._is_helped:
            if self._helper is None:
                self._helper = threading.Thread(
                    target=_serve, args=(self._calls,), name="distnet-transfer", daemon=True
                )
                self._helper.start()
            self._is_helped = True
            self._calls.put(self._keep_moving)

    def finish(self) -> None:
        self._is_helped = False
        self._note_offer(len(self.spans))
        self._node.wait_until(lambda: self._poll(self._advance))
        with self._lock:
            self._earlier, self._started = self._earlier + len(self.spans), 0
        if self._failure:
            raise self._failure.pop()

    def forget_rounding(self) -> None:
        for _, transfer in self._work:
            transfer.forget_rounding()

    def close(self) -> None:
        self._is_helped = False
        self._dismiss()
        if self._helper:
            self._helper.join()

    def _note_offer(self, count: int) -> None:
        self._offered[0] = self._earlier + count
        self._publish()

    def _advance(self) -> bool:
        """Do what can be done now, and say whether all that this rank has offered is summed."""
        with self._lock:
            offered = min(len(self._work), int(self._offered[0]) - self._earlier)
            if self._started < offered:
                self._look()
                for add_node, transfer in self._work[self._started : int(self._offered_by_all[0]) - self._earlier]:
                    if self._started not in self.swaps:
                        add_node.replay()
                    self._under_way.append(self.swaps.get(self._started, transfer))
                    self._under_way[-1].start()
                    self._started += 1
            while self._under_way and self._under_way[0].advance():
                self._under_way.popleft()
            return self._started >= offered and not self._under_way

    def _keep_moving(self) -> None:
        """MPI advances a transfer only while some thread is calling it."""
        try:
            while self._is_helped:
                time.sleep(_NAP_SECONDS)
                if self._poll(lambda: not self._is_helped or self._advance()):
                    break
        except Exception as error:
            self._failure.append(error)
        self._is_helped = False


def _serve(calls: SimpleQueue[Any]) -> None:
    """Holds no reference between steps, so that a trainer that was never closed can be freed."""
    while call := calls.get():
        call()
        del call
