"""Rows that can be read by number: arrays, memory maps, HDF5, Zarr and NetCDF arrays, and users' own."""

import copy
import mmap
import os
import resource
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np

from ..core.arrays import numeric_or_masked
from ..core.matching import beside
from ..core.names import Named, Names, arranged, as_table, names_of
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


class Concatenated(Source, Named):
    """Several arrays, `.npy` paths or sources, one after the other, as one source. Their names are matched."""

    _reads_any_rows = True

    def __init__(self, *parts: Any) -> None:
        if len(parts) == 1 and isinstance(parts[0], Iterator | set):
            raise TypeError("Concatenated needs its parts in an order that every host agrees on; pass sorted(parts)")
        parts = tuple(parts[0]) if len(parts) == 1 and isinstance(parts[0], list | tuple) else parts
        if not parts:
            raise FileNotFoundError(f"Concatenated was given no parts on host {socket.gethostname()}")
        names = [str(part) if is_path(part) else f"part {index}" for index, part in enumerate(parts)]
        _allow_open_files(sum(map(is_path, parts)))
        self._given = list(zip(map(as_table, parts), names, strict=True))
        self._join(next((found for part, _ in self._given if (found := names_of(part)) and _has_rows(part)), {}), True)

    def _join(self, wanted: Names, is_strict: bool) -> None:
        given = [
            (arranged(part, wanted, name, is_strict) if _has_rows(part) else part, name) for part, name in self._given
        ]
        self._names = next((found for part, _ in given if (found := names_of(part)) and _has_rows(part)), {})
        self._given, self._parts = given, [(as_source(part, name), name) for part, name in given]
        filled = [pair for pair in self._parts if len(pair[0])] or self._parts[:1]
        first, first_name = filled[0]
        for part, name in filled:
            if part.shape[1:] != first.shape[1:]:
                raise ValueError(f"rows have shape {first.shape[1:]} in {first_name}, but {part.shape[1:]} in {name}")
        self._edges = np.cumsum([0, *(len(part) for part, _ in self._parts)])
        self.shape = (int(self._edges[-1]), *first.shape[1:])
        self.dtype = np.result_type(*{np.dtype(part.dtype) for part, _ in filled})

    def names(self) -> Names:
        return self._names

    def arranged(self, wanted: Names, name: str, is_strict: bool) -> Self:
        if not self._names or wanted == self._names:
            return self
        if not all(names_of(part) for part, _ in self._given if _has_rows(part)):
            sample = next(part for part, _ in self._given if names_of(part) and _has_rows(part))
            if arranged(sample, wanted, name, is_strict) is not sample:
                raise ValueError(f"the columns of {name} are in another order, and some of its parts have no names")
        return self._of([(part, f"{own} of {name}") for part, own in self._given], wanted, is_strict)

    def beside(self, name: str, others: dict[str, Any]) -> Self:
        """Each part's rows are matched with those of the same part of arrays that are cut alike."""
        alike = {
            key: other._given
            for key, other in others.items()
            if isinstance(other, Concatenated) and np.array_equal(other._edges, self._edges)
        }
        given = [
            (beside(part, f"{own} of {name}", {key: parts[index][0] for key, parts in alike.items()}), own)
            for index, (part, own) in enumerate(self._given)
        ]
        return (
            self if all(new[0] is old[0] for new, old in zip(given, self._given, strict=True)) else self._of(given, {})
        )

    def _of(self, given: list[tuple[Any, str]], wanted: Names, is_strict: bool = True) -> Self:
        other = copy.copy(self)
        other._given = given
        other._join(wanted, is_strict)
        return other

    def _with_parts(self, parts: list[Source]) -> Self:
        if all(new is old for new, (old, _) in zip(parts, self._parts, strict=True)):
            return self
        other = copy.copy(self)
        other._parts = [(part, name) for part, (_, name) in zip(parts, self._parts, strict=True)]
        return other

    def with_nan_masked(self) -> Self:
        return self._with_parts([part.with_nan_masked() for part, _ in self._parts])

    def redrawn(self, key: int) -> Source:
        return self._with_parts([part.redrawn(key + number) for number, (part, _) in enumerate(self._parts)])

    def joints(self) -> np.ndarray:
        """Where each part starts, and each part of a part, and where the last one ends."""
        starts = zip(self._edges, self._parts, strict=False)
        inner = (
            start + part.joints()[:-1] if isinstance(part, Concatenated) else [start] for start, (part, _) in starts
        )
        return np.concatenate([*inner, self._edges[-1:]])

    def needs_main_thread(self) -> bool:
        return any(part.needs_main_thread() for part, _ in self._parts)

    def read(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for index, places in places_by_run(self._edges, rows):
            result = put_rows(result, places, read_rows(*self._parts[index], rows[places] - self._edges[index]))
        return result

    def read_range(self, start: int, stop: int) -> np.ndarray:
        result, cuts = np.empty((stop - start, *self.shape[1:]), self.dtype), self._edges.clip(start, stop)
        for index in np.flatnonzero(np.diff(cuts)):
            first, last = cuts[index : index + 2]
            own = range(first - self._edges[index], last - self._edges[index])
            result = put_rows(result, slice(first - start, last - start), read_rows(*self._parts[index], own))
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


def _has_rows(part: Any) -> bool:
    return not hasattr(part, "__len__") or len(part) > 0


def _allow_open_files(count: int) -> None:
    """Each memory map keeps its file open, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > soft // 4 > 0:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard) if hard > 0 else soft + count, hard))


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
