"""Keep reading off the critical path: unpack each chunk once, and ask for mapped pages early."""

import ctypes
import mmap
import resource
from collections import OrderedDict

import numpy as np

from .sources import Source, places_by_run, read_rows

_CACHE_BYTES = 160 << 20
_BLOCKS_TO_STAY_ALERT = 16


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
            result[places] = content[rows[places] - start]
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
    """Has the kernel fetch the pages of coming rows, for as long as the process is seen to touch the disk."""

    def __init__(self, sources: list[Source]) -> None:
        self._tables = [pair for source in sources for pair in source.mapped_tables() if pair[1][:1].flags.c_contiguous]
        self._disk_activity, self._alert = self._measure(), 1
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    @staticmethod
    def _measure() -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_majflt + usage.ru_inblock

    def is_needed(self) -> bool:
        """Asked once for each block of steps."""
        if not self._tables:
            return False
        before, self._disk_activity = self._disk_activity, self._measure()
        self._alert = _BLOCKS_TO_STAY_ALERT if self._disk_activity > before else self._alert - 1
        return self._alert >= 0

    def announce(self, rows: np.ndarray) -> None:
        rows = np.sort(rows)
        for first, table in self._tables:
            own = rows[slice(*np.searchsorted(rows, [first, first + len(table)]))] - first
            if not len(own):
                continue
            starts = table.ctypes.data + own * table.strides[0]
            pages, ends = starts - starts % mmap.PAGESIZE, starts + table[:1].nbytes
            pages, last = np.unique(pages[::-1], return_index=True)
            for page, end in zip(pages.tolist(), ends[::-1][last].tolist(), strict=True):
                self._madvise(page, end - page, mmap.MADV_WILLNEED)
