"""Record the kernels that Python code launches, then repeat them without that code.

Layers are ordinary Python that calls kernels. The first step of each batch size runs them while a
tape listens; later steps replay the tape, natively except for what was passed to `host`.
"""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from . import threads
from .cache import Code
from .launch import NEXT, Kernel, linked, on_this_thread
from .processor import LINE_BYTES
from .repetition import OWN_ADDRESS, TURN, Repetition, advance
from .spreading import Scratch, spread
from .workspace import Workspace, aligned_empty

# Vector operations that repay handing out a part, also where its data must move between two caches.
_WORK_PER_THREAD = 16_000


class _Span(NamedTuple):
    """Records that follow each other on a tape."""

    start: int
    stop: int
    is_parallel: bool


class _HostLoop(NamedTuple):
    repetition: Repetition
    body: list[_Entry]
    advance: _Span


type _Entry = _Span | _HostLoop | Callable[[], object]


class Listener(Protocol):
    """What `launch`, `host` and `repeated` report to."""

    def add_record(self, words: list[int | Code], arrays: dict[int, np.ndarray], is_parallel: bool) -> None: ...

    def add_host_call(self, function: Callable[[], object]) -> None: ...

    def repeating(self, repetition: Repetition) -> AbstractContextManager[None]: ...


class Tape:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._steps: list[Callable[[], object]] = []
        self._kept: list[np.ndarray] = []
        self._recordings: list[tuple[np.ndarray, list[int]]] = []  # the words, and the places of their pointers
        self.calls_python = False
        # The recording in progress.
        self._words: list[int | Code] = []
        self._entries: list[_Entry] = []
        self._own_addresses: list[int] = []  # places of words that point at words, by their offset so far
        self._pointers: list[int] = []  # places of words that point at arrays
        self._repetitions: list[Repetition] = []
        self._scratch: Scratch | None = None

    @contextmanager
    def recording(self, run: bool = True) -> Iterator[None]:
        """Listen to the kernels launched inside. With `run=False` they wait for `replay`, and compile at the end."""
        try:
            with directed(self, self._workspace, run):
                yield
            words = np.frombuffer(linked(self._words), np.int64).copy()
            words[self._own_addresses] += words.ctypes.data
            self._recordings.append((words, self._pointers))
            self._steps += [_step(entry, words) for entry in self._entries]
        finally:
            self._words, self._entries, self._own_addresses, self._pointers = [], [], [], []

    @property
    def is_spreading(self) -> bool:
        return self._scratch is not None

    def replay(self) -> None:
        for step in self._steps:
            step()

    def pointers_into(self, array: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Words, and places among them. Adding a distance to those has the kernels read another such array."""
        low, high = byte_bounds(array)
        for words, pointers in self._recordings:
            places = np.array(pointers, np.int64)
            yield words, places[(low <= words[places]) & (words[places] < high)]

    def add_record(self, words: list[int | Code], arrays: dict[int, np.ndarray], is_parallel: bool) -> None:
        self._add(self._write(words, arrays, is_parallel))

    def add_host_call(self, function: Callable[[], object]) -> None:
        self.calls_python = True
        self._add(function)

    def _write(self, words: list[int | Code], arrays: dict[int, np.ndarray], is_parallel: bool) -> _Span:
        start = len(self._words)
        self._words += words
        for place, array in arrays.items():
            if not (self._scratch and self._scratch.note(start + place, array)):
                self._pointers.append(start + place)
                self._kept += [] if self._workspace.holds(array) else [array]
        for repetition in self._repetitions:
            for place, array in arrays.items():
                repetition.note(start + place, array)
        return _Span(start, len(self._words), is_parallel)

    def _add(self, entry: _Entry) -> None:
        last = self._entries[-1] if self._entries else None
        if isinstance(entry, _Span) and isinstance(last, _Span):
            self._entries[-1] = _Span(last.start, entry.stop, last.is_parallel or entry.is_parallel)
        else:
            self._entries.append(entry)

    @contextmanager
    def repeating(self, repetition: Repetition) -> Iterator[None]:
        start, outer, self._entries = len(self._words), self._entries, []
        self._repetitions.append(repetition)
        try:
            yield
        finally:
            self._repetitions.pop()
            body, self._entries = self._entries, outer
        if not body or not repetition.count:
            self._erase_from(start)
            return
        native = body[0] if len(body) == 1 and isinstance(body[0], _Span) else None
        end = self._write_advance(repetition, native)
        self._add(_HostLoop(repetition, body, end) if native is None else native._replace(stop=end.stop))

    @contextmanager
    def spreading(self, repetition: Repetition) -> Iterator[None]:
        """The record that runs the body stands before it, and is filled in after it."""

        def record(length: int, moves: np.ndarray, scratch: np.ndarray, room: np.ndarray) -> Any:
            tables = (moves, len(moves)), (scratch, len(scratch)), (room, room.shape[1])
            return spread.record((8 * here, (start - here, length), repetition.count, *tables), len(room))

        here = start = len(self._words)
        self._words += record(0, *[np.zeros((0, 0), np.int64)] * 3)[0]
        start, outer, self._entries, self._scratch = len(self._words), self._entries, [], (scratch := Scratch())
        self._repetitions.append(repetition)
        try:
            with directed(self, scratch, run=False):
                yield
        finally:
            self._repetitions.pop()
            self._entries, self._scratch = outer, None
        length, threads_used = len(self._words) - start, min(threads.thread_count(), repetition.count)
        first = -(-8 * length // LINE_BYTES) * LINE_BYTES  # of the scratch memory, which follows the records
        room = self._workspace.empty((threads_used, (first + scratch.size) // 8), np.int64)
        moves = np.array([(place - start, stride) for place, stride in repetition.moves], np.int64)
        inner = [(place - start, self._words[place] - 8 * start) for place in self._own_addresses if place >= start]  # type: ignore[operator]
        places = np.array([(place - start, first + offset) for place, offset in scratch.places] + inner, np.int64)
        self._words[here:start] = record(length, moves, places, room)[0]
        self._words[here + NEXT] = len(self._words) - here
        self._own_addresses.append(here + OWN_ADDRESS)
        self._kept += moves, places
        self._add(_Span(here, len(self._words), threads_used > 1))

    def _erase_from(self, start: int) -> None:
        del self._words[start:]
        self._pointers = [place for place in self._pointers if place < start]
        self._own_addresses = [place for place in self._own_addresses if place < start]
        for repetition in self._repetitions:
            repetition.moves = [move for move in repetition.moves if move[0] < start]

    def _write_advance(self, repetition: Repetition, native_body: _Span | None) -> _Span:
        here = len(self._words)
        moves = np.array([(place - here, stride) for place, stride in repetition.moves], np.int64)
        arguments = 8 * here, repetition.index, repetition.count, (moves, len(moves)), 0, 0
        words, arrays = advance.record(arguments, 1)
        words[-2:] = native_body.start - here if native_body else words[NEXT], words[NEXT]
        self._own_addresses.append(here + OWN_ADDRESS)
        if self._scratch:  # each thread counts its own turns, in one more word of its copy of the record
            self._own_addresses.append(here + TURN)
            words[TURN], words[NEXT], words[-1] = 8 * (here + len(words)), len(words) + 1, len(words) + 1
            words.append(0)
            del arrays[TURN]
        return self._write(words, arrays, False)


def _step(entry: _Entry, words: np.ndarray) -> Callable[[], object]:
    if isinstance(entry, _Span):
        return threads.program(words[entry.start : entry.stop], entry.is_parallel)
    if isinstance(entry, _HostLoop):
        return entry.repetition.on_host([_step(each, words) for each in entry.body], _step(entry.advance, words))
    return entry


class _Current(threading.local):
    tape: Listener | None = None
    workspace: Workspace | None = None
    run = True


_current = _Current()


@contextmanager
def directed(tape: Listener | None, workspace: Workspace | None, run: bool) -> Iterator[None]:
    before = _current.tape, _current.workspace, _current.run
    _current.tape, _current.workspace, _current.run = tape, workspace, run
    try:
        yield
    finally:
        _current.tape, _current.workspace, _current.run = before


def unrecorded(workspace: Workspace | None = None) -> Any:
    """A block whose kernels run at once and reach no tape."""
    return directed(None, workspace, True)


def launch(kernel: Kernel, *arguments: Any, work: int = 0) -> None:
    """Run a kernel. `work`, a rough count of vector operations, sets how many threads it gets."""
    parts = max(1, work // _WORK_PER_THREAD)
    words, arrays = kernel.record(arguments, parts)
    if _current.run and parts > 1:
        threads.program(np.frombuffer(linked(words), np.int64), True)()
    elif _current.run:
        on_this_thread(linked(words))()
    if tape := _current.tape:
        tape.add_record(words, arrays, parts > 1)


def is_shared_out(work: int) -> bool:
    """Whether `launch` may give this much work to several threads."""
    return work >= 2 * _WORK_PER_THREAD


@contextmanager
def repeated(count: int, moving: Sequence[tuple[np.ndarray, int]] = ()) -> Iterator[Repetition]:
    """Record a block once, to run `count` times. It may hold host calls and other such blocks.

    `moving` pairs views for the first turn with strides in bytes. Each kernel argument that lies within the
    byte bounds of such a view moves on by its stride each turn.
    """
    if _current.tape is None or _current.workspace is None or _current.run:
        raise RuntimeError("repeated() works only inside Tape.recording(run=False)")
    if operator.index(count) < 0:
        raise ValueError(f"a block cannot run {count} times")
    # Later turns read again what the body has let go of, so its scratch must not take that place.
    leases = _current.workspace.leases()
    with _current.tape.repeating(repetition := Repetition(count, moving)):
        yield repetition
    leases.clear()


def threads_at_hand() -> int:
    """How many threads a `spread_out` block would get here."""
    return threads.thread_count() if isinstance(_current.tape, Tape) and not _current.tape.is_spreading else 1


def spread_out(count: int, moving: Sequence[tuple[np.ndarray, int]]) -> AbstractContextManager[None]:
    """Like `repeated`, for turns that may run side by side. The block may hold no host call."""
    if not isinstance(_current.tape, Tape) or _current.run:
        raise RuntimeError("spread_out() works only inside Tape.recording(run=False)")
    return _current.tape.spreading(Repetition(count, moving))


def host(function: Callable[[], object]) -> None:
    """Call Python at this point of every replay. It must write its results in place."""
    if _current.tape:
        _current.tape.add_host_call(function)
    if _current.run:
        with unrecorded():
            function()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Scratch memory with any content, which stays in place for every replay."""
    return _current.workspace.empty(shape, dtype) if _current.workspace else aligned_empty(shape, dtype)
