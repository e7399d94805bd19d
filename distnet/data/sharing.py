"""One copy of a data set for each node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import numeric
from ..distributed.job import resolve
from ..distributed.memory import shared_bytes

_COPY_BYTES = 1 << 24


@dataclass(frozen=True)
class _Place:
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int

    @property
    def stop(self) -> int:
        return self.start + int(np.prod(self.shape)) * self.dtype.itemsize


def _map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if hasattr(value, "keys") and not hasattr(value, "shape"):
        return {key: _map_nested(function, value[key]) for key in value}
    if isinstance(value, tuple) or (isinstance(value, list) and any(hasattr(item, "shape") for item in value)):
        return (tuple if isinstance(value, tuple) else list)(_map_nested(function, item) for item in value)
    return function(value)


def _read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def _as_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    return numeric(value, "what load() returned") if getattr(value, "shape", None) else value


def shared(load: Callable[[], Any], *, comm: Any = None) -> Any:
    """Call `load()` once on each node, and give every rank there read-only views of its arrays.

    It may return an array, or tuples, lists and dicts of arrays. Other values are copied.
    """
    communicator = resolve(comm)
    node, arrays, size = communicator.node, [], 0
    if communicator.size == 1:
        return _map_nested(lambda value: _read_only(_as_array(value)), load())

    def place(value: Any) -> Any:
        nonlocal size
        value = _as_array(value)
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return value
        arrays.append((_Place(value.shape, value.dtype, size), value))
        size = -(-arrays[-1][0].stop // 64) * 64
        return arrays[-1][0]

    with communicator.operation("shared"):
        outline = communicator.together(
            lambda: node.run_alone(lambda: _map_nested(place, load())) if node.rank == 0 else None
        )
        outline, size = node.share((outline, size))
        memory = shared_bytes(communicator, size, reserve=False)
        is_shared = memory is not None
        memory = np.empty(size, np.uint8) if memory is None else memory

        def view(value: Any) -> Any:
            is_array = isinstance(value, _Place)
            return np.ndarray(value.shape, value.dtype, memory, value.start) if is_array else value

        node.run_alone(lambda: _move(arrays, view))
        if not is_shared:
            node.broadcast_in_place(memory)
        communicator.sync()
        return _map_nested(lambda value: _read_only(view(value)), outline)


def _unreshaped(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory, where this one only gives it another shape, as `np.load` does."""
    base = array.base
    if not (isinstance(base, np.ndarray) and array.flags.c_contiguous and base.flags.c_contiguous):
        return array
    return base if (base.size, base.dtype) == (array.size, array.dtype) else array


def _move(arrays: list[tuple[_Place, np.ndarray]], view: Callable[[_Place], np.ndarray]) -> None:
    """Copy each array from its end, giving back its memory on the way where nothing else refers to it."""
    while arrays:
        place, array = arrays.pop()
        target = view(place)
        array = _unreshaped(array)
        target = target.reshape(array.shape)
        if array.ndim and array.flags.c_contiguous and array.flags.owndata:
            step = max(1, _COPY_BYTES // max(1, array[:1].nbytes))
            try:
                for start in reversed(range(0, len(array), step)):
                    target[start : len(array)] = array[start:]
                    array.resize((start, *array.shape[1:]))
            except ValueError:  # NumPy refuses to shrink an array that has other references
                pass
        target[(slice(len(array)),) if array.ndim else ()] = array
