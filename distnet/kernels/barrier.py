"""A barrier between processes that share memory, which takes well under a microsecond."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .runtime.atomics import read_shared, write_shared
from .runtime.launch import NumbaKernel
from .runtime.threads import relax

WORDS_PER_MEMBER = 16  # so that no two members write to one cache line
_YIELDS = 20_000


@NumbaKernel
def _wait(_task: Any, counts: Any, member: int, members: int, arrive: int, spins: int, passed: Any) -> None:
    round_number = counts[member * WORDS_PER_MEMBER] + arrive
    write_shared(counts, member * WORDS_PER_MEMBER, round_number)
    other, tries = 0, 0
    while other < members and tries < spins + (_YIELDS if arrive else members):
        if read_shared(counts, other * WORDS_PER_MEMBER) >= round_number:
            other += 1
        else:
            relax(tries, spins)
            tries += 1
    passed[0] = other == members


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
