"""A rank's share of a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import even_edge
from ..distributed.communicator import Communicator
from .dataset import Dataset


class Part(NamedTuple):
    """This rank's share of a batch, or of a micro-batch, of `rows` rows."""

    rows: int
    first_row: int  # its place in the global batch
    numbers: Any  # of its rows in the data; with none, `arrays` hold one row to stand in
    arrays: Sequence[np.ndarray]  # for `Dataset.unpack`: the rows, or the whole tables to gather them from
    is_table: bool = False
    start: int = 0  # the micro-batch's place in the global batch


# A batch, as the micro-batches that take their turns. Each has a part of every data set.
type Turns = list[tuple[Part, ...]]


def in_turns(batches: Sequence[list[Part]]) -> Turns:
    """From each data set's micro-batches. A set that has fewer than another goes round again."""
    if len(batches) == 1:
        return [(part,) for part in batches[0]]
    return [tuple([parts[turn % len(parts)] for parts in batches]) for turn in range(max(map(len, batches)))]


def own_part(dataset: Dataset, start: int, rows: int, rank: int, size: int) -> Part:
    """Of so many rows from `start` on, with shards taken in the order of their ranks."""
    shard_start = sum(dataset.shard_sizes[:rank]) if dataset.is_local else 0
    if dataset.is_local:
        first, stop = max(start, shard_start), min(start + rows, shard_start + dataset.local_rows)
    else:
        first, stop = start + even_edge(rows, rank, size), start + even_edge(rows, rank + 1, size)
    own = range(first - shard_start, stop - shard_start)
    return Part(rows, first if own else start, own, dataset.read(own) if own else dataset.first_row, False, start)


def rows_of(dataset: Dataset, part: Part) -> list[np.ndarray]:
    """In the types that were given, which a table may have changed."""
    if not part.is_table:
        return list(part.arrays)
    pairs = zip(part.arrays, dataset.first_row, strict=True)
    return [table[part.numbers].astype(bool if first.dtype == bool else table.dtype) for table, first in pairs]


def all_rows_of(dataset: Dataset, part: Part, communicator: Communicator) -> list[np.ndarray]:
    """Every rank's. Where only some ranks' rows have masks, the others' weigh 1."""
    own = rows_of(dataset, part) if len(part.numbers) else []
    shares = [arrays for arrays in communicator.all_gather(own) if arrays]

    def joined(index: int) -> np.ndarray:
        arrays = [each[index] if index < len(each) else np.ones(len(each[0])) for each in shares]
        row = max((array.shape[1:] for array in arrays), key=lambda shape: (len(shape), shape))
        return np.concatenate([np.broadcast_to(array.T, (len(array), *row)[::-1]).T for array in arrays])

    return [joined(index) for index in range(max(map(len, shares)))]
