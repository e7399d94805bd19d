"""The labels of a program's inputs, and the numbers that say where in a run and in a batch it is."""

from typing import Any

import numpy as np

from ..tensor import primitives as p
from ..tensor.graph import INT, Node

DATA = "data"  # (DATA, data set, number): rows
STATE = "state"  # (STATE, the array's id): a parameter or a buffer
PARTIAL = "partial"  # (PARTIAL, number): this rank's term of a sum over ranks
KEY, STEP, IS_FIRST_RANK = ("key",), ("step",), ("is first rank",)
START = "start"  # (START, data set): the place of a micro-batch in its batch
OFFSET = "offset"  # (OFFSET, data set): the place of this rank's rows in those that were traced


def number(label: Any) -> Node:
    return p.leaf(label, (), INT)


class Place:
    """Programs read these numbers as they run, through `inputs`."""

    def __init__(self, data_sets: int = 1) -> None:
        labels = [KEY, STEP, IS_FIRST_RANK, *((name, each) for each in range(data_sets) for name in (START, OFFSET))]
        numbers = np.zeros(len(labels), np.int64)
        self._numbers = numbers.data
        self.inputs = {label: numbers[index, ...] for index, label in enumerate(labels)}

    def set_run(self, key: int, is_first_rank: bool) -> None:
        self._numbers[0], self._numbers[2] = key, int(is_first_rank)

    def set_step(self, step: int) -> None:
        self._numbers[1] = step

    def set_rows(self, start: int, offset: int, data_set: int = 0) -> None:
        self._numbers[3 + 2 * data_set], self._numbers[4 + 2 * data_set] = start, offset
