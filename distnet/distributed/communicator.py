"""The ranks that work together. This class is one process; `MpiCommunicator` makes it many."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import real_number, whole_number
from ..core.errors import MismatchError
from .failures import Report
from .forks import ending_children
from .groups import Group


def default_stall_timeout() -> float:
    text = os.environ.get("DISTNET_STALL_TIMEOUT") or "1800"
    with suppress(ValueError):
        return real_number("", float(text), above=0)
    raise ValueError(f"DISTNET_STALL_TIMEOUT must be a number of seconds above 0, not {text!r}")


def on_every_rank[Error: BaseException](error: Error) -> Error:
    """Mark an error that all ranks raise at the same point, so that they are still in step."""
    vars(error)["_on_every_rank"] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    return "_on_every_rank" in vars(error)


@dataclass
class Activity:
    """What a rank is doing on one communicator, for the others to ask about."""

    count: int = 0  # of operations begun: equal on all ranks when they are in the same one
    name: str = "start-up"
    step: int | None = None
    waiting_since: float | None = None
    is_excused: bool = False  # in users' code that may take any time
    is_patient: bool = False  # waiting for such code on another rank
    failure: tuple[int, str] | None = None  # the last operation left by an error, and that error
    timeout: float = field(default_factory=default_stall_timeout)

    def __str__(self) -> str:
        return self.name if self.step is None else f"step {self.step} of {self.name}"


class Communicator:
    """`sum`, `broadcast`, `barrier` and `split` are for users. The rest belongs inside an `operation`."""

    rank, size = 0, 1
    is_oversubscribed = False
    in_callback: ClassVar[bool] = False  # rank 0 is working alone

    def __init__(self) -> None:
        self.activity = Activity()

    def sum(self, value: Any) -> Any:
        """The sum of a number or an array over all ranks, on every rank."""
        with self.operation("world().sum"):
            given = self.together(lambda: np.array(value, order="C"))
            shapes, kinds = zip(*self.all_gather((given.shape, given.dtype)), strict=True)
            kind = np.result_type(*kinds)
            if len(set(shapes)) > 1 or kind.kind not in "biufc":
                raise on_every_rank(
                    MismatchError(f"world().sum needs numbers of one shape, not {kind} of {sorted(set(shapes))}")
                )
            total = given.astype(
                np.int64 if kind.kind in "biu" and kind != np.uint64 else np.result_type(kind, np.float32)
            )
            self.sum_in_place(total)
            return total if total.ndim or isinstance(value, np.ndarray) else total.item()

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """Rank `root`'s value, which may be anything that pickles, on every rank."""
        if whole_number("root", root, least=0) >= self.size:
            raise ValueError(f"root must be below the {self.size} ranks, not {root}")
        with self.operation(f"world().broadcast from rank {root}"):
            return self.share(value, root)

    def barrier(self) -> None:
        """Return once every rank has called it."""
        with self.operation("world().barrier"):
            pass

    def split(self, members: int) -> Group:
        """Divide the ranks among so many members of an ensemble, and return this rank's group."""
        return Group(self, members)

    def part(self, parts: int, index: int) -> Communicator:
        """The ranks that give the same `index`. Each count of `parts` must always divide them in the same way."""
        return self

    @contextmanager
    def operation(self, name: str, stall_timeout: float | None = None) -> Iterator[None]:
        """A call that every rank must make. If they make different ones, the job ends and says so."""
        if self.size > 1 and Communicator.in_callback:
            raise RuntimeError(f"{name} needs every rank, but callbacks and load functions run on one alone")
        activity, before = self.activity, self.activity.timeout
        if stall_timeout is not None:
            activity.timeout = real_number("stall_timeout", stall_timeout, above=0)
        try:
            self.begin(name)
            self.meet()
            yield
        except BaseException as error:
            self.note_failure(error)
            raise
        finally:
            activity.timeout = before

    def begin(self, name: str, step: int | None = None) -> None:
        """Count an operation, without any communication."""
        activity = self.activity
        activity.count, activity.name, activity.step = activity.count + 1, name, step

    def note_failure(self, error: BaseException) -> None:
        if not is_on_every_rank(error):
            self.activity.failure = self.activity.count, "".join(traceback.format_exception(error))[-4000:]

    def meet(self) -> None:
        """Wait until every rank has begun the same operation."""

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            pass

    def sum_in_place(self, array: np.ndarray) -> None:
        """For a contiguous array of any size."""

    def sync(self) -> None:
        """A barrier inside an operation."""
        self.sum_in_place(np.zeros(1))

    def broadcast_in_place(self, array: np.ndarray, root: int = 0) -> None:
        """For a contiguous array of any size."""

    def gather_rows(self, array: np.ndarray, edges: list[int]) -> None:
        """Rank r holds `array[edges[r]:edges[r + 1]]`; give every rank all of it."""

    def share(self, value: Any, root: int = 0) -> Any:
        return value

    def all_gather(self, value: Any) -> list[Any]:
        return [value]

    def start_sum(self, array: np.ndarray) -> Callable[[], bool]:
        """Begin a sum in place, in the same order on every rank. The result says if it is done."""
        return lambda: True

    def start_swap(self, sent: dict[int, np.ndarray], received: dict[int, np.ndarray], tag: int) -> Callable[[], bool]:
        """Begin to send and receive contiguous arrays, by rank. Swaps with different tags may start in any order."""
        return lambda: True

    @property
    def node(self) -> Communicator:
        """The ranks that share this one's memory."""
        return self

    @property
    def across_nodes(self) -> Communicator:
        """The ranks that have this one's place on their nodes."""
        return self

    @property
    def node_sizes(self) -> list[int]:
        return [1]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block of local work. If it fails on one rank, all raise that error."""
        error = None
        try:
            yield
        except Exception as caught:
            if self.size == 1:
                raise
            error = caught
        self.sum_in_place(failures := np.array([error is not None], np.int64))
        if failures[0]:
            report = next(filter(None, self.all_gather(None if error is None else Report(error, self.rank))))
            if error is not None and report.is_like(error):
                raise on_every_rank(error)
            # Errors of different kinds would send the ranks into different `except` clauses.
            raise on_every_rank(report.rebuilt()) from error

    def together[Result](self, work: Callable[[], Result]) -> Result:
        """`work()`, inside `failing_together`."""
        if self.size == 1:
            return work()
        with self.failing_together():
            return work()

    @contextmanager
    def waiting_patiently(self, is_patient: bool = True) -> Iterator[None]:
        """A block in which this rank waits for users' code that another rank runs alone."""
        self.activity.is_patient = is_patient
        try:
            yield
        finally:
            self.activity.is_patient = False

    def run_alone[Result](self, work: Callable[[], Result], patiently: bool = True) -> Result:
        """Run code that must not wait for other ranks. If `patiently`, they wait however long it takes."""
        was_alone, Communicator.in_callback = Communicator.in_callback, True
        self.activity.is_excused = patiently
        try:
            with ending_children():
                return work()
        finally:
            Communicator.in_callback, self.activity.is_excused = was_alone, False

    def on_first_rank[Result](self, work: Callable[[], Result], patiently: bool = False) -> Result:
        """Run `work` on rank 0 alone. Every rank gets its result, or raises its error."""
        result, error = _attempt(lambda: self.run_alone(work, patiently)) if self.rank == 0 else (None, None)
        with self.waiting_patiently(patiently):
            own = Report(error, self.rank) if error is not None and self.size > 1 else None
            result, report = self.share((result, own))
        if error is not None or report:
            raise on_every_rank(report.rebuilt() if error is None else error)
        return result


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


SINGLE = Communicator()
