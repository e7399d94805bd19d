"""End a job whose ranks wait for one that has exited, frozen or gone another way, and name it.

A thread on each rank answers questions about what that rank is doing. A rank that has waited a
second asks the next one, which reveals exits and skipped calls at once. One that has waited for
its whole timeout asks them all. While ranks keep in step, no message is sent.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..kernels.runtime.cache import compiling
from .communicator import Activity

EXIT = "exit"
_TICK, _FIRST_QUESTION, _LEAST_SILENCE = 0.1, 1.0, 600.0  # seconds


@dataclass
class _Answer:
    rank: int
    host: str
    activity: Activity
    unexcused_for: float

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"


class Watch:
    def __init__(
        self,
        activity: Activity,
        rank: int,
        size: int,
        send: Callable[[Any, int], None],
        receive: Callable[[], Any],
        abort: Callable[[str], None],
    ) -> None:
        self._activity, self._rank, self._size = activity, rank, size
        self._send, self._receive, self._abort = send, receive, abort
        self._excused_at = self._asked_next_at = self._roll_call_cleared_at = float("-inf")
        self._next_has_answered = True
        self._roll_call: tuple[float, float] | None = None  # the wait that it is about, and when it began
        self._answers: dict[int, _Answer] = {}
        self._all_answered_at = float("-inf")
        self.neighbours: dict[int, int] = {}  # the process number of each rank on this node

    def tick(self, now: float) -> None:
        own = Activity(**vars(self._activity).copy())  # at one instant, so that its count and name belong together
        if own.is_excused or compiling.is_set():
            self._excused_at = now
        while (message := self._receive()) is not None:
            if isinstance(message, _Answer):
                self._answers[message.rank] = message
                self._next_has_answered |= message.rank == (self._rank + 1) % self._size
                self._check_path(own, message, now)
            else:
                self._send(_Answer(self._rank, socket.gethostname(), own, now - self._excused_at), message)
        if self._roll_call and self._roll_call[0] != own.waiting_since:
            self._roll_call = None
        if own.waiting_since is not None:
            self._inquire(own, own.waiting_since, now)

    def _inquire(self, own: Activity, since: float, now: float) -> None:
        is_time_to_ask = now - max(since, self._asked_next_at) > _FIRST_QUESTION
        if is_time_to_ask and self._next_has_answered and own.name != EXIT:
            self._asked_next_at, self._next_has_answered = now, False
            self._send(self._rank, (self._rank + 1) % self._size)
        # Higher ranks hold back a little, so that thousands do not all ask at once.
        patience = own.timeout * (1 + 0.02 * self._rank.bit_length())
        if self._roll_call is None and now - max(since, self._roll_call_cleared_at) > patience:
            self._roll_call, self._answers = (since, now), {}
            for rank in set(range(self._size)) - {self._rank}:
                self._send(self._rank, rank)
        elif self._roll_call and now - self._roll_call[1] > min(30, max(2, own.timeout / 10)):
            self._roll_call, self._roll_call_cleared_at = None, now
            self._judge_roll_call(own, since, now)

    def _check_path(self, own: Activity, other: _Answer, now: float) -> None:
        """End the job if the other rank can never join this one's operation."""
        theirs = other.activity
        if own.waiting_since is None or now - own.waiting_since < _FIRST_QUESTION or own.name == EXIT:
            return
        if theirs.failure and theirs.failure[0] == own.count:
            self._end(own, f"{other} left it with this error:\n{theirs.failure[1]}")
        elif theirs.name == EXIT and theirs.count <= own.count:
            self._end(own, f"{other} has exited. Every rank must make the same distnet calls, outside any rank check.")
        elif theirs.count == own.count and theirs.name != own.name:
            self._end(
                own, f"{other} is in {theirs}. Every rank must make the same distnet calls, outside any rank check."
            )

    def _judge_roll_call(self, own: Activity, since: float, now: float) -> None:
        answers = self._answers.values()
        silent = sorted(set(range(self._size)) - {self._rank} - self._answers.keys())
        if not silent:
            self._all_answered_at = now
        if own.is_patient:
            # Users' code that holds the interpreter lock cannot answer either. Only its own node can tell.
            is_too_long = now - max(since, self._all_answered_at) > max(_LEAST_SILENCE, 10 * own.timeout)
            silent = [r for r in silent if (_is_stopped(self.neighbours[r]) if r in self.neighbours else is_too_long)]
        if silent:
            finding = f"{_ranks(silent)} did not answer: frozen, dead, or cut off from the network"
        elif own.is_patient or any(answer.unexcused_for < own.timeout for answer in answers):
            return
        elif late := [answer for answer in answers if answer.activity.waiting_since is None]:
            finding = "; ".join(f"{answer} never arrived, and was last in {answer.activity}" for answer in late[:8])
        else:
            finding = "all ranks are waiting, so some rank skipped a sum, or the network is stuck"
        self._end(own, f"after {now - since:.0f} s {finding}. If that was only slow, raise stall_timeout.")

    def _end(self, own: Activity, finding: str) -> None:
        self._abort(f"distnet: ending the job. Rank {self._rank} is waiting in {own}, but {finding}\n")


def _is_stopped(process: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] in "TtZ"
    return False


def _ranks(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")


class Watchman:
    """The one thread that runs every communicator's watch."""

    def __init__(self) -> None:
        self._watches: list[Watch] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self._run, name="distnet-watch", daemon=True).start()

    def add(self, watch: Watch) -> None:
        with self._lock:
            self._watches.append(watch)

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches.remove(watch)

    def stop(self) -> None:
        with self._lock:
            self._watches.clear()
            self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK):
            with self._lock:
                for watch in self._watches:
                    watch.tick(time.monotonic())
