"""Make each rank's arrays equal to rank 0's, and tell whether they still are."""

from collections.abc import Iterable

import numpy as np

from ...core.parametrized import Parametrized
from ...distributed.communicator import Communicator
from ...formats.model_file import arrays_of


def copy_from_first_rank(model: Parametrized, communicator: Communicator) -> None:
    for array in arrays_of(model).values() if communicator.size > 1 else ():
        received = np.require(array, requirements=("C", "W"))
        communicator.broadcast_in_place(received)
        if received is not array and array.flags.writeable:
            array[...] = received


def checksum_of(arrays: Iterable[np.ndarray]) -> int:
    words = (np.ascontiguousarray(array).view(f"u{min(8, array.itemsize)}") for array in arrays)
    return hash(tuple(int(each.sum(dtype=np.uint64)) for each in words))
