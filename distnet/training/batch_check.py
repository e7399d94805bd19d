"""Whether all ranks gave `Trainer.step` the same batch, told by a checksum that travels with the gradient."""

import zlib

import numpy as np

from ..data.dataset import Dataset
from ..data.fingerprint import fingerprint, require_agreement
from ..distributed.communicator import Communicator
from ..distributed.strategies.strategy import STATUS_SIZE

_SLOT = STATUS_SIZE - 1
_ORDERED_BYTES = 512  # at the start of each array: a plain sum of the rest would not see the rows' order
# What can be summed in about half a percent of a step. Beyond it, each step takes its turn of the rows.
_LEAST_BYTES, _BYTES_A_PRODUCT = 1 << 15, 0.01


class BatchCheck:
    def __init__(self, dataset: Dataset, communicator: Communicator, weight_count: int, step: int) -> None:
        self._dataset, self._communicator = dataset, communicator
        most = max(_LEAST_BYTES, _BYTES_A_PRODUCT * weight_count * dataset.rows / communicator.size)
        checksum = dataset.rows
        for array in dataset.read(range(dataset.rows)):
            if array.nbytes > most:
                stride = min(len(array), int(array.nbytes // most) + 1)
                array = array[step % stride :: stride]
            if array.nbytes > 2 * _ORDERED_BYTES and array.itemsize <= 8:
                words = array.view(f"u{array.itemsize}")
                checksum ^= int(np.add.reduce(words, None, words.dtype)) % 0xFFFFFFFB
                array = array[: _ORDERED_BYTES * len(array) // array.nbytes + 1]
            checksum = zlib.crc32(array.tobytes()[: 2 * _ORDERED_BYTES], checksum)
        self._share = checksum * (communicator.size - 1) if communicator.rank == 0 else -checksum

    def vote(self, status: np.ndarray) -> None:
        status[_SLOT] = self._share

    def verify(self, totals: list[float]) -> None:
        """Equal checksums cancel. Others may come from rounding alone, which the full comparison allows."""
        if totals[_SLOT]:
            require_agreement(self._communicator, self._communicator.together(lambda: fingerprint(self._dataset)))
