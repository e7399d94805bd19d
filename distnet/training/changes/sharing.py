"""Bring rank 0's changes to the other ranks."""

from typing import Any, NamedTuple

import numpy as np

from ...distributed.communicator import Communicator
from .decoding import Decoder
from .encoding import Encoder


class Parcel(NamedTuple):
    """What an encoder wrote, less the arrays, which travel without being copied."""

    objects: list[dict[str, Any]]
    sizes: list[int]

    @classmethod
    def of(cls, encoder: Encoder) -> Parcel:
        return cls(encoder.objects, [array.size for array in encoder.arrays])

    def deliver(
        self,
        communicator: Communicator,
        arrays: list[np.ndarray],
        known: dict[str, Any],
        held: dict[str, Any],
    ) -> None:
        """On every rank. `arrays` are the encoder's, on rank 0."""
        if communicator.size == 1 or not self.objects:
            return
        arrays = [np.empty(size, np.uint8) for size in self.sizes] if communicator.rank else arrays
        for array in arrays:
            communicator.broadcast_in_place(np.require(array, requirements="W"))
        with communicator.failing_together():
            if communicator.rank:
                Decoder(self.objects, arrays, known, held).apply()
