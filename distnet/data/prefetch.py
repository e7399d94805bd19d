"""Keep reading off the critical path: unpack each chunk once, and ask for mapped pages early."""

import ctypes
import mmap
import os
import resource
import sys
from collections import OrderedDict

import numpy as np

from .sources import Source, places_by_run, put_rows, read_rows

_CACHE_BYTES = 80 << 20  # for each source
_BLOCKS_TO_STAY_ALERT, _RUN_BYTES = 16, 1 << 17
_madvise = ctypes.CDLL(None).madvise  # unlike mmap's method, it lets other threads run
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def chunks_that_fit(sources: list[Source]) -> int:
    """How many chunks of each source a `ChunkReader` can keep at once, with room to spare."""
    large = (source for source in sources if len(source) * source.row_bytes > _CACHE_BYTES)
    sizes = [each.row_bytes * int(np.diff(edges).max()) for each in large if (edges := each.chunk_edges()) is not None]
    return int(0.8 * _CACHE_BYTES) // max(sizes) if sizes else sys.maxsize


class ChunkReader:
    """Reads a chunked source in whole chunks, and keeps each until all its rows have been served."""

    def __init__(self, source: Source, name: str, edges: np.ndarray) -> None:
        self._source, self._name, self._edges = source, name, edges
        self._kept: OrderedDict[int, tuple[np.ndarray, int]] = OrderedDict()
        self._bytes = 0

    def read(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self._source.shape[1:]), self._source.dtype)
        for chunk, places in places_by_run(self._edges, rows):
            start, stop = self._edges[chunk : chunk + 2].tolist()
            if chunk in self._kept:
                content, unserved = self._kept.pop(chunk)
                self._bytes -= content.nbytes
            else:
                content, unserved = read_rows(self._source, self._name, range(start, stop)), stop - start
            result = put_rows(result, places, content[rows[places] - start])
            if unserved > len(places):
                self._kept[chunk] = content, unserved - len(places)
                self._bytes += content.nbytes
            while self._bytes > _CACHE_BYTES and len(self._kept) > 4:
                self._bytes -= self._kept.popitem(last=False)[1][0].nbytes
        return result

    def begin_epoch(self) -> None:
        """What is left was waiting for rows that went to other ranks."""
        self._kept.clear()
        self._bytes = 0


class PageAdvisor:
    """Has the kernel fetch the pages of coming rows, for as long as the process is seen to touch the disk.

    Files that fit in memory are fetched in long runs, which fills the cache soonest. From others only the rows
    themselves are read. Reading more than the files hold shows that a limit leaves less room than the machine has.
    """

    def __init__(self, sources: list[Source]) -> None:
        self._tables = [pair for source in sources for pair in source.mapped_tables() if pair[1][:1].flags.c_contiguous]
        self._bytes = sum(table.nbytes for _, table in self._tables)
        self._first_usage = self._usage = resource.getrusage(resource.RUSAGE_SELF)
        self._alert = 1
        self._fetched_runs: set[int] | None = set()

    def is_needed(self) -> bool:
        """Asked once for each block of steps."""
        if not self._tables:
            return False
        before, now = self._usage, resource.getrusage(resource.RUSAGE_SELF)
        has_read = (now.ru_majflt, now.ru_inblock) != (before.ru_majflt, before.ru_inblock)
        self._usage, self._alert = now, _BLOCKS_TO_STAY_ALERT if has_read else self._alert - 1
        return self._alert >= 0

    def announce(self, rows: np.ndarray) -> None:
        if self._fetched_runs is not None and not self._fits():
            self._fetched_runs = None
            self._advise_all(mmap.MADV_RANDOM)  # or each page that was missed would bring its neighbours
        rows = np.sort(rows)
        for first, table in self._tables:
            own = rows[slice(*np.searchsorted(rows, [first, first + len(table)]))] - first
            starts = table.ctypes.data + own * table.strides[0]
            for start, stop in self._spans(table, starts) if len(own) else ():
                _madvise(start, stop - start, mmap.MADV_WILLNEED)

    def close(self) -> None:
        if self._fetched_runs is None:
            self._advise_all(mmap.MADV_NORMAL)

    def _spans(self, table: np.ndarray, starts: np.ndarray) -> list[tuple[int, int]]:
        """What to fetch for rows at these addresses."""
        stops = starts + table[:1].nbytes
        if self._fetched_runs is None:
            pages, last = np.unique((starts - starts % mmap.PAGESIZE)[::-1], return_index=True)
            return list(zip(pages.tolist(), stops[::-1][last].tolist(), strict=True))
        low, high = _page_bounds(table)
        inside = np.minimum(
            starts[:, None] + np.arange(0, table[:1].nbytes + _RUN_BYTES, _RUN_BYTES), stops[:, None] - 1
        )
        runs = set(np.unique(inside - inside % _RUN_BYTES).clip(low).tolist()) - self._fetched_runs
        self._fetched_runs |= runs
        return [(start, min(high, start - start % _RUN_BYTES + _RUN_BYTES)) for start in sorted(runs)]

    def _fits(self) -> bool:
        read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - self._first_usage.ru_inblock)
        return read < 1.2 * self._bytes < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def _advise_all(self, advice: int) -> None:
        for _, table in self._tables:
            low, high = _page_bounds(table)
            _madvise(low, high - low, advice)


def _page_bounds(table: np.ndarray) -> tuple[int, int]:
    low, high = np.lib.array_utils.byte_bounds(table)
    return low - low % mmap.PAGESIZE, high
