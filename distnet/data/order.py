"""Which rows make up each batch, and which of them are this rank's.

An epoch is a sequence of places 0, 1, 2...; a batch is a run of places, and a rank takes a run of
the batch. The row at any place is computed on demand, so no rank holds or shuffles a whole index.
"""

import numpy as np

from ..core.arrays import even_edge
from ..kernels.randomness import derive_key, permuted
from .dataset import Dataset
from .prefetch import chunks_that_fit

_USUAL_LANES, _CHUNKS_IN_A_LANE = 32, 16


class Order:
    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        seed: int,
        shuffle: bool,
        rank: int,
        size: int,
        stream: tuple[str, ...] = (),
    ) -> None:
        """`stream` tells this order from those of a run's other data sets."""
        self._dataset, self._seed, self._shuffle, self._rank, self._size = dataset, seed, shuffle, rank, size
        self._stream = stream
        self.batch_size = min(batch_size, dataset.rows)
        self._edges = dataset.chunk_edges()
        if self._edges is not None:
            # More lanes mix better, but each holds a chunk in memory, and may begin in one that another ends in.
            wanted = max(_USUAL_LANES, len(self._edges) // _CHUNKS_IN_A_LANE)
            lanes = min(wanted, max(2, chunks_that_fit(dataset.sources)))
            lanes = 1 << lanes.bit_length() - 1  # so that the usual numbers of ranks split no lane
            self._width = lanes if dataset.is_local else self.batch_size  # places in which every lane has a turn
            self._lanes = min(lanes, self._width)
        self._chunk_order: tuple[int, np.ndarray, np.ndarray] | None = None

    def own_part(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For runs of places: how many lie on lower ranks, and this rank's first place and count."""
        if not self._dataset.is_local:
            before, end = (even_edge(stops - starts, rank, self._size) for rank in (self._rank, self._rank + 1))
            return before, starts + before, end - before
        (lower_start, own_start), (lower_stop, own_stop) = self._dealt(starts), self._dealt(stops)
        return lower_stop - lower_start, own_start, own_stop - own_start

    def _dealt(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the first `places` rows of an epoch, how many come from lower shards, and from this one.

        Halving the shards again and again keeps each in proportion, and the counts add up exactly.
        """
        sizes, low, high = self._dataset.shard_sizes, 0, self._size
        lower, own = np.zeros_like(places), places
        while high - low > 1:
            middle = (low + high) // 2
            left = (own.astype(object) * sum(sizes[low:middle]) // max(1, sum(sizes[low:high]))).astype(np.int64)
            if self._rank < middle:
                own, high = left, middle
            else:
                lower, own, low = lower + left, own - left, middle
        return lower, own

    def key(self, epoch: int) -> int:
        return derive_key("order", self._seed, epoch, self._rank if self._dataset.is_local else 0, *self._stream)

    def rows_at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        if not self._shuffle or not len(places):
            return places
        key = self.key(epoch)
        if self._edges is None:
            return permuted(places, self._dataset.local_rows, key)
        return self._rows_by_chunk(places, self._edges, key)

    def _rows_by_chunk(self, places: np.ndarray, edges: np.ndarray, key: int) -> np.ndarray:
        """Shuffle the chunks and the rows in each, and cut that sequence into lanes.

        Each lane fills the same places of every batch, so one rank reads each chunk, and only once.
        """
        if self._chunk_order is None or self._chunk_order[0] != key:
            chunks = permuted(np.arange(len(edges) - 1), len(edges) - 1, key, groups=-1)
            self._chunk_order = key, chunks, np.cumsum([0, *np.diff(edges)[chunks]])
        _, chunks, starts = self._chunk_order
        lane_edges = even_edge(self._width, np.arange(self._lanes + 1), self._lanes)
        batch, column = np.divmod(places, self._width)
        lane = np.searchsorted(lane_edges, column, "right") - 1
        first, width = lane_edges[lane], np.diff(lane_edges)[lane]
        full_batches, last_batch = divmod(self._dataset.local_rows, self._width)
        index = full_batches * first + np.minimum(first, last_batch) + batch * width + column - first
        turn = np.searchsorted(starts, index, "right") - 1
        chunk = chunks[turn]
        return edges[chunk] + permuted(index - starts[turn], starts[turn + 1] - starts[turn], key, chunk)
