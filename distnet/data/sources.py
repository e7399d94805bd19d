"""Rows that can be read by number: arrays, memory maps, h5py and Zarr arrays, and users' own."""

import math
import mmap
import os
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import numeric
from ..kernels.lookup import can_take_from

Table = tuple[int, np.ndarray]  # an array that holds rows from some number on


class Source:
    """A subclass sets `shape` and `dtype` and writes `read`. It may be read from a second thread.

    If rows are cheaper to read in whole runs, as in a compressed file, it also sets `chunk_rows`.
    """

    shape: tuple[int, ...]
    dtype: Any
    chunk_rows: int | None = None

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The rows with these numbers, which are distinct and in increasing order."""
        raise NotImplementedError(f"{type(self).__name__} must define read(rows)")

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self.read(np.arange(start, stop))

    def chunk_edges(self) -> np.ndarray | None:
        return np.append(np.arange(0, len(self), self.chunk_rows), len(self)) if self.chunk_rows else None

    def mapped_tables(self) -> list[Table]:
        """The memory maps behind this source, whose pages the kernel can be asked to fetch."""
        return []

    @property
    def row_bytes(self) -> int:
        return max(1, math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize)

    def __len__(self) -> int:
        return self.shape[0]


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, mmap.mmap)


class ArraySource(Source):
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]

    def mapped_tables(self) -> list[Table]:
        return [(0, self.array)] if _is_mapped(self.array) else []

    def table(self) -> np.ndarray | None:
        """The array as the gathering kernel reads it. One in memory is reordered once if need be."""
        table = self.array.view(np.uint8) if self.dtype == bool else self.array
        if can_take_from(table):
            return table
        is_odd_float = table.dtype.kind == "f" and table.itemsize not in (4, 8)
        kind = (np.float32 if table.itemsize < 4 else np.float64) if is_odd_float else table.dtype.newbyteorder("=")
        return None if _is_mapped(table) else np.require(table, kind, ("C", "A"))


class StoreSource(Source):
    """Anything with a shape, a dtype and slices, which its own library reads."""

    def __init__(self, store: Any) -> None:
        self._store, self.shape, self.dtype = store, tuple(store.shape), np.dtype(store.dtype)
        first = (getattr(store, "chunks", None) or (None,))[0]
        self.chunk_rows = first[0] if isinstance(first, tuple) else first

    def read(self, rows: np.ndarray) -> np.ndarray:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self.read_range(int(run[0]), int(run[-1]) + 1) for run in runs])

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self._store[start:stop])


class Concatenated(Source):
    """Several arrays, `.npy` paths or sources, one after the other, as one source."""

    def __init__(self, *parts: Any) -> None:
        parts = tuple(parts[0]) if len(parts) == 1 and isinstance(parts[0], list | tuple) else parts
        self._parts = [as_source(part, f"part {index}") for index, part in enumerate(parts)]
        if len(shapes := {part.shape[1:] for part in self._parts}) != 1:
            raise ValueError(f"Concatenated needs parts whose rows have one shape, not {sorted(shapes)}")
        self._edges = np.cumsum([0, *map(len, self._parts)])
        self.shape = (int(self._edges[-1]), *shapes.pop())
        self.dtype = np.result_type(*(part.dtype for part in self._parts))

    def read(self, rows: np.ndarray) -> np.ndarray:
        cuts = np.searchsorted(rows, self._edges)
        used = np.flatnonzero(np.diff(cuts))
        pieces = [self._parts[i].read(rows[cuts[i] : cuts[i + 1]] - self._edges[i]) for i in used]
        return np.concatenate(pieces, dtype=self.dtype)

    def chunk_edges(self) -> np.ndarray | None:
        each = [part.chunk_edges() for part in self._parts]
        if all(edges is None for edges in each):
            return None
        step = max(1, (1 << 20) // self.row_bytes)  # for parts that have no chunks of their own
        own = [
            np.arange(0, len(part), step) if edges is None else edges
            for part, edges in zip(self._parts, each, strict=True)
        ]
        return np.unique(
            np.concatenate([self._edges, *(edges + start for edges, start in zip(own, self._edges, strict=False))])
        )

    def mapped_tables(self) -> list[Table]:
        starts = zip(self._edges.tolist(), self._parts, strict=False)
        return [(start + first, table) for start, part in starts for first, table in part.mapped_tables()]


def reading(name: str, read: Callable[[], np.ndarray]) -> np.ndarray:
    try:
        return read()
    except Exception as error:
        error.add_note(f"distnet could not read {name} on host {socket.gethostname()}")
        raise


def _mapped_file(path: Any) -> np.ndarray:
    if not os.fspath(path).endswith(".npy"):
        raise ValueError(
            f"only a .npy file can be given by its path; open {path} with its own library and pass the array"
        )
    return np.load(path, mmap_mode="r", allow_pickle=False)


def as_source(data: Any, name: str) -> Source:
    if isinstance(data, str | os.PathLike):
        path = data
        data = reading(str(path), lambda: _mapped_file(path))
    if not isinstance(data, Source):
        is_store = hasattr(data, "chunks") and isinstance(getattr(data, "dtype", None), np.dtype) and data.shape
        data = StoreSource(data) if is_store else ArraySource(numeric(data, name))
    if np.dtype(data.dtype).kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {np.dtype(data.dtype)}; encode any text as numbers")
    return data


def read_rows(source: Source, name: str, rows: np.ndarray | range) -> np.ndarray:
    """Rows in any order, checked against what the source declared."""
    if isinstance(rows, range):
        result = reading(name, lambda: source.read_range(rows.start, rows.stop))
    elif isinstance(source, ArraySource):
        return source.read(rows)
    else:
        distinct, places = np.unique(rows, return_inverse=True)
        result = reading(name, lambda: source.read(distinct))
    expected = (len(rows) if isinstance(rows, range) else len(distinct), *source.shape[1:])
    if np.shape(result) != expected:
        raise ValueError(f"the source of {name} returned shape {np.shape(result)}, not {expected}")
    result = np.asarray(result, source.dtype)
    return result if isinstance(rows, range) else result[places]
