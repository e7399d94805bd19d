"""Arrays of h5py, Zarr, netCDF4, xarray and Dask as sources."""

import copy
import sys
from typing import Any

import numpy as np

from ..core.stored import Decoder, is_instance, is_netcdf, is_xarray
from ..core.weights import masked_where_nan
from .protocol import Source


class StoreSource(Source):
    """Anything with a shape, a dtype and NumPy's indexing, which its own library reads."""

    def __init__(self, store: Any) -> None:
        self._store, self._decoder, self._masks_nan = store, Decoder(store), False
        self.shape, self.dtype = tuple(store.shape), self._decoder.dtype
        first = _chunks_of_rows(store)
        self._sizes = first if isinstance(first, tuple) else None
        self.chunk_rows = first[0] if isinstance(first, tuple) else first

    def chunk_edges(self) -> np.ndarray | None:
        return np.unique(np.cumsum([0, *self._sizes])) if self._sizes and len(self) else super().chunk_edges()

    def with_nan_masked(self) -> Source:
        masking = copy.copy(self)
        masking._masks_nan = is_xarray(self._store)
        return masking

    def needs_main_thread(self) -> bool:
        is_known = is_instance(self._store, "zarr", "Array") or is_instance(self._store, "h5py", "Dataset")
        return not is_known and "netCDF4" in sys.modules  # Dask and xarray may read through it

    def read(self, rows: np.ndarray) -> np.ndarray:
        # In some versions of HDF5 a selection's time grows with the square of its length.
        parts = [self._select(part) for part in np.array_split(rows, 1 + len(rows) // 4096)]
        if len(parts) == 1:
            return parts[0]
        return np.ma.concatenate(parts) if any(map(np.ma.is_masked, parts)) else np.concatenate(parts)

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self._select(slice(start, stop))

    def _select(self, rows: np.ndarray | slice) -> np.ndarray:
        values = self._decoder.read(rows)
        return masked_where_nan(values) if self._masks_nan else values


def _chunks_of_rows(store: Any) -> Any:
    """The rows in a chunk, or in each chunk, or `None`. NetCDF's usual chunks of one row allow any order."""
    if is_netcdf(store):
        sizes = store.chunking() if hasattr(type(store), "chunking") else None
        return sizes[0] if isinstance(sizes, list) and sizes[0] > 1 else None
    if chunks := getattr(store, "chunks", None):
        return chunks[0]
    if is_xarray(store) and not store.encoding.get("contiguous"):
        rows = store.encoding.get("preferred_chunks", {}).get(store.dims[0])
        return None if rows == 1 else rows
    return None
