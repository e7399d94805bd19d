"""One copy of a data set for each node."""

import io
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.stored import Decoder, is_instance, is_netcdf, is_store, is_xarray
from ..distributed.job import resolve
from ..distributed.memory import shared_bytes

_COPY_BYTES, _ALIGNMENT = 1 << 24, 64


class _Place(NamedTuple):
    """Where an array lies in the shared bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    strides: tuple[int, ...] | None = None

    def view(self, memory: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.start, self.strides)


class _Splitter(pickle.Pickler):
    """Pickles any structure but for its arrays, which it lists."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[np.ndarray] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in (np.ndarray, np.memmap) or value.dtype.hasobject:
            return None
        self.arrays.append(np.asarray(value))
        return len(self.arrays) - 1

    def reducer_override(self, value: Any) -> Any:
        if is_xarray(value) or is_instance(value, "xarray", "Dataset"):
            loaded = value.compute()
            if hasattr(loaded, "set_close"):
                loaded.set_close(None)  # or it would bring its open file along
            return loaded.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if is_netcdf(value) or (is_store(value) and hasattr(value, "chunks")):
            array = Decoder(value).read(slice(None)) if is_store(value) else value[...]
            return np.asanyarray, (array if np.ma.is_masked(array) else np.asarray(array),)
        if type(value) is np.ma.MaskedArray:
            return _masked, (np.asarray(value.data), value.mask, value.fill_value)
        if is_instance(value, "netCDF4", "Dataset"):
            return dict, (value.variables | getattr(value, "groups", {}),)
        is_open_file = isinstance(value, Mapping) and not isinstance(value, dict)  # of .npz or HDF5
        return (dict, (list(value.items()),)) if is_open_file else NotImplemented


def _masked(values: np.ndarray, mask: Any, fill_value: Any) -> np.ndarray:
    return np.ma.MaskedArray(values, mask, fill_value=fill_value)


def _split(value: Any) -> tuple[bytes, list[np.ndarray]]:
    splitter = _Splitter(outline := io.BytesIO())
    try:
        splitter.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"load() must return arrays, and values that can be pickled: {error}") from error
    return outline.getvalue(), splitter.arrays


def _join(outline: bytes, arrays: list[np.ndarray]) -> Any:
    views = [array.view() for array in arrays]
    for view in views:
        view.flags.writeable = False

    class Joiner(pickle.Unpickler):
        def persistent_load(self, index: int) -> np.ndarray:
            return views[index]

    return Joiner(io.BytesIO(outline)).load()


def shared(load: Callable[[], Any], *, comm: Any = None) -> Any:
    """Call `load()` once on each node, and give every rank there read-only views of its arrays.

    They may be inside tuples, dicts or any other objects that can be pickled. Other values are copied.
    """
    if not callable(load):
        raise TypeError("shared takes a function that loads the data, such as dn.shared(lambda: np.load(path))")
    communicator = resolve(comm)
    node, moves = communicator.node, list[tuple[_Place, np.ndarray]]()
    if communicator.size == 1:
        return _join(*_split(load()))

    def lay_out() -> tuple[bytes, list[_Place], int]:
        outline, arrays = _split(load())
        return outline, *_place(arrays, moves)

    with communicator.operation("shared"), communicator.waiting_patiently():
        plan = communicator.together(lambda: node.run_alone(lay_out) if node.rank == 0 else None)
        outline, places, size = node.share(plan)
        common = shared_bytes(communicator, size, reserve=False)
        memory = np.empty(size, np.uint8) if common is None else common
        node.run_alone(lambda: _move(moves, memory))
        if common is None:
            if communicator.rank == 0:
                print("distnet: these ranks cannot share memory, so each holds its own copy", file=sys.stderr)
            node.broadcast_in_place(memory)
        communicator.sync()
        return _join(outline, [place.view(memory) for place in places])


def _owner(array: np.ndarray) -> np.ndarray:
    """The array whose memory this one views, unless copying would put its rows in better order."""
    base: Any = array
    while getattr(base, "base", None) is not None:
        base = base.base
    is_plain = type(base) is np.ndarray and base.flags.c_contiguous and not base.dtype.hasobject
    return base if is_plain and array.size and array.ndim and array[:1].flags.c_contiguous else array


def _place(arrays: list[np.ndarray], moves: list[tuple[_Place, np.ndarray]]) -> tuple[list[_Place], int]:
    """Each array's place, and the bytes for all. Slices and windows that cover one array stay views of it."""
    owners, covered = [_owner(array) for array in arrays], Counter[int]()
    for array, owner in zip(arrays, owners, strict=True):
        covered[id(owner)] += array.nbytes
    places, starts, size = [], dict[int, int](), 0
    for array, owner in zip(arrays, owners, strict=True):
        moved = owner if covered[id(owner)] >= 0.9 * owner.nbytes else array
        if id(moved) not in starts:
            starts[id(moved)] = size
            moves.append((_Place(moved.shape, moved.dtype, size), moved))
            size += -(-moved.nbytes // _ALIGNMENT) * _ALIGNMENT
        start = starts[id(moved)] + array.ctypes.data - moved.ctypes.data
        places.append(_Place(array.shape, array.dtype, start, None if moved is array else array.strides))
    return places, size


def _move(moves: list[tuple[_Place, np.ndarray]], memory: np.ndarray) -> None:
    """Copy each array from its end, giving back its memory on the way where nothing else refers to it."""
    while moves:
        place, array = moves.pop()
        target = place.view(memory)
        if array.ndim and array.flags.c_contiguous and array.flags.owndata:
            step = max(1, _COPY_BYTES // max(1, array[:1].nbytes))
            try:
                for start in reversed(range(0, len(array), step)):
                    target[start : len(array)] = array[start:]
                    array.resize((start, *array.shape[1:]))
            except ValueError:  # NumPy refuses to shrink an array that has other references
                pass
        target[(slice(len(array)),) if array.ndim else ()] = array
