"""Run traced code over the rows of a data set, outside training.

The data is seen as consecutive batches of `BATCH_ROWS`, on any number of ranks. That shows only where a function
mixes rows or reads `len(x)`. A batch that mixes rows runs whole, on one rank; others run in blocks, on any.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..core.arrays import blocks, even_edge
from ..core.errors import ShapeError
from ..core.running import HasRunner, Request, Traced
from ..core.tracing import Rows, is_eager
from ..data.dataset import Dataset
from ..data.sources import runs_of

BATCH_ROWS = 1024
_READ_BYTES = 1 << 23


class Inference:
    """`request` says what to trace for a batch. Equal `goal`s must mean the same for one `holder`."""

    def __init__(
        self, holder: HasRunner, dataset: Dataset, goal: Any, request: Callable[[Rows], Request], step: int = 0
    ) -> None:
        self._holder, self._dataset, self._goal, self._request, self._step = holder, dataset, goal, request, step
        self._traced: dict[Any, Traced] = {}
        self._sample = dataset.first_row or [np.zeros((1, *each.shape[1:]), each.dtype) for each in dataset.sources]

    def __enter__(self) -> Self:
        self._runner = self._holder.take_runner()
        self._runner.place.set_step(self._step)
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        self._runner.place.set_step(0)
        if error is None:
            self._holder.return_runner(self._runner)

    def _batch_of(self, row: int) -> range:
        start = row - row % BATCH_ROWS
        return range(start, min(start + BATCH_ROWS, max(1, self._dataset.local_rows)))

    def _trace(self, batch: range, arrays: list[np.ndarray]) -> Traced:
        key = self._goal, self._dataset.form, len(batch), *((array.shape[1:], array.dtype) for array in arrays)
        if key not in self._traced or is_eager():
            self._traced[key] = self._runner.cached(key) or self._runner.traced(
                key, self._request(Rows(len(batch), arrays))
            )
        return self._traced[key]

    @cached_property
    def first(self) -> Traced:
        batch = self._batch_of(0)
        return self._trace(
            batch, self._dataset.read(batch) if is_eager() and self._dataset.local_rows else self._sample
        )

    def first_outputs(self) -> list[np.ndarray]:
        """Arrays of one row, in the shapes and types of the outputs."""
        compiled = self.first.compiled
        if "whole" in compiled.placements:
            shapes = [node.shape for node in compiled.graph]
            raise ShapeError(f"predict needs an output for each row, but {compiled.rows[0]} rows gave shapes {shapes}")
        return [np.empty((1, *node.shape[1:]), node.dtype) for node in compiled.graph]

    def _is_whole(self, batch: range) -> bool:
        return is_eager() or len(batch) == 1 or self._trace(batch, self._sample).compiled.mixes_rows

    def edges(self, start: int, stop: int, ranks: int) -> list[int]:
        """Where each rank's rows start, and where the last one's stop."""
        even = [start + even_edge(stop - start, rank, ranks) for rank in range(ranks + 1)]
        batches = ((edge, self._batch_of(edge)) for edge in even)
        return [batch.start if start < edge < stop and self._is_whole(batch) else edge for edge, batch in batches]

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[range, list[np.ndarray]]]:
        """Rows in order, within one batch each. They are read in larger runs that end where the source's chunks do."""
        dataset = self._dataset
        if start < stop and self._is_whole(self._batch_of(start)):
            yield from ((rows, dataset.read(rows)) for rows in map(self._batch_of, range(start, stop, BATCH_ROWS)))
            return
        last = self._batch_of(max(0, stop - 1))
        end = last.start if start < stop and self._is_whole(last) else stop
        widest, size = max(dataset.sources, key=lambda source: source.row_bytes), self._block_rows
        for run in runs_of(widest, range(start, end), max(1, _READ_BYTES // widest.row_bytes // size) * size):
            arrays = dataset.read(run)
            for block in blocks(run.start - run.start % size, run.stop, size):
                own = slice(max(0, block.start - run.start), block.stop - run.start)
                yield run[own], [array[own] for array in arrays]
        if end < stop:
            yield last, dataset.read(last)

    @property
    def _block_rows(self) -> int:
        """A power of two, so that no block straddles two batches."""
        return 1 << self.first.compiled.block_rows.bit_length() - 1

    def run(self, start: int, stop: int) -> Iterator[tuple[range, list[np.ndarray], list[np.ndarray]]]:
        """For each block between two `edges`: its rows' numbers, their arrays, and outputs that the next overwrites."""
        for rows, arrays in self._pieces(start, stop) if start < stop else ():
            batch = self._batch_of(rows.start)
            yield rows, arrays, self._runner.run_block(self._trace(batch, arrays), arrays, rows.start - batch.start)
