"""This rank's rows for each step of an epoch."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from .dataset import Dataset
from .order import Order
from .parts import Part
from .prefetch import ChunkReader, PageAdvisor
from .sources import ArraySource, Repeated, read_rows

_BLOCK_BYTES, _MOST_BLOCK_ROWS, _MOST_BLOCK_STEPS = 1 << 23, 1 << 15, 256


def cut_batches(
    starts: np.ndarray, stops: np.ndarray, micro_batch_size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each micro-batch, the start of its batch and its own start and stop."""
    micro_starts = starts[:, None] + np.arange(0, int((stops - starts).max()), micro_batch_size)
    batch, micro = np.nonzero(micro_starts < stops[:, None])
    first = micro_starts[batch, micro]
    return starts[batch], first, np.minimum(first + micro_batch_size, stops[batch])


class Feed:
    """Works in blocks of steps, and prepares the next block while this one trains."""

    def __init__(self, dataset: Dataset, order: Order, ranks: int, micro_batch_size: int | None, gathers: bool) -> None:
        self._dataset, self._order = dataset, order
        self._micro_batch_size = micro_batch_size or order.batch_size
        self._gathers, self._is_outdated = gathers and not dataset.has_masks_apart, False
        self._needs_main_thread = any(source.needs_main_thread() for source in dataset.sources)
        self._open()
        self._advisor = PageAdvisor(dataset.sources)
        self._reader_thread = ThreadPoolExecutor(1, "distnet-reader")  # starts with its first task
        own_rows = max(
            1, order.batch_size * dataset.local_rows // dataset.rows if dataset.is_local else order.batch_size // ranks
        )
        block_rows = min(_MOST_BLOCK_ROWS, _BLOCK_BYTES // sum(source.row_bytes for source in dataset.sources))
        self._block_places = order.batch_size * min(_MOST_BLOCK_STEPS, max(1, block_rows // own_rows))
        self._coming: tuple[tuple[int, int], Callable[[], list[list[Part]]]] | None = None
        self._reading: Future[Any] | None = None

    def _open(self) -> None:
        dataset = self._dataset
        tables = [source.table() if isinstance(source, ArraySource) else None for source in dataset.sources]
        self._is_direct = all(
            table is not None or isinstance(source, Repeated)
            for source, table in zip(dataset.sources, tables, strict=True)
        )
        self._tables: Any = tuple(tables) if self._gathers and all(table is not None for table in tables) else None
        self._readers: list[Callable[[np.ndarray], np.ndarray]] = []
        self._chunk_readers: list[ChunkReader] = []
        for source, name, table in zip(dataset.sources, dataset.names, tables, strict=True):
            if (edges := source.chunk_edges()) is not None:
                self._chunk_readers.append(ChunkReader(source, name, edges))
                self._readers.append(self._chunk_readers[-1].read)
            else:
                # A transform must see the type that was given.
                plain = ArraySource(table) if table is not None and table.dtype == source.dtype else source
                self._readers.append(functools.partial(read_rows, plain, name))

    def batches(self, epoch: int, place: int) -> Iterator[list[Part]]:
        """The parts of each batch from `place` to the end of the epoch."""
        while place < self._dataset.rows:
            is_prepared = self._coming and self._coming[0] == (epoch, place)
            block = (self._coming[1] if self._coming and is_prepared else self._prepare(epoch, place))()
            following = place + self._block_places
            key = (epoch, following) if following < self._dataset.rows else (epoch + 1, 0)
            self._coming, self._is_outdated = (key, self._prepare(*key)), False
            for parts in block:
                yield parts
                place += self._order.batch_size
                if self._is_outdated:
                    break

    def wait(self) -> None:
        """Return once no other thread is reading, so that users' code may call any library."""
        if self._reading:
            wait([self._reading])

    def refresh(self) -> None:
        """Forget the copies of the data, which has changed. The next batch is read anew."""
        self.wait()
        self._coming, self._is_outdated = None, True
        self._open()

    def _prepare(self, epoch: int, start: int) -> Callable[[], list[list[Part]]]:
        size, total = self._order.batch_size, self._dataset.rows
        batch_starts = np.arange(start, min(start + self._block_places, total), size)
        batch_starts, starts, stops = cut_batches(
            batch_starts, np.minimum(batch_starts + size, total), self._micro_batch_size
        )
        before, firsts, counts = self._order.own_part(starts, stops)
        ends = counts.cumsum()
        numbers = self._order.rows_at(np.repeat(firsts - ends + counts, counts) + np.arange(ends[-1]), epoch)
        plan = np.stack(
            [starts - batch_starts, stops - starts, starts - batch_starts + before, ends - counts, ends], 1
        ).tolist()
        assemble = functools.partial(self._assemble, plan, numbers, epoch, begins_epoch=start == 0)
        if is_on_disk := self._advisor.is_needed():
            self._reader_thread.submit(self._advisor.announce, numbers)
        if self._needs_main_thread or (self._is_direct and not is_on_disk):
            return assemble
        self._reading = self._reader_thread.submit(assemble)
        return self._reading.result

    def _read(self, numbers: np.ndarray, epoch: int) -> list[np.ndarray]:
        dataset, key = self._dataset, self._order.key(epoch)
        return [
            read(numbers) if (fresh := source.redrawn(key)) is source else read_rows(fresh, name, numbers)
            for read, source, name in zip(self._readers, dataset.sources, dataset.names, strict=True)
        ]

    def _assemble(self, plan: list[list[int]], numbers: np.ndarray, epoch: int, begins_epoch: bool) -> list[list[Part]]:
        for reader in self._chunk_readers if begins_epoch else ():
            reader.begin_epoch()
        arrays = self._read(numbers, epoch) if self._tables is None and len(numbers) else []
        arrays = self._dataset.for_steps(arrays, numbers)
        batches: list[list[Part]] = []
        for place, rows, first_row, start, stop in plan:
            if place == 0:
                batches.append([])
            if start == stop:
                part = Part(rows, place, (), self._dataset.first_row, start=place)
            elif self._tables:
                part = Part(rows, first_row, numbers[start:stop], self._tables, True, place)
            else:
                part = Part(rows, first_row, numbers[start:stop], [array[start:stop] for array in arrays], start=place)
            batches[-1].append(part)
        return batches

    def close(self) -> None:
        self._reader_thread.shutdown(cancel_futures=True)
        self._advisor.close()
