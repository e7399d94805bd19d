"""Run recorded kernels once for each of many independent turns, which threads share."""

from typing import Any

import numpy as np

from .launch import ADDRESS, HEADER_WORDS, NEXT, Kernel
from .processor import LINE_BYTES
from .tracing import INDEX, Pointer, Value, Variable, call_entry, loop, repeat_while, share
from .workspace import Workspace


@Kernel
def spread(task: Any, own_address: Value, body: Any, count: Value, moves: Any, scratch: Any, room: Any) -> None:
    """The body's records lie after this one. Each thread runs a copy, with scratch memory of its own after it."""
    (distance, length), (memory, stride) = body, room
    recorded, records = Pointer.at(own_address, INDEX) + distance, memory + task[0] * stride
    for place in loop(0, length):
        records[place] = recorded[place]
    for row in loop(0, scratch[1]):
        records[scratch[0][2 * row]] = records.address + scratch[0][2 * row + 1]
    for turn in loop(*share(task, count)):
        for row in loop(0, moves[1]):
            place = moves[0][2 * row]
            records[place] = recorded[place] + turn * moves[0][2 * row + 1]
        at = Variable(0)
        for _ in repeat_while(lambda: at.value < length):  # noqa: B023  (called at once)
            record = records + at.value
            call_entry(record[ADDRESS], record + HEADER_WORDS, 0, 1)
            at.value += record[NEXT]


class Scratch(Workspace):
    """The scratch memory of one turn. Its arrays only stand for places in each thread's own."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[tuple[int, int]] = []  # a word's place on the tape, and the offset that it points to
        self._blocks: list[tuple[int, int, int]] = []  # the first byte, the end, and the offset

    def new_block(self, size: int) -> np.ndarray:
        block = np.empty(size, np.uint8)
        self._blocks.append((block.ctypes.data, block.ctypes.data + size, self.size))
        self.size += (
            -(-size // LINE_BYTES) | 1
        ) * LINE_BYTES  # an odd number of lines, so that arrays differ in cache sets
        return block

    def note(self, place: int, array: np.ndarray) -> bool:
        """Whether the array that the word at `place` points to lies here."""
        address = array.ctypes.data
        found = [(place, offset + address - first) for first, end, offset in self._blocks if first <= address < end]
        self.places += found
        return bool(found)
