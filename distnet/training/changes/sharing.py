"""Bring rank 0's changes, or all of its values, to the other ranks."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ...distributed.communicator import Communicator
from .decoding import Decoder
from .encoding import Encoder
from .parts import is_constant
from .reach import CONTENT, Place, Reach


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
        is_lenient: bool = False,
    ) -> None:
        """On every rank. `arrays` are the encoder's, on rank 0."""
        if communicator.size == 1 or not self.objects:
            return
        arrays = [np.empty(size, np.uint8) for size in self.sizes] if communicator.rank else arrays
        for array in arrays:
            communicator.broadcast_in_place(np.require(array, requirements="W"))
        with communicator.failing_together():
            if communicator.rank:
                Decoder(self.objects, arrays, known, held).apply(is_lenient)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else is_constant(type(value))


def adopt_first_ranks_values(roots: dict[str, Any], communicator: Communicator, but: Collection[Any] = ()) -> None:
    """Give each number, text and writable array within reach of `roots` rank 0's value, `but` for some arrays."""
    if communicator.size == 1:
        return
    arrays: list[np.ndarray] = []

    def encode() -> Parcel:
        encoder, left_out = Encoder(reach := Reach(roots), Reach({}), ()), set(map(id, but))
        encoder.add((place for place, value in reach.places() if _is_plain(value)), is_lenient=True)
        writable = (array for array in reach.arrays if array.flags.writeable and id(array) not in left_out)
        encoder.add((Place(array, CONTENT) for array in writable), is_lenient=True)
        arrays.extend(encoder.arrays)
        return Parcel.of(encoder)

    communicator.on_first_rank(encode).deliver(communicator, arrays, roots, {}, is_lenient=True)
