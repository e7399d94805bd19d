"""Several sources, one after the other, as one."""

import copy
import resource
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np

from ..core.matching import beside
from ..core.names import Named, Names, arranged, as_table, names_of
from .protocol import Source, Table
from .sources import as_source, is_path, places_by_run, put_rows, read_rows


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
