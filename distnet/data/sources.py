"""Rows that can be read by number: arrays, memory maps, HDF5, Zarr and NetCDF arrays, and users' own."""

import mmap
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..core.arrays import numeric_or_masked
from ..core.stored import is_store, is_xarray
from ..core.weights import masked_where_nan
from ..distributed.memory import NodeMapping
from ..kernels.lookup import can_take_from
from .protocol import Source as Source
from .protocol import Table
from .stores import StoreSource

_MOST_BYTES_REORDERED = 1 << 25
# Validation may read while the next training rows are fetched, and two sources may share one open file.
_one_reader = threading.RLock()


def _maps_a_file(array: Any) -> bool:
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return isinstance(array, mmap.mmap) and not isinstance(array, NodeMapping)


class ArraySource(Source):
    _reads_any_rows = True

    def __init__(self, array: np.ndarray, nan_is_missing: bool = False) -> None:
        self.array, self.shape, self.dtype, self._nan_is_missing = array, array.shape, array.dtype, nan_is_missing

    def with_nan_masked(self) -> Source:
        return ArraySource(masked_where_nan(self.array)) if self._nan_is_missing else self

    def needs_main_thread(self) -> bool:
        return False

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]

    def mapped_tables(self) -> list[Table]:
        return [(0, self.array)] if _maps_a_file(self.array) else []

    def table(self) -> np.ndarray | None:
        """The array as the gathering kernel reads it. Only a small one is converted whole for that."""
        if np.ma.is_masked(self.array):
            return None
        table = np.asarray(self.array).view(np.uint8) if self.dtype == bool else np.asarray(self.array)
        if can_take_from(table):
            return table
        is_odd_float = table.dtype.kind == "f" and table.itemsize not in (4, 8)
        kind = np.dtype("f4" if table.itemsize < 4 else "f8") if is_odd_float else table.dtype.newbyteorder("=")
        return np.require(table, kind, ("C", "A")) if table.size * kind.itemsize <= _MOST_BYTES_REORDERED else None


class Repeated(ArraySource):
    """One row that stands for all."""

    def __init__(self, row: np.ndarray, rows: int) -> None:
        super().__init__(np.broadcast_to(row, (rows, *row.shape[1:])))
        self.row = row

    def read(self, rows: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.row, (len(rows), *self.shape[1:]))

    def mapped_tables(self) -> list[Table]:
        return []

    def table(self) -> np.ndarray | None:
        return None


def put_rows(result: np.ndarray, places: Any, rows: np.ndarray) -> np.ndarray:
    """`result[places] = rows`. The result is returned, as a masked array once it has to be one."""
    if isinstance(rows, np.ma.MaskedArray) and not isinstance(result, np.ma.MaskedArray):
        result = np.ma.MaskedArray(result, False)
    result[places] = rows
    return result


def runs_of(source: Source, rows: range, size: int) -> Iterator[range]:
    """`rows` in runs of about `size`, which end where the source's chunks do."""
    start, edges = rows.start, source.chunk_edges()
    while start < rows.stop:
        end = min(rows.stop, start + size)
        end = end if edges is None else min(rows.stop, int(edges[np.searchsorted(edges, end)]))
        yield range(start, end)
        start = end


def places_by_run(edges: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each run between two edges that holds some of `rows`: its number, and where they are in `rows`."""
    runs = np.searchsorted(edges, rows, "right") - 1
    order = np.argsort(runs, kind="stable")
    used, starts = np.unique(runs[order], return_index=True)
    return zip(used.tolist(), np.split(order, starts[1:]), strict=False)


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
            return np.lib.format.open_memmap(os.path.expanduser(path), "r")
        except (ValueError, IsADirectoryError) as error:
            raise ValueError(
                f"{path} is not a whole .npy file of numbers ({error}). "
                "Open any other format with its own library, and pass the array"
            ) from None


def as_source(data: Any, name: str) -> Source:
    if type(data) is np.ndarray:
        return ArraySource(numeric_or_masked(data, name))
    if is_path(data):
        data = _mapped_file(data)
    elif isinstance(data, list) and data and is_path(data[0]) and str(data[0]).endswith(".npy"):
        raise TypeError(f"{name} is a list of files; pass dn.Concatenated({name}) to read them as one")
    if is_xarray(data) and getattr(data, "variable", data)._in_memory:
        data = ArraySource(numeric_or_masked(data, name), nan_is_missing=True)
    elif not isinstance(data, Source):
        data = StoreSource(data) if is_store(data) else ArraySource(numeric_or_masked(data, name))
    elif not (getattr(data, "shape", None) and hasattr(data, "dtype")):
        raise TypeError(f"{type(data).__name__} must set shape, whose first entry counts the rows, and dtype")
    if np.dtype(data.dtype).kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {np.dtype(data.dtype)}; encode any text as numbers")
    return data


def read_rows(source: Source, name: str, rows: np.ndarray | range) -> np.ndarray:
    """Rows in any order, checked against what the source declared. They are masked where values are missing."""
    if source._reads_any_rows:
        return source.read_range(rows.start, rows.stop) if isinstance(rows, range) else source.read(rows)
    distinct: Any
    distinct, places = (rows, slice(None)) if isinstance(rows, range) else np.unique(rows, return_inverse=True)
    with _reading(name):
        given: Any = source.read_range(rows.start, rows.stop) if isinstance(rows, range) else source.read(distinct)
        result = numeric_or_masked(given, f"the rows of {name}")
        result = result if np.ma.is_masked(result) else np.asarray(result)
        dtype, shape = np.dtype(source.dtype), (len(distinct), *source.shape[1:])
        if result.shape != shape:
            raise ValueError(f"the source of {name} returned shape {result.shape}, not {shape}")
        if result.dtype != dtype and isinstance(result, np.ma.MaskedArray):
            result = np.ma.MaskedArray(result.filled(0), result.mask)  # what is masked need not fit the type
        converted = result.astype(dtype, copy=False)
        if dtype.kind != "f" and converted is not result and not np.array_equal(converted, result):
            raise TypeError(f"the source of {name} returned {result.dtype} values that its dtype, {dtype}, cannot hold")
        return converted[places]
