"""Arrays that stay in their files, with the packing and the missing values that the CF conventions describe."""

import base64
import struct
import sys
from typing import Any

import numpy as np


def is_instance(data: Any, module: str, *kinds: str) -> bool:
    """`isinstance`, for a library that need not be installed."""
    library = sys.modules.get(module)
    return library is not None and isinstance(data, tuple(getattr(library, kind) for kind in kinds))


def is_xarray(data: Any) -> bool:
    return is_instance(data, "xarray", "DataArray", "Variable")


def is_netcdf(data: Any) -> bool:
    """A variable of one file, or of an `MFDataset`."""
    return is_instance(data, "netCDF4._netCDF4", "Variable", "_Variable")


def is_store(data: Any) -> bool:
    """An array that is read by slicing it, unlike those of NumPy, pandas, SciPy or JAX."""
    if is_xarray(data):
        return data.ndim > 0
    if is_instance(data, "netCDF4", "Dataset"):  # it answers unknown attributes with a KeyError
        return False
    is_array = isinstance(getattr(data, "dtype", None), np.dtype) and bool(getattr(data, "shape", None))
    return is_array and not any(hasattr(data, mark) for mark in ("__dlpack__", "iloc", "toarray"))


class Decoder:
    """Reads a store's true values, with the missing ones masked. netCDF4 and xarray mostly do that themselves."""

    def __init__(self, store: Any) -> None:
        self._store, self._stored_type = store, np.dtype(store.dtype)
        is_number = self._stored_type.kind in "fiu"
        attributes = {} if is_netcdf(store) or not is_number else getattr(store, "attrs", {})
        # xarray keeps attributes through arithmetic and unpacking, after which they describe other numbers.
        is_stale = is_xarray(store) and self._stored_type.kind == "f"

        def numbers(name: str) -> list[Any]:
            if name not in attributes:
                return []
            value = attributes[name]
            return _number_in(value, name) if isinstance(value, str | bytes) else list(np.ravel(value))

        is_unsigned = attributes.get("_Unsigned") in ("true", b"true") and self._stored_type.kind == "i"
        self._raw_type = np.dtype(self._stored_type.str.replace("i", "u")) if is_unsigned else self._stored_type
        self._missing = self._as_raw(
            [*numbers("_FillValue"), *numbers("missing_value"), *_unwritten(store, attributes)]
        )
        limits = [] if is_xarray(store) else numbers("valid_range")
        self._least = [] if is_xarray(store) else self._as_raw(limits[:1] or numbers("valid_min"))
        self._most = [] if is_xarray(store) else self._as_raw(limits[1:] or numbers("valid_max"))
        self._scale, self._offset = ([], []) if is_stale else (numbers("scale_factor"), numbers("add_offset"))
        if len(self._scale) > 1 or len(self._offset) > 1:
            raise ValueError("a stored array's scale_factor and add_offset must each be one number")
        packing = [*self._scale, *self._offset]
        self.dtype = np.result_type(self._raw_type, np.float32, *packing) if packing else self._raw_type
        self.changes_values = bool(packing or self._missing or self._least or self._most or is_unsigned)
        if is_netcdf(store) and is_number and store.shape[0]:
            self.dtype = store[:1].dtype

    def _as_raw(self, values: list[Any]) -> list[Any]:
        """Attributes may be written in another type than the values that they stand for."""
        if self._raw_type.kind == "f":
            with np.errstate(over="ignore"):
                return [self._raw_type.type(value) for value in values]
        wrap = 0 if self._raw_type == self._stored_type else 1 << 8 * self._raw_type.itemsize
        return [value.item() + (wrap if value < 0 else 0) for value in values]

    def read(self, rows: np.ndarray | slice) -> np.ndarray:
        raw = self._store[rows]
        raw = np.asanyarray(raw.compute() if is_instance(raw, "dask.array", "Array") else raw)  # keeps its mask
        if not self.changes_values:
            return raw
        raw, mask = raw.astype(self._raw_type, copy=False), np.zeros(raw.shape, bool)
        for value in self._missing:
            mask |= np.isnan(raw) if np.isnan(value) else raw == value
        for least in self._least:
            mask |= raw < least
        for most in self._most:
            mask |= raw > most
        values = raw.astype(self.dtype, copy=False)
        for scale in self._scale:
            values = np.where(mask, 0, values) * scale
        for offset in self._offset:
            values = values + offset
        return np.ma.MaskedArray(values, mask) if mask.any() else values


def _number_in(text: str | bytes, name: str) -> list[Any]:
    """Zarr's attributes are JSON, so xarray writes a float there as its eight bytes in base 64."""
    try:
        return [np.float64(struct.unpack("<d", base64.b64decode(text))[0] if text[-1:] == "=" else text)]
    except ValueError, struct.error:
        if name in ("scale_factor", "add_offset"):
            raise ValueError(f"a stored array's {name} must be a number, not {text!r}") from None
        return []  # no value can equal it


def _unwritten(store: Any, attributes: Any) -> list[Any]:
    """The value of what was never written, in the layouts where that means missing."""
    if "_ARRAY_DIMENSIONS" in attributes and getattr(store, "fill_value", None) is not None:  # xarray's Zarr 2
        return list(np.ravel(store.fill_value))
    if "_Netcdf4Coordinates" in attributes and store.dtype.itemsize > 1 and getattr(store, "fillvalue", 0):
        return list(np.ravel(store.fillvalue))
    return []
