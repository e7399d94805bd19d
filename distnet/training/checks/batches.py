"""Whether all ranks gave `Trainer.step` the same batch, told by a checksum that travels with the gradient."""

from itertools import chain
from zlib import crc32

import numpy as np

from ...data.fingerprint import require_agreement
from ...data.sets import DataSets
from ...data.sources import ArraySource
from ...distributed.communicator import Communicator
from ...distributed.strategies.strategy import STATUS_SIZE

_SLOT = STATUS_SIZE - 1
_FEW_BYTES, _FIRST_WORDS = 4096, 32
# What can be summed in about half a percent of a step. Of a larger batch, each step takes its turn of the rows.
_LEAST_BYTES, _BYTES_A_PRODUCT = 1 << 15, 0.002


class BatchCheck:
    def __init__(self, communicator: Communicator, weight_count: int) -> None:
        self._communicator, self._row_bytes = communicator, _BYTES_A_PRODUCT * weight_count / communicator.size
        self._factor = communicator.size - 1 if communicator.rank == 0 else -1  # so that equal checksums cancel

    def look_at(self, data: DataSets, step: int, is_thorough: bool) -> None:
        """If `is_thorough`, at every value in memory and at their order."""
        self._data, checksum = data, sum([dataset.rows for dataset in data.sets])
        shared = (zip(each.sources, each.first_row, strict=False) for each in data.sets if not each.is_local)
        for source, first_row in chain(*shared):
            array = source.array if isinstance(source, ArraySource) else first_row
            if array.nbytes <= _FEW_BYTES or is_thorough:
                checksum = crc32(array.tobytes(), checksum)
                continue
            if (size := array.nbytes) > _LEAST_BYTES:
                stride = min(len(array), int(size / max(_LEAST_BYTES, self._row_bytes * len(array))) + 1)
                array = array[step % stride :: stride]
            words = np.frombuffer(array.ravel(), np.uint64, array.nbytes // 8)
            checksum = crc32(
                np.add.reduce(words), crc32(words[:_FIRST_WORDS], checksum)
            )  # the sum alone would miss another order
        self._share = checksum * self._factor

    def vote(self, status: np.ndarray) -> None:
        status[_SLOT] = self._share

    def verify(self, totals: list[float]) -> None:
        """Checksums may differ through rounding alone, which the full comparison allows."""
        if totals[_SLOT]:
            require_agreement(self._communicator, self._communicator.together(self._data.fingerprint))
