"""Give a model arrays of another type, so that the references and views its layers kept follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..kernels.runtime.workspace import aligned_zeros
from .tree import Holder, walk

Swaps = dict[int, tuple[np.ndarray, np.ndarray]]  # by the old array's id: it, and the new one


def _copy(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    copy = aligned_zeros(array.shape, dtype) if array.flags.c_contiguous else np.empty_like(array, dtype)
    copy[...] = array
    return copy


def same_view(view: np.ndarray, swaps: Swaps) -> np.ndarray:
    """What `view` is to the old array that it lies in, of the new one."""
    first, last = np.lib.array_utils.byte_bounds(view)
    for old, new in swaps.values():
        start = old.ctypes.data
        if old.flags.forc and old.dtype == view.dtype and start <= first < last <= start + old.nbytes:
            offset, *strides = (
                size // old.itemsize * new.itemsize for size in (view.ctypes.data - start, *view.strides)
            )
            return np.ndarray(view.shape, new.dtype, new.ravel("K"), offset, strides)
    return view


def _swapped(value: Any, swaps: Swaps) -> Any:
    """Arrays are found wherever they stand in nested dicts, lists and tuples."""
    if isinstance(value, np.ndarray):
        return swaps[id(value)][1] if id(value) in swaps else value if value.base is None else same_view(value, swaps)
    if type(value) is tuple:
        return tuple(_swapped(item, swaps) for item in value)
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _swapped(value[key], swaps)
    return value


def convert(model: Holder, dtype: np.dtype) -> Swaps:
    buffers = (array for _, f in walk(model) if not f.has_exact_buffers for array in f.own_buffers.values())
    arrays = (*model.parameters.values(), *buffers)
    swaps = {id(old): (old, _copy(old, dtype)) for old in arrays if old.dtype.kind == "f" and old.dtype != dtype}
    for _, function in walk(model):
        _swapped(vars(function), swaps)
        vars(function)["_dtype"] = dtype
    return swaps


@contextmanager
def in_float64(model: Holder) -> Iterator[None]:
    """Afterwards the model has its own arrays again, and the buffers' earlier values."""
    types = [(function, function._dtype) for _, function in walk(model)]
    buffers = [(array, array.copy()) for array in model.buffers.values() if array.flags.writeable]
    back = {id(new): (new, old) for old, new in convert(model, np.dtype(np.float64)).values()}
    try:
        yield
    finally:
        for function, dtype in types:
            _swapped(vars(function), back)
            vars(function)["_dtype"] = dtype
        for array, values in buffers:
            array[...] = values
