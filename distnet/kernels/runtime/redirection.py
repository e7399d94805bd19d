"""Point recorded kernels at other arrays for one run, which spares copying those."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from .tape import Tape

LEAST_BYTES = 1 << 16  # a smaller array is copied sooner


def can_stand_for(array: np.ndarray, recorded: np.ndarray) -> bool:
    is_alike = type(array) is np.ndarray and array.shape == recorded.shape and array.dtype == recorded.dtype
    return is_alike and array.nbytes >= LEAST_BYTES and array.flags.c_contiguous and array.flags.aligned


class Redirection:
    """Of contiguous arrays that only the kernels of these tapes use, and for nothing else."""

    def __init__(self, tapes: Sequence[Tape]) -> None:
        self._tapes, self._pointers = tapes, dict[int, list[tuple[np.ndarray, np.ndarray]]]()

    @contextmanager
    def using(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Iterator[None]:
        """Each pair is an array, and the recorded one that it can stand for."""
        moves = []
        for array, recorded in pairs:
            if id(recorded) not in self._pointers:
                self._pointers[id(recorded)] = [each for tape in self._tapes for each in tape.pointers_into(recorded)]
            distance = array.ctypes.data - recorded.ctypes.data
            moves += [(words, places, words[places], distance) for words, places in self._pointers[id(recorded)]]
        try:
            for words, places, addresses, distance in moves:
                words[places] = addresses + distance
            yield
        finally:
            for words, places, addresses, _ in moves:
                words[places] = addresses
