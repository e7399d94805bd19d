"""A barrier between processes that share memory, which takes well under a microsecond."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .runtime.atomics import read_shared, relax, write_shared
from .runtime.launch import Kernel
from .runtime.tracing import Pointer, Value, Variable, otherwise, repeat_while, when, where

WORDS_PER_MEMBER = 16  # so that no two members write to one cache line
_YIELDS = 20_000


@Kernel
def _wait(
    _task: Any, counts: Pointer, member: Value, members: Value, arrive: Value, spins: Value, passed: Pointer
) -> None:
    round_number = counts[member * WORDS_PER_MEMBER] + arrive
    write_shared(counts, member * WORDS_PER_MEMBER, round_number)
    other, tries, most_tries = Variable(0), Variable(0), spins + where(arrive != 0, _YIELDS, members)
    for _ in repeat_while(lambda: (other.value < members) & (tries.value < most_tries)):
        with when(read_shared(counts, other.value * WORDS_PER_MEMBER) >= round_number):
            other.value += 1
        with otherwise():
            relax(tries.value, spins)
            tries.value += 1
    passed[0] = other.value == members


class Barrier:
    """Writes before `arrive` are seen by every member for whom it, or `has_passed`, is true."""

    def __init__(self, counts: np.ndarray, member: int, spins_before_yield: int) -> None:
        passed = np.zeros(1, np.int64)
        members = len(counts) // WORDS_PER_MEMBER
        self._passed = passed.data
        self._arrive: Callable[[], None] = _wait.bind(counts, member, members, 1, spins_before_yield, passed)
        self._look: Callable[[], None] = _wait.bind(counts, member, members, 0, 0, passed)

    def arrive(self) -> bool:
        """Wait a few milliseconds at most, and say whether all members have arrived."""
        self._arrive()
        return bool(self._passed[0])

    def has_passed(self) -> bool:
        self._look()
        return bool(self._passed[0])
