"""Record the kernels that Python code launches, then repeat them without that code.

Layers are ordinary Python that calls kernels. The first step of each batch size runs them while a
tape listens; later steps replay the tape, natively except for what was passed to `host`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import threads
from .launch import Kernel
from .workspace import Workspace, aligned_empty

# Vector operations that repay handing out a part, also where its data must move between two caches.
_WORK_PER_THREAD = 16_000


class Tape:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._steps: list[Callable[[], object]] = []
        self._records: list[bytes] = []
        self._parallel = False
        self._kept: list[np.ndarray] = []

    @contextmanager
    def recording(self, run: bool = True) -> Iterator[None]:
        """Listen to the kernels launched inside. With `run=False` they wait for `replay`."""
        with _directed(self, self._workspace, run):
            yield
        self._close_program()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _add_record(self, record: bytes, arrays: list[np.ndarray], parallel: bool) -> None:
        self._records.append(record)
        self._parallel |= parallel
        self._kept += [array for array in arrays if not self._workspace.holds(array)]

    def _add_call(self, function: Callable[[], object]) -> None:
        self._close_program()
        self._steps.append(function)

    def _close_program(self) -> None:
        if self._records:
            self._steps.append(threads.program(self._records, self._parallel))
        self._records, self._parallel = [], False


class _Current(threading.local):
    tape: Tape | None = None
    workspace: Workspace | None = None
    run = True


_current = _Current()


@contextmanager
def _directed(tape: Tape | None, workspace: Workspace | None, run: bool) -> Iterator[None]:
    before = _current.tape, _current.workspace, _current.run
    _current.tape, _current.workspace, _current.run = tape, workspace, run
    try:
        yield
    finally:
        _current.tape, _current.workspace, _current.run = before


def unrecorded(workspace: Workspace | None = None) -> Any:
    """A block whose kernels run at once and reach no tape."""
    return _directed(None, workspace, True)


def launch(kernel: Kernel, *arguments: Any, work: int = 0) -> None:
    """Run a kernel. `work`, a rough count of vector operations, sets how many threads it gets."""
    arrays: list[np.ndarray] = []
    parts = max(1, work // _WORK_PER_THREAD)
    record = kernel.record(arguments, parts, arrays)
    if _current.run:
        threads.program([record], parts > 1)()
    if _current.tape:
        _current.tape._add_record(record, arrays, parts > 1)


def host(function: Callable[[], object]) -> None:
    """Call Python at this point of every replay. It must write its results in place."""
    if _current.tape:
        _current.tape._add_call(function)
    if _current.run:
        with unrecorded():
            function()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Scratch memory with any content, which stays in place for every replay."""
    return _current.workspace.empty(shape, dtype) if _current.workspace else aligned_empty(shape, dtype)
