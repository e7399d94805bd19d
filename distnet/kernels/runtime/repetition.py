"""Run recorded kernels many times over, while some of their arrays move on by a stride each turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .launch import HEADER_WORDS, NEXT, Kernel
from .tracing import INDEX, Pointer, Value, loop, where

OWN_ADDRESS = HEADER_WORDS  # the word of an `advance` record that its tape points at the record itself
TURN = OWN_ADDRESS + 1


@Kernel
def advance(_task: Any, own_address: Value, turn: Pointer, count: Value, moves: Any, back: Value, on: Value) -> None:
    """Rewrite the body's records for the next turn and lead back to them, or restore them and lead on."""
    record, (table, rows) = Pointer.at(own_address, INDEX), moves
    is_last = turn[0] == count - 1
    turns = where(is_last, 1 - count, 1)
    turn[0] += turns
    for row in loop(0, rows):
        record[table[2 * row]] += turns * table[2 * row + 1]
    record[NEXT] = where(is_last, on, back)


class Repetition:
    """What `tape.repeated` yields. Host calls read `turn`, and kernels can take `index`, which holds it."""

    def __init__(self, count: int, moving: Sequence[tuple[np.ndarray, int]]) -> None:
        self.count, self.index = count, np.zeros((), np.int64)
        self.moves: list[tuple[int, int]] = []  # a word's place on the tape, and its stride
        self._bounds = [(*byte_bounds(view), stride) for view, stride in moving if view.size]

    @property
    def turn(self) -> int:
        return int(self.index)

    def stride_of(self, array: np.ndarray) -> int:
        """The bytes by which an array moves on each turn."""
        low, high = byte_bounds(array)
        strides = {stride for first, last, stride in self._bounds if array.size and first <= low and high <= last}
        if len(strides) > 1:
            raise ValueError(f"an array lies within moving views of different strides: {sorted(strides)}")
        return strides.pop() if strides else 0

    def note(self, place: int, array: np.ndarray) -> None:
        """The word at `place` points to `array`."""
        if stride := self.stride_of(array):
            self.moves.append((place, stride))

    def on_host(self, steps: list[Callable[[], object]], advance: Callable[[], object]) -> Callable[[], None]:
        """The loop in Python, for a body with host calls."""

        def run() -> None:
            try:
                for _ in range(self.count):
                    for step in steps:
                        step()
                    advance()
            finally:
                while self.turn:  # after an error, so that the next replay starts from the first turn
                    advance()

        return run
