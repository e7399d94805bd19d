"""Run traced code over the rows of a data set, outside training.

The data is seen as consecutive batches of `BATCH_ROWS`, on any number of ranks. That shows only where a function
mixes rows or reads `len(x)`. A batch that mixes rows runs whole, on one rank; others run in blocks, on any.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ...core.arguments import flag, whole_number
from ...core.arrays import blocks, even_edge
from ...core.context import TracedContext
from ...core.errors import ShapeError
from ...core.running import HasRunner, Request, Runner, Traced
from ...core.tracing import ModelTrace, Rows, is_eager
from ...data.dataset import Dataset
from ...data.sources import runs_of
from ...distributed.communicator import Communicator
from ...kernels.randomness import derive_key
from ..replica.first_rank import FirstRanksValues

BATCH_ROWS = 1024
_READ_BYTES = 1 << 23


class _WithDropout(TracedContext):
    """Layers run as in training, but for those that keep buffers, such as batch norm."""

    def __init__(self, trace: ModelTrace) -> None:
        self._trace, self._stack, self.rows = trace, trace._stack, trace.rows[0]

    @property
    def training(self) -> bool:  # type: ignore[override]
        return bool(self._stack) and not self._stack[-1][0].own_buffers


class Setting(NamedTuple):
    step: int = 0
    has_dropout: bool = False
    key: int = 0  # of random numbers

    @classmethod
    def of(cls, dropout: Any, seed: Any) -> Setting:
        if dropout is False and type(seed) is int and seed == 0:
            return PLAINLY
        seed = whole_number("seed", seed, least=0)
        return cls(0, flag("dropout", dropout), derive_key("inference", seed) if seed or dropout else 0)

    def applied(self, request: Request) -> Request:
        def build(trace: ModelTrace, data: Any) -> Any:
            trace.context = _WithDropout(trace)
            return request.build(trace, data)

        return replace(request, build=build) if self.has_dropout else request

    def place(self, runner: Runner, start: int = 0, offset: int = 0, data_sets: int = 1) -> None:
        """For the rows from `offset` on, of the batch that begins at row `start`."""
        runner.place.set_run(self.key, offset == 0)
        runner.place.set_step(self.step)
        for data_set in range(data_sets):
            runner.place.set_rows(start, offset, data_set)


PLAINLY = Setting()


def repeated(row: list[np.ndarray], rows: int) -> list[np.ndarray]:
    """Something to trace, eagerly too, in the place of a batch."""
    return [np.broadcast_to(array, (rows, *array.shape[1:])) for array in row] if is_eager() else row


class Inference:
    """`request` says what to trace for a batch. Equal `goal`s must mean the same for one `holder`.

    Every rank enters it together, and then works alone.
    """

    def __init__(
        self,
        holder: HasRunner,
        dataset: Dataset,
        goal: Any,
        request: Callable[[Rows], Request],
        communicator: Communicator,
        setting: Setting,
    ) -> None:
        self._holder, self._dataset, self._goal, self._request = holder, dataset, (goal, setting.has_dropout), request
        self._communicator, self._setting, self._values = communicator, setting, FirstRanksValues(communicator)
        self._first_row = sum(dataset.shard_sizes[: communicator.rank]) if dataset.is_local else 0
        self._is_eager = is_eager()
        self._traced: dict[Any, Traced] = {}
        self._sample = dataset.first_row or [np.zeros((1, *each.shape[1:]), each.dtype) for each in dataset.sources]

    def __enter__(self) -> Self:
        self._runner = self._holder.take_runner()
        self._setting.place(self._runner)
        if self._communicator.size > 1:
            self._agree()
        return self

    def _agree(self) -> None:
        """What code reads may depend on a batch's length. Where the ranks read the same, one length shows it."""
        sizes = self._dataset.shard_sizes
        lengths = {length for rows in sizes for length in (min(rows, BATCH_ROWS), rows % BATCH_ROWS) if length}
        variant = tuple((array.shape[1:], array.dtype.str) for array in self._sample)
        for length in sorted(lengths, reverse=True):
            with self._communicator.failing_together():
                traced = self._trace(range(length), repeated(self._sample, length))
            if not self._values.agree(length, traced, variant):
                break
        self._traced = {key: self._values.applied(key[2], traced) for key, traced in self._traced.items()}

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        PLAINLY.place(self._runner)
        if error is None:
            self._holder.return_runner(self._runner)

    def _batch_of(self, row: int) -> range:
        start = row - row % BATCH_ROWS
        return range(start, min(start + BATCH_ROWS, max(1, self._dataset.local_rows)))

    def _trace(self, batch: range, arrays: list[np.ndarray]) -> Traced:
        key = self._goal, self._dataset.form, len(batch), *((array.shape[1:], array.dtype) for array in arrays)
        if key not in self._traced or self._is_eager:
            traced = self._runner.cached(key) or self._runner.traced(
                key, self._setting.applied(self._request(Rows(len(batch), arrays)))
            )
            self._traced[key] = self._values.applied(len(batch), traced)
        return self._traced[key]

    @cached_property
    def first(self) -> Traced:
        batch = self._batch_of(0)
        return self._trace(
            batch, self._dataset.read(batch) if self._is_eager and self._dataset.local_rows else self._sample
        )

    def first_outputs(self) -> list[np.ndarray]:
        """Arrays of one row, in the shapes and types of the outputs."""
        compiled = self.first.compiled
        if "whole" in compiled.placements:
            shapes = [node.shape for node in compiled.graph]
            raise ShapeError(f"predict needs an output for each row, but {compiled.rows[0]} rows gave shapes {shapes}")
        return [np.empty((1, *node.shape[1:]), node.dtype) for node in compiled.graph]

    def _is_whole(self, batch: range) -> bool:
        return self._is_eager or len(batch) == 1 or self._trace(batch, self._sample).compiled.mixes_rows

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
        return min(BATCH_ROWS, 1 << self.first.compiled.block_rows.bit_length() - 1)

    def run(self, start: int, stop: int) -> Iterator[tuple[range, list[np.ndarray], list[np.ndarray]]]:
        """For each block between two `edges`: its rows' numbers, their arrays, and outputs that the next overwrites."""
        for rows, arrays in self._pieces(start, stop) if start < stop else ():
            batch = self._batch_of(rows.start)
            self._setting.place(self._runner, self._first_row + batch.start, rows.start - batch.start)
            own = None if len(rows) == len(batch) else len(rows)
            yield rows, arrays, self._runner.run(self._trace(batch, arrays), arrays, own)
