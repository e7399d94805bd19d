"""Run a series of kernel records natively, each spread over a team of threads.

The caller offers each worker one part, does its own, then takes back every part that no worker has
begun. So a worker that is asleep or descheduled delays nothing.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .atomics import claim, read_shared, relax, write_shared
from .launch import ADDRESS, HEADER_WORDS, NEXT, PARTS, Kernel
from .tracing import INDEX, Pointer, Value, Variable, call_entry, loop, minimum, repeat_while, when, where
from .workspace import aligned_zeros

MOST_THREADS = 256
_SLOT = 16  # words for each thread, so that no two share a cache line
_IN_USE, _COUNT = 0, 1  # the words of slot 0
_STATE, _RECORD, _PARTS = 0, 1, 2  # the words of a worker's slot
_IDLE, _OFFERED, _TAKEN = 0, 1, 2
_SPINS_BEFORE_YIELD, _SPINS_BEFORE_SLEEP = 2000, 6000


def _take(team: Pointer, part: Value) -> Value:
    """Do the part if it is on offer, and say whether it was."""
    slot, is_taken = team + part * _SLOT, Variable(False)
    with when(read_shared(slot, _STATE) == _OFFERED), when(claim(slot, _STATE, _OFFERED, _TAKEN)):
        record = Pointer.at(slot[_RECORD], INDEX)
        call_entry(record[ADDRESS], record + HEADER_WORDS, part, slot[_PARTS])
        write_shared(slot, _STATE, _IDLE)
        is_taken.value = True
    return is_taken.value


def _await(slot: Pointer) -> None:
    spins = Variable(0)
    for _ in repeat_while(lambda: read_shared(slot, _STATE) != _IDLE):
        relax(spins.value, _SPINS_BEFORE_YIELD)
        spins.value += 1


@Kernel
def _run(_task: Any, records: Pointer, length: Value, team: Pointer) -> None:
    leads, at = claim(team, _IN_USE, 0, 1), Variable(0)  # another Python thread may have the team
    for _ in repeat_while(lambda: at.value < length):
        record = records + at.value
        parts = where(leads, minimum(record[PARTS], team[_COUNT]), 1)
        for part in loop(1, parts):
            slot = team + part * _SLOT
            slot[_RECORD], slot[_PARTS] = record.address, parts
            write_shared(slot, _STATE, _OFFERED)
        call_entry(record[ADDRESS], record + HEADER_WORDS, 0, parts)
        for part in loop(1, parts):
            _take(team, part)
        for part in loop(1, parts):
            _await(team + part * _SLOT)
        at.value += record[NEXT]  # read last, since the end of a repeated body sets its own
    with when(leads):
        write_shared(team, _IN_USE, 0)


@Kernel
def _serve(_task: Any, team: Pointer, part: Value) -> None:
    spins = Variable(0)
    for _ in repeat_while(lambda: spins.value < _SPINS_BEFORE_SLEEP):
        relax(spins.value, _SPINS_BEFORE_YIELD)
        spins.value = where(_take(team, part), 0, spins.value + 1)
        with when(spins.value > _SPINS_BEFORE_YIELD), when(read_shared(team, _IN_USE) != 0):
            spins.value = 0


class _Team:
    def __init__(self) -> None:
        self.words = aligned_zeros((MOST_THREADS * _SLOT,), np.int64)
        self.words[_COUNT] = 1
        self.needs_waking = False
        self._alarms: list[threading.Event] = []

    def wake(self) -> None:
        self.needs_waking = False
        workers = int(self.words[_COUNT]) - 1
        while len(self._alarms) < workers:
            self._alarms.append(threading.Event())
            job = (_serve.bind(self.words, len(self._alarms)), self._alarms[-1])
            threading.Thread(target=self._work, args=job, name="distnet-worker", daemon=True).start()
        for alarm in self._alarms[:workers]:
            alarm.set()

    def forget_workers(self) -> None:
        """A forked child has none of its parent's threads, and none of their work in progress."""
        self.words[_IN_USE] = self.words[_SLOT:] = 0
        self.needs_waking, self._alarms = bool(self.words[_COUNT] > 1), []

    def _work(self, serve: Callable[[], None], alarm: threading.Event) -> None:
        while alarm.wait():
            serve()
            alarm.clear()
            self.needs_waking = True


_team = _Team()
os.register_at_fork(after_in_child=_team.forget_workers)


def thread_count() -> int:
    return int(_team.words[_COUNT])


def set_thread_count(count: int) -> None:
    _team.words[_COUNT] = min(count, MOST_THREADS)
    _team.needs_waking = count > 1


def program(words: np.ndarray, parallel: bool) -> Callable[[], None]:
    """A function that runs the records in `words` in order, in one native call."""
    run = _run.bind(words, len(words), _team.words)

    def run_with_team() -> None:
        if _team.needs_waking:
            _team.wake()
        run()

    return run_with_team if parallel else run
