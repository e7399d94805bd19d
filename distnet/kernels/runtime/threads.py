"""Run a series of kernel records natively, each spread over a team of threads.

The caller offers each worker one part, does its own, then takes back every part that no worker has
begun. So a worker that is asleep, descheduled or lost in a fork delays nothing.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .atomics import address_of, call_kernel, claim, pause, read_shared, write_shared, yield_core
from .launch import HEADER_WORDS, NumbaKernel
from .tracing import inlined
from .workspace import aligned_zeros

MOST_THREADS = 256
_SLOT = 16  # words for each thread, so that no two share a cache line
_IN_USE, _COUNT = 0, 1  # the words of slot 0
_STATE, _RECORD, _PARTS = 0, 1, 2  # the words of a worker's slot
_IDLE, _OFFERED, _TAKEN = 0, 1, 2
_SPINS_BEFORE_YIELD, _SPINS_BEFORE_SLEEP = 2000, 6000


@inlined
def share(task: Any, count: int, multiple: int = 1) -> tuple[int, int]:
    """This task's range of `count` items, cut at a multiple of `multiple`."""
    part, parts = task
    groups = (count + multiple - 1) // multiple
    return groups * part // parts * multiple, min(count, groups * (part + 1) // parts * multiple)


@inlined
def relax(spins: int, spins_before_yield: int) -> None:
    if spins < spins_before_yield:
        pause()
    else:
        yield_core()


@inlined
def _take(team: Any, part: int) -> bool:
    slot = part * _SLOT
    if read_shared(team, slot + _STATE) != _OFFERED or not claim(team, slot + _STATE, _OFFERED, _TAKEN):
        return False
    call_kernel(team[slot + _RECORD], HEADER_WORDS, part, team[slot + _PARTS])
    write_shared(team, slot + _STATE, _IDLE)
    return True


@NumbaKernel
def _run(_task: Any, records: Any, length: int, team: Any) -> None:
    leads = claim(team, _IN_USE, 0, 1)  # another Python thread may have the team
    at = 0
    while at < length:
        record = address_of(records, at)
        parts = min(records[at + 1], team[_COUNT]) if leads else 1
        for part in range(1, parts):
            team[part * _SLOT + _RECORD], team[part * _SLOT + _PARTS] = record, parts
            write_shared(team, part * _SLOT + _STATE, _OFFERED)
        call_kernel(record, HEADER_WORDS, 0, parts)
        for part in range(1, parts):
            _take(team, part)
        for part in range(1, parts):
            spins = 0
            while read_shared(team, part * _SLOT + _STATE) != _IDLE:
                relax(spins, _SPINS_BEFORE_YIELD)
                spins += 1
        at += records[at + 2]
    if leads:
        write_shared(team, _IN_USE, 0)


@NumbaKernel
def _serve(_task: Any, team: Any, part: int) -> None:
    spins = 0
    while spins < _SPINS_BEFORE_SLEEP:
        relax(spins, _SPINS_BEFORE_YIELD)
        spins = 0 if _take(team, part) or (spins >= _SPINS_BEFORE_YIELD and team[_IN_USE]) else spins + 1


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

    def _work(self, serve: Callable[[], None], alarm: threading.Event) -> None:
        while alarm.wait():
            serve()
            alarm.clear()
            self.needs_waking = True


_team = _Team()


def thread_count() -> int:
    return int(_team.words[_COUNT])


def set_thread_count(count: int) -> None:
    _team.words[_COUNT] = min(count, MOST_THREADS)
    _team.needs_waking = count > 1


def program(records: list[bytes], parallel: bool) -> Callable[[], None]:
    """A function that runs the records in order, in one native call."""
    words = np.frombuffer(b"".join(records), np.int64)
    run = _run.bind(words, len(words), _team.words)

    def run_with_team() -> None:
        if _team.needs_waking:
            _team.wake()
        run()

    return run_with_team if parallel else run
