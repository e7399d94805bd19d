"""What a source of rows provides."""

import itertools
import math
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ..core.arrays import numeric_or_masked

Table = tuple[int, np.ndarray]  # an array that holds rows from some number on


class Source:
    """A subclass sets `shape` and `dtype` and writes `read`. Reads come from a second thread, one at a time.

    If rows are cheaper to read in whole runs, as in a compressed file, it also sets `chunk_rows`.
    """

    shape: tuple[int, ...]
    dtype: Any
    chunk_rows: int | None = None
    _reads_any_rows = False  # in any order, from any thread, and with no need of a check

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The rows with these numbers, which are distinct and in increasing order."""
        raise NotImplementedError(f"{type(self).__name__} must define read(rows)")

    def read_range(self, start: int, stop: int) -> np.ndarray:
        rows = numeric_or_masked(self.read(np.arange(start, stop)), "the source's rows")
        return rows.copy()  # since `read` may use its buffer again

    def redrawn(self, _key: int) -> Source:
        """A source of random rows returns one with other rows, which follow from the key. Each pass has its own."""
        return self

    def with_nan_masked(self) -> Source:
        """As targets are read: xarray marks what is missing with NaN."""
        return self

    def needs_main_thread(self) -> bool:
        """NetCDF's library crashes if two threads are in it, and a transform or a layer may enter it at any time."""
        module = sys.modules.get(type(self).__module__)
        held = [item for value in vars(self).values() for item in _few_items(value)]
        origins = [_library_of(value) for value in (*held, *(vars(module).values() if module else ()))]
        imported = getattr(getattr(self.read, "__code__", None), "co_names", ())
        return not {"netCDF4", "xarray"}.isdisjoint((*origins, *imported))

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


def _few_items(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return list(itertools.islice(items, 8))


def _library_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    return str((value if isinstance(value, type | FunctionType) else type(value)).__module__).partition(".")[0]
