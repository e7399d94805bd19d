"""Rows that can be read by number: arrays, memory maps, h5py and Zarr arrays, and users' own."""

import math
import mmap
import os
import resource
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..core.arrays import numeric
from ..distributed.memory import NodeMapping
from ..kernels.lookup import can_take_from

Table = tuple[int, np.ndarray]  # an array that holds rows from some number on
_MOST_BYTES_REORDERED = 1 << 25
# Validation may read while the next training rows are fetched, and two sources may share one open file.
_one_reader = threading.RLock()


class Source:
    """A subclass sets `shape` and `dtype` and writes `read`. Reads come from a second thread, one at a time.

    If rows are cheaper to read in whole runs, as in a compressed file, it also sets `chunk_rows`.
    """

    shape: tuple[int, ...]
    dtype: Any
    chunk_rows: int | None = None

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The rows with these numbers, which are distinct and in increasing order."""
        raise NotImplementedError(f"{type(self).__name__} must define read(rows)")

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return np.array(self.read(np.arange(start, stop)))  # a copy, since `read` may use its buffer again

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


def _maps_a_file(array: Any) -> bool:
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return isinstance(array, mmap.mmap) and not isinstance(array, NodeMapping)


class ArraySource(Source):
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]

    def mapped_tables(self) -> list[Table]:
        return [(0, self.array)] if _maps_a_file(self.array) else []

    def table(self) -> np.ndarray | None:
        """The array as the gathering kernel reads it. Only a small one is converted whole for that."""
        table = self.array.view(np.uint8) if self.dtype == bool else self.array
        if can_take_from(table):
            return table
        is_odd_float = table.dtype.kind == "f" and table.itemsize not in (4, 8)
        kind = np.dtype("f4" if table.itemsize < 4 else "f8") if is_odd_float else table.dtype.newbyteorder("=")
        return np.require(table, kind, ("C", "A")) if table.size * kind.itemsize <= _MOST_BYTES_REORDERED else None


class StoreSource(Source):
    """Anything with a shape, a dtype and NumPy's indexing, which its own library reads."""

    def __init__(self, store: Any) -> None:
        self._store, self.shape, self.dtype = store, tuple(store.shape), np.dtype(store.dtype)
        first = (getattr(store, "chunks", None) or (None,))[0]
        self.chunk_rows = first[0] if isinstance(first, tuple) else first

    def read(self, rows: np.ndarray) -> np.ndarray:
        # In some versions of HDF5 a selection's time grows with the square of its length.
        return np.concatenate([self._select(part) for part in np.array_split(rows, 1 + len(rows) // 256)])

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self._select(slice(start, stop))

    def _select(self, rows: np.ndarray | slice) -> np.ndarray:
        return numeric(self._store[rows], "the stored array")


def is_store(data: Any) -> bool:
    """An array that stays in its file until it is sliced, unlike those of NumPy, pandas, SciPy or JAX."""
    is_array = isinstance(getattr(data, "dtype", None), np.dtype) and bool(getattr(data, "shape", None))
    return is_array and not any(hasattr(data, mark) for mark in ("__dlpack__", "iloc", "toarray"))


class Concatenated(Source):
    """Several arrays, `.npy` paths or sources, one after the other, as one source."""

    def __init__(self, *parts: Any) -> None:
        if len(parts) == 1 and isinstance(parts[0], Iterator | set):
            raise TypeError("Concatenated needs its parts in an order that every host agrees on; pass sorted(parts)")
        parts = tuple(parts[0]) if len(parts) == 1 and isinstance(parts[0], list | tuple) else parts
        if not parts:
            raise FileNotFoundError(f"Concatenated was given no parts on host {socket.gethostname()}")
        names = [str(part) if is_path(part) else f"part {index}" for index, part in enumerate(parts)]
        _allow_open_files(sum(map(is_path, parts)))
        self._parts = [(as_source(part, name), name) for part, name in zip(parts, names, strict=True)]
        filled = [pair for pair in self._parts if len(pair[0])] or self._parts[:1]
        first, first_name = filled[0]
        for part, name in filled:
            if part.shape[1:] != first.shape[1:]:
                raise ValueError(f"rows have shape {first.shape[1:]} in {first_name}, but {part.shape[1:]} in {name}")
        self._edges = np.cumsum([0, *(len(part) for part, _ in self._parts)])
        self.shape = (int(self._edges[-1]), *first.shape[1:])
        self.dtype = np.result_type(*{np.dtype(part.dtype) for part, _ in filled})

    def read(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for index, places in places_by_run(self._edges, rows):
            result[places] = read_rows(*self._parts[index], rows[places] - self._edges[index])
        return result

    def read_range(self, start: int, stop: int) -> np.ndarray:
        result, cuts = np.empty((stop - start, *self.shape[1:]), self.dtype), self._edges.clip(start, stop)
        for index in np.flatnonzero(np.diff(cuts)):
            first, last = cuts[index : index + 2]
            own = range(first - self._edges[index], last - self._edges[index])
            result[first - start : last - start] = read_rows(*self._parts[index], own)
        return result

    def chunk_edges(self) -> np.ndarray | None:
        each = [part.chunk_edges() for part, _ in self._parts]
        if all(edges is None for edges in each):
            return None
        step = max(1, (1 << 20) // self.row_bytes)  # for parts that have no chunks of their own
        spans = zip(each, self._edges, self._edges[1:], strict=False)
        inner = (np.arange(start, stop, step) if edges is None else edges + start for edges, start, stop in spans)
        return np.unique(np.concatenate([self._edges, *inner]))

    def mapped_tables(self) -> list[Table]:
        starts = zip(self._edges.tolist(), self._parts, strict=False)
        return [(start + first, table) for start, (part, _) in starts for first, table in part.mapped_tables()]


def places_by_run(edges: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each run between two edges that holds some of `rows`: its number, and where they are in `rows`."""
    runs = np.searchsorted(edges, rows, "right") - 1
    order = np.argsort(runs, kind="stable")
    used, starts = np.unique(runs[order], return_index=True)
    return zip(used.tolist(), np.split(order, starts[1:]), strict=False)


def _allow_open_files(count: int) -> None:
    """Each memory map keeps its file open, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > soft // 4 > 0:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard) if hard > 0 else soft + count, hard))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with _one_reader:
            yield
    except Exception as error:
        error.add_note(f"distnet could not read {name} on host {socket.gethostname()}")
        raise


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _mapped_file(path: Any) -> np.ndarray:
    with _reading(str(path)):
        try:
            return np.lib.format.open_memmap(path, "r")
        except (ValueError, IsADirectoryError) as error:
            raise ValueError(
                f"{path} is not a whole .npy file of numbers ({error}). "
                "Open any other format with its own library, and pass the array"
            ) from None


def as_source(data: Any, name: str) -> Source:
    if is_path(data):
        data = _mapped_file(data)
    elif isinstance(data, list) and data and is_path(data[0]) and str(data[0]).endswith(".npy"):
        raise TypeError(f"{name} is a list of files; pass dn.Concatenated({name}) to read them as one")
    if not isinstance(data, Source):
        data = StoreSource(data) if is_store(data) else ArraySource(numeric(data, name))
    elif not (getattr(data, "shape", None) and hasattr(data, "dtype")):
        raise TypeError(f"{type(data).__name__} must set shape, whose first entry counts the rows, and dtype")
    if np.dtype(data.dtype).kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {np.dtype(data.dtype)}; encode any text as numbers")
    return data


def read_rows(source: Source, name: str, rows: np.ndarray | range) -> np.ndarray:
    """Rows in any order, checked against what the source declared."""
    if isinstance(source, ArraySource | Concatenated):
        return source.read_range(rows.start, rows.stop) if isinstance(rows, range) else source.read(rows)
    distinct: Any
    distinct, places = (rows, slice(None)) if isinstance(rows, range) else np.unique(rows, return_inverse=True)
    with _reading(name):
        given: Any = source.read_range(rows.start, rows.stop) if isinstance(rows, range) else source.read(distinct)
        result, dtype, shape = np.asarray(given), np.dtype(source.dtype), (len(distinct), *source.shape[1:])
        if result.shape != shape:
            raise ValueError(f"the source of {name} returned shape {result.shape}, not {shape}")
        converted = result.astype(dtype, copy=False)
        if dtype.kind != "f" and converted is not result and not np.array_equal(converted, result):
            raise TypeError(f"the source of {name} returned {result.dtype} values that its dtype, {dtype}, cannot hold")
        return converted[places]
