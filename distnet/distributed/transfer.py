"""Large arrays over a network, without blocking."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..kernels.compression import compress, expand
from ..kernels.elementwise import Summed, add, update
from ..kernels.quantization import TILE, quantize, restore, words_for
from ..kernels.runtime.tape import Tape
from ..kernels.runtime.workspace import Workspace, aligned_zeros
from .communicator import Communicator

_SMALLEST_SLICE_BYTES, _ALIGNMENT = 1 << 12, 32
_BUSY_OVER_IDLE, _LONGEST_BURST_SECONDS = 4, 0.01


class Rounding(NamedTuple):
    """A shorter form for numbers on the wire."""

    word: type[np.generic]
    words_for: Callable[[int], int]
    pack: Callable[[np.ndarray, np.ndarray, np.ndarray], None]
    unpack: Callable[[np.ndarray, np.ndarray], None]
    alignment: int = _ALIGNMENT


BFLOAT16 = Rounding(np.uint16, int, compress, expand)
FOUR_BITS = Rounding(np.uint32, words_for, quantize, restore, TILE)


class Poller:
    """Over TCP one call to MPI moves only a few packets, so this calls again while calls take longer than idle ones."""

    def __init__(self) -> None:
        self._quickest = _LONGEST_BURST_SECONDS

    def __call__(self, is_done: Callable[[], bool]) -> bool:
        start = last = perf_counter()
        while not is_done():
            before, last = last, perf_counter()
            self._quickest = min(self._quickest, last - before)
            if last - before < _BUSY_OVER_IDLE * self._quickest or last - start > _LONGEST_BURST_SECONDS:
                return False
        return True


class Transfer:
    """Each rank adds up one slice and hands it to all, so it sends under twice the array on any number of ranks.

    MPI's own non-blocking sum takes twice as long on three hosts; it serves where slices would be tiny.
    If `compressed`, slices travel as that `rounding`, and what it loses is added to the next sum.
    Transfers that are under way at once need different numbers, and must start in the same order on every rank.
    """

    def __init__(
        self,
        communicator: Communicator,
        array: np.ndarray,
        compressed: bool,
        number: int = 0,
        rounding: Rounding = BFLOAT16,
    ) -> None:
        self._communicator, self._array, self._tag = communicator, array, 2 * number
        rank, size = communicator.rank, communicator.size
        self._is_sliced = size > 1 and (compressed or array.nbytes >= size * _SMALLEST_SLICE_BYTES)
        self._residual = aligned_zeros((array.size if compressed and self._is_sliced else 0,), array.dtype)
        self._stages: Iterator[bool] = iter(())
        self._poll = Poller()
        if not self._is_sliced:
            return
        cuts = np.arange(1, size) * -(-array.size // (size * rounding.alignment)) * rounding.alignment
        slices, residuals = np.split(array, cuts), np.split(self._residual, cuts)
        wire = [np.zeros(rounding.words_for(each.size), rounding.word) for each in slices] if compressed else slices
        others = [(rank + distance) % size for distance in range(1, size)]  # so that not all begin with one rank
        terms = aligned_zeros((size - 1, slices[rank].size), array.dtype)
        received = [np.zeros_like(wire[rank]) for _ in others] if compressed else list(terms)
        theirs = {other: wire[other] for other in others}
        self._swaps = (theirs, dict(zip(others, received, strict=True))), (dict.fromkeys(others, wire[rank]), theirs)

        self._pack, self._add, self._unpack = (Tape(Workspace()) for _ in range(3))
        with self._pack.recording(run=False):
            for other in others if compressed else ():
                rounding.pack(slices[other], residuals[other], wire[other])
        with self._add.recording(run=False):
            for words, term in zip(received, terms, strict=True) if compressed else ():
                rounding.unpack(words, term)
            update(add, (slices[rank],), slices[rank], Summed(terms))
            if compressed:
                rounding.pack(slices[rank], residuals[rank], wire[rank])
        with self._unpack.recording(run=False):
            for words, each in zip(wire, slices, strict=True) if compressed else ():
                rounding.unpack(words, each)

    def start(self) -> None:
        self._stages = self._run()
        self.advance()

    def advance(self) -> bool:
        """Do what can be done now, and say whether the array holds the sum."""
        return next(self._stages, True)

    def finish(self) -> None:
        self._communicator.wait_until(lambda: self._poll(self.advance))

    def forget_rounding(self) -> None:
        """For a sum that was not used."""
        self._residual.fill(0)

    def _run(self) -> Iterator[bool]:
        if not self._is_sliced:
            yield from _until(self._communicator.start_sum(self._array))
            return
        self._pack.replay()
        yield from _until(self._communicator.start_swap(*self._swaps[0], self._tag))
        self._add.replay()
        yield from _until(self._communicator.start_swap(*self._swaps[1], self._tag + 1))
        self._unpack.replay()


class Swap:
    """Rank r holds part r of each of up to two arrays, and hands it to all. `number` is as for a `Transfer`."""

    def __init__(self, communicator: Communicator, arrays: Sequence[list[np.ndarray]], number: int) -> None:
        rank, size = communicator.rank, communicator.size
        others = [(rank + distance) % size for distance in range(1, size)]
        self._starts = [
            partial(communicator.start_swap, dict.fromkeys(others, parts[rank]), {r: parts[r] for r in others}, tag)
            for tag, parts in enumerate(arrays, 2 * number)
        ]

    def start(self) -> None:
        self._tests = [start() for start in self._starts]

    def advance(self) -> bool:
        return all(is_done() for is_done in self._tests)


def _until(is_done: Callable[[], bool]) -> Iterator[bool]:
    while not is_done():
        yield False
