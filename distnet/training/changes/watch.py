"""Tell what a piece of code changed, by looking before and after."""

import io
import pickle
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .reach import CONTENT, Place, Reach, owner_of

_LARGEST_COPIED_BYTES, _BLOCK_BYTES = 1 << 22, 1 << 20
_LARGEST_ALWAYS_COMPARED_BYTES = 1 << 14


def stored_part(array: np.ndarray) -> np.ndarray:
    """A plain array, with one entry along each axis that is only broadcast."""
    array = np.asarray(array)
    return array[tuple(slice(None if stride else 1) for stride in array.strides)] if 0 in array.strides else array


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _array_mark(array: np.ndarray) -> Any:
    array = stored_part(array)
    array = array.T if array.flags.f_contiguous else array
    if array.nbytes <= _LARGEST_COPIED_BYTES:
        return array.tobytes()
    checksum, rows = 0, max(1, _BLOCK_BYTES // array[:1].nbytes)
    for start in range(0, len(array), rows):
        checksum = zlib.crc32(raw_bytes(array[start : start + rows]).data, checksum)
    return checksum


def _sealed_mark(item: Any) -> bytes | None:
    pickler = pickle.Pickler(content := io.BytesIO())
    pickler.fast = True  # so that the bytes follow from the values alone
    try:
        pickler.dump(item)
    except Exception:  # an open file, a lock or the like, which has no value to compare
        return None
    return content.getvalue()


def _mark(item: Any) -> Any:
    """Equal for equal content."""
    return _array_mark(item) if isinstance(item, np.ndarray) and not item.dtype.hasobject else _sealed_mark(item)


def _can_be_written(array: np.ndarray) -> bool:
    owner = owner_of(array)
    return array.flags.writeable or (isinstance(owner, np.ndarray) and owner.flags.writeable)


def out_of_reach(watched: Reach, callbacks: Reach) -> list[np.ndarray]:
    """The large arrays whose memory the callbacks have no way to, and that can be locked in case they find one."""
    if any(hasattr(type(item), "__array__") or isinstance(item, memoryview) for item in callbacks.sealed):
        return []  # a data frame or the like may share any array's memory
    reached = defaultdict[int, list[np.ndarray]](list)
    for array in callbacks.arrays:
        reached[id(owner_of(array))].append(array)

    def can_be_locked(array: np.ndarray) -> bool:
        owner = owner_of(array)
        is_reached = any(np.may_share_memory(array, other) for other in reached.get(id(owner), ()))
        return isinstance(owner, np.ndarray) and owner.flags.owndata and owner.flags.writeable and not is_reached

    return [array for array in watched.arrays if array.nbytes > _LARGEST_ALWAYS_COMPARED_BYTES and can_be_locked(array)]


@contextmanager
def read_only(arrays: list[np.ndarray]) -> Iterator[None]:
    """Costs nothing, where comparing would read all of the data."""
    locked = [each for each in (*map(owner_of, arrays), *arrays) if each.flags.writeable]
    for array in locked:
        array.flags.writeable = False
    try:
        yield
    except ValueError as error:
        if locked and "read-only" in str(error):
            error.add_note("distnet: to change a large array, a callback must hold it in a variable or an attribute")
        raise
    finally:
        for array in locked:
            array.flags.writeable = True


class Watch:
    """Nothing but the watched code changes the arrays in `steady`, so one look serves as after and as before."""

    def __init__(self, roots: dict[str, Any], steady: Collection[np.ndarray] = ()) -> None:
        self.reach, self._is_current = Reach(roots), True
        self._steady = set(map(id, steady))
        self._marks: dict[int, tuple[Any, Any]] = {}

    def catch_up(self) -> bool:
        """Whether other objects can be reached than at the last look."""
        if is_outdated := not (self._is_current and self.reach.look_again()[1]):
            self.reach = Reach(self.reach.roots)
        return is_outdated

    def begin(self, ignored: Collection[int] = ()) -> None:
        """After `catch_up`. `ignored` has the ids of arrays and sealed objects whose content is not compared."""
        arrays = (array for array in self.reach.arrays if id(array) not in ignored and _can_be_written(array))
        items = [*arrays, *(item for item in self.reach.sealed if id(item) not in ignored)]
        self._marks = {id(item): self._marks.get(id(item)) or (item, _mark(item)) for item in items}

    def end(self) -> list[Place]:
        """What has changed since `begin`. Paths in `reach` are still those from before."""
        places, self._is_current = self.reach.look_again()
        before, self._marks = self._marks, {}
        for key, (item, mark) in before.items():
            if (now := _mark(item)) != mark:
                places.append(Place(item, CONTENT))
            if key in self._steady:
                self._marks[key] = item, now
        return places
