"""Many ranks through MPI.

Collective calls are non-blocking, so that waiting ranks can leave their core to others.
"""

import functools
import itertools
import os
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.errors import LaunchError
from . import cores, launcher
from .communicator import SINGLE, Activity, Communicator
from .mpi import MPI, abort
from .watch import EXIT, Watch, Watchman

_MOST_BYTES = 1 << 30  # in one message: some libraries refuse counts from 2**31
_SMALL_OBJECT = 1024  # bytes, sent along with their length
_SPIN_SECONDS, _LONGEST_NAP = 0.05, 0.002
_IDLE_TEST_SECONDS = 2e-5  # a test of a request takes longer only if it moves data, which over TCP nothing else does


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    flat, step = array.reshape(-1), _MOST_BYTES // array.itemsize
    return (flat[start : start + step] for start in range(0, flat.size, step))


class _Group(Communicator):
    """The collective calls. Parts of a communicator share its activity, and so its watch."""

    def __init__(self, comm: Any, activity: Activity) -> None:
        self._comm, self.activity = comm, activity
        self.rank, self.size = comm.rank, comm.size

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        if is_done():
            return
        start = asked = self.activity.waiting_since = time.monotonic()
        try:
            while not is_done():
                now = time.monotonic()
                waited, is_data_moving = now - start, now - asked > _IDLE_TEST_SECONDS
                if waited > _SPIN_SECONDS and not is_data_moving:
                    time.sleep(min(waited / 2000, _LONGEST_NAP))
                elif self.is_oversubscribed or waited > 1e-4:
                    os.sched_yield()
                asked = time.monotonic()
        finally:
            self.activity.waiting_since = None

    def start_sum(self, array: np.ndarray) -> Callable[[], bool]:
        requests = [self._comm.Iallreduce(MPI.IN_PLACE, piece, MPI.SUM) for piece in _pieces(array)]
        return functools.partial(MPI.Request.Testall, requests)

    def start_swap(self, sent: dict[int, np.ndarray], received: dict[int, np.ndarray], tag: int) -> Callable[[], bool]:
        requests = [
            start(piece, rank, tag)
            for start, arrays in ((self._comm.Irecv, received), (self._comm.Isend, sent))
            for rank, array in arrays.items()
            for piece in _pieces(array)
        ]
        return functools.partial(MPI.Request.Testall, requests)

    def sum_in_place(self, array: np.ndarray) -> None:
        self.wait_until(self.start_sum(array))

    def broadcast_in_place(self, array: np.ndarray, root: int = 0) -> None:
        for piece in _pieces(array):
            self.wait_until(self._comm.Ibcast([piece.view(np.uint8), MPI.BYTE], root).Test)

    def gather_rows(self, array: np.ndarray, edges: list[int]) -> None:
        if array.nbytes > _MOST_BYTES:
            for root, (start, stop) in enumerate(itertools.pairwise(edges)):
                self.broadcast_in_place(array[start:stop], root)
        elif array.nbytes:
            offsets = np.array(edges) * (array.nbytes // len(array))
            layout = [array.reshape(-1).view(np.uint8), np.diff(offsets), offsets[:-1], MPI.BYTE]
            self.wait_until(self._comm.Iallgatherv(MPI.IN_PLACE, layout).Test)

    def share(self, value: Any, root: int = 0) -> Any:
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == root else b""
        first = bytearray(len(content).to_bytes(8) + content[:_SMALL_OBJECT].ljust(_SMALL_OBJECT))
        self.broadcast_in_place(np.frombuffer(first, np.uint8), root)
        received: Any = first[8:]
        if (length := int.from_bytes(first[:8])) > _SMALL_OBJECT:
            received = np.frombuffer(content, np.uint8) if self.rank == root else np.empty(length, np.uint8)
            self.broadcast_in_place(received, root)
        return value if self.rank == root else pickle.loads(received)

    def all_gather(self, value: Any) -> list[Any]:
        content = np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
        lengths = np.zeros(self.size + 1, np.int64)
        lengths[self.rank + 1] = len(content)
        self.sum_in_place(lengths)
        edges = lengths.cumsum().tolist()
        joined = np.empty(edges[-1], np.uint8)
        joined[edges[self.rank] : edges[self.rank + 1]] = content
        self.gather_rows(joined, edges)
        return [pickle.loads(joined[start:stop].data) for start, stop in itertools.pairwise(edges)]


class MpiCommunicator(_Group):
    """Works on private copies of the user's communicator, so their own messages never mix with it."""

    def __init__(self, comm: Any) -> None:
        super().__init__(comm, Activity())
        self._control, self._comm = self._copy(comm), self._copy(comm)
        self.watch = Watch(self.activity, self.rank, self.size, self._send, self._receive, abort)
        self._sending: list[Any] = []
        self._parts: dict[int, Any] = {}  # kept, since MPI runs out of communicators
        _watchman().add(self.watch)
        self.activity.waiting_since = time.monotonic()  # splitting has no non-blocking form
        self._node = _Group(self._comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank), self.activity)
        self._across_nodes = _Group(self._comm.Split(self._node.rank, self.rank), self.activity)
        self.activity.waiting_since = None
        self._node_sizes = [size for size in self.all_gather(self._node.size * (self._node.rank == 0)) if size]
        self.watch.neighbours = dict(self._node.all_gather((self.rank, os.getpid())))
        self._share_cores()

    def _copy(self, comm: Any) -> Any:
        copy, request = comm.Idup()
        deadline = time.monotonic() + self.activity.timeout
        self.wait_until(lambda: request.Test() or time.monotonic() > deadline)
        if request:
            abort(f"distnet: rank {self.rank} waited {self.activity.timeout:g} s for the other ranks to call distnet\n")
        return copy

    def _share_cores(self) -> None:
        own, launch = cores.allowed_cores(), launcher.detect()
        machine = cores.machine()
        neighbours = [theirs for where, theirs in self.all_gather((machine, own)) if where == machine]
        unseen = ((launch and launch.ranks_on_node) or 0) - len(neighbours)  # in other communicators
        share = cores.fair_share(own, neighbours + [own] * unseen)
        for group in (self, self._node, self._across_nodes):
            group.is_oversubscribed = share < 1
        if unseen <= 0:
            cores.use_cores(share, len(neighbours), limit_blas=True)

    @property
    def node(self) -> Communicator:
        return self._node

    @property
    def across_nodes(self) -> Communicator:
        return self._across_nodes

    @property
    def node_sizes(self) -> list[int]:
        return self._node_sizes

    def part(self, parts: int, index: int) -> Communicator:
        if parts == 1:
            return self
        if parts not in self._parts:
            self._parts[parts] = self._comm.Split(index, self.rank)
        return wrap(self._parts[parts]) or SINGLE

    def begin(self, name: str, step: int | None = None) -> None:
        if _is_forked:
            raise RuntimeError(f"{name} needs the ranks of the job, and a forked process is not one of them")
        super().begin(name, step)

    def start_meeting(self) -> Callable[[], bool]:
        """If the operations differ this never completes, and the watch ends the job with their names."""
        code = zlib.crc32(self.activity.name.encode())
        codes = np.array([code, -code], np.int64)
        request = self._control.Iallreduce(MPI.IN_PLACE, codes, MPI.MAX)
        return lambda: request.Test() and codes[0] == -codes[1]

    def meet(self) -> None:
        self.wait_until(self.start_meeting())

    def _send(self, message: Any, rank: int) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending.append(self._control.isend(message, rank))

    def _receive(self) -> Any:
        # A first probe may only move a message into view.
        message = self._control.improbe() or self._control.improbe()
        return message and message.recv()

    def free(self) -> None:
        _watchman().remove(self.watch)
        for comm in (self._control, self._comm, self._node._comm, self._across_nodes._comm, *self._parts.values()):
            comm.Free()


_alive: dict[int, MpiCommunicator] = {}
_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _watchman() -> Watchman:
    # MPI deletes COMM_SELF's attributes first thing in a script's own MPI.Finalize().
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: leave()), True)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise LaunchError(
            "distnet watches for stalled ranks from a second thread, which needs MPI_THREAD_MULTIPLE; "
            "leave mpi4py.rc.thread_level at its default, and use an MPI library built with threads"
        )
    return Watchman()


@functools.cache
def _key() -> int:
    def free(_comm: Any, _key: int, serial: int) -> None:
        if communicator := _alive.pop(serial, None):
            communicator.free()

    return MPI.Comm.Create_keyval(delete_fn=free)


def wrap(comm: Any) -> Communicator | None:
    """The communicator for `comm` or the world, made once and freed with it; `None` for one rank."""
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise TypeError(f"comm must be an mpi4py communicator that holds this rank, or a world().split, not {comm!r}")
    if comm.size == 1:
        return None
    if (serial := comm.Get_attr(_key())) is None:
        communicator = MpiCommunicator(comm)
        _alive[serial := id(communicator)] = communicator
        comm.Set_attr(_key(), serial)
    return _alive[serial]


def leave() -> None:
    """Stay until every rank exits, to tell any that still waits for this one that it is gone."""
    communicators = list(_alive.values())
    _alive.clear()
    if not communicators or _is_forked or MPI.Is_finalized():
        return
    for communicator in communicators:
        communicator.begin(EXIT)
        communicator.activity.is_patient = True  # the others may have work of their own to finish
    meetings = [communicator.start_meeting() for communicator in communicators]
    for communicator, has_met in zip(communicators, meetings, strict=True):
        communicator.wait_until(has_met)
    _watchman().stop()
