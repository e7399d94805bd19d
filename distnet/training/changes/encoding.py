"""Write changes as JSON and arrays. `decoding.py` reads them.

The JSON is a list of objects. Each says how to find or make one, and which of its parts to set.
"""

import functools
import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from enum import Enum
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .names import label, name_of
from .parts import MEMBER, MISSING, SLOT, has_only_attributes, part, parts_of
from .reach import CONTENT, Place, Reach, in_words, owner_of
from .watch import raw_bytes, stored_part

CONTAINERS = dict, list, set, deque, bytearray
_WITH_CONTENT = np.ndarray, np.random.BitGenerator, np.random.RandomState, random.Random


class NotCarriedError(ValueError):
    """A callback made a change that other ranks and checkpoints cannot be told of."""


class Encoder:
    """The reader has its own copies of the objects that are `known`, and perhaps of those that callbacks hold.

    A known object is the same there, but for the places given to `add`. A held one is set in full.
    """

    def __init__(self, known: Reach, held: Reach, model_arrays: Collection[np.ndarray], for_file: bool = False) -> None:
        self.objects: list[dict[str, Any]] = []
        self.arrays: list[np.ndarray] = []
        self._known, self._held, self._is_lenient = known, held, for_file
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._stored_elsewhere = set(map(id, model_arrays)) if for_file else set()
        self._viewable = defaultdict[int, list[np.ndarray]](list)
        for array in (*known.arrays, *model_arrays):
            if array.flags.c_contiguous:
                self._viewable[id(owner_of(array))].append(array)

    def add(self, places: Iterable[Place]) -> None:
        """What these places of known objects hold now."""
        for place in places:
            try:
                self._set(place, self._is_lenient)
            except NotCarriedError as error:
                steps = [] if place.key is None else [(place.kind, place.key)]
                raise NotCarriedError(
                    f"a callback changed {in_words([*self._known.path_to(place.holder), *steps])}, but {error} "
                    "cannot be carried to other ranks or into a checkpoint. Change numbers, text, NumPy arrays, "
                    "containers or your own objects, and make any function before calling fit"
                ) from None

    def _set(self, place: Place, is_lenient: bool, value: Any = MISSING) -> None:
        holder, kind, key = place
        objects, arrays = len(self.objects), len(self.arrays)
        try:
            if kind == CONTENT:
                content = self._content(holder)
            elif kind == MEMBER:
                content = self._value(tuple(holder))
            else:
                content = self._value(part(holder, kind, key) if value is MISSING else value)
            entry = [kind, self._value(key), content]
            self.objects[self._number(holder)].setdefault("parts", []).append(entry)
        except NotCarriedError:
            if not is_lenient:
                raise
            del self.objects[objects:], self.arrays[arrays:]
            while len(self._numbers) > objects:
                self._numbers.popitem()

    def _content(self, item: Any) -> Any:
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            self.arrays.append(raw_bytes(stored := stored_part(item)))
            return {"tuple": [len(self.arrays) - 1, self._value(stored.shape), self._value(item.dtype)]}
        if isinstance(item, np.random.BitGenerator):
            return self._frozen(item.state)
        if isinstance(item, np.random.RandomState):
            return self._frozen(item.get_state(legacy=False))
        if isinstance(item, random.Random):
            return self._frozen(item.getstate())
        raise NotCarriedError(f"a change inside a {type(item).__name__}")

    def _frozen(self, state: Any) -> Any:
        """Whole as soon as it is read, unlike an object whose parts are set later."""
        if isinstance(state, dict):
            return {"dict": [self._value(tuple(state)), {"tuple": [*map(self._frozen, state.values())]}]}
        return self._value(tuple(state.tolist()) if isinstance(state, np.ndarray) else state)

    def _value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        form, *arguments = self._form(value) or [None]
        return {form: [*map(self._value, arguments)]} if form else {"object": self._number(value)}

    def _form(self, value: Any) -> tuple[Any, ...]:
        """For what has no identity: the name of a way to build it, and the arguments."""
        match value:
            case _ if value is MISSING:
                return ("missing",)
            case Enum():
                return "enum", type(value), value.name
            case tuple() | frozenset() if type(value) in (tuple, frozenset):
                return type(value).__name__, *value
            case tuple():
                return "named tuple", type(value), *value
            case np.generic():
                return "scalar", value.dtype, value.tobytes()
            case np.dtype() if value.names is None and not value.hasobject:
                return "dtype", value.str
            case bytes():
                return "bytes", value.hex()
            case complex():
                return "complex", value.real, value.imag
            case slice() | range():
                return type(value).__name__, value.start, value.stop, value.step
            case Path():
                return "path", str(value)
            case MethodType() if value not in self._known:
                return "method", value.__self__, value.__name__
            case functools.partial() if value not in self._known and value not in self._held:
                return "partial", value.func, value.args, tuple(value.keywords.items())
        return ()

    def _number(self, item: Any) -> int:
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(self.objects), item
            self.objects.append(entry := {"label": label(item)})
            if item in self._known:
                entry["known"] = self._value(tuple(self._known.path_to(item)))
            else:
                self._describe(item, entry)
        return self._numbers[id(item)][0]

    def _describe(self, item: Any, entry: dict[str, Any]) -> None:
        if item in self._held:
            entry["held"] = self._value(tuple(self._held.path_to(item)))
        if isinstance(item, np.ndarray) and (view := self._as_view(item)):
            entry["make"] = self._value(view)
            return
        try:
            entry["make"] = self._value(self._recipe(item))
        except NotCarriedError:
            if "held" not in entry:
                raise
        if isinstance(item, _WITH_CONTENT) and id(item) not in self._stored_elsewhere:
            self._set(Place(item, CONTENT), self._is_lenient)
        # Code also reads what no callback would change, such as a logger.
        is_lenient = self._is_lenient or isinstance(item, type | FunctionType | ModuleType | np.ufunc)
        for kind, keys, values in parts_of(item):
            if kind == MEMBER:
                self._set(Place(item, kind), is_lenient)
                continue
            for key, value in zip(keys, values, strict=True):
                if not (kind == SLOT and key == "__bases__"):
                    self._set(Place(item, kind, key), is_lenient, value)

    def _as_view(self, array: np.ndarray) -> tuple[Any, ...] | None:
        others, (first, last) = self._viewable.get(id(owner_of(array)), []), byte_bounds(array)
        for other in () if type(array) is not np.ndarray or any(each is array for each in others) else others:
            if (start := other.ctypes.data) <= first and last <= start + other.nbytes:
                return "view", other, array.shape, array.dtype, array.ctypes.data - start, array.strides
        return None

    def _recipe(self, item: Any) -> tuple[Any, ...]:
        kind = type(item)
        if name := name_of(item):
            return "named", *name
        if isinstance(item, type | FunctionType | ModuleType):
            raise NotCarriedError(f"{getattr(item, '__qualname__', item.__name__)}, which was made during the run,")
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return "masked array" if isinstance(item, np.ma.MaskedArray) else "array", item.shape, item.dtype
        if kind is np.random.Generator:
            return "generator", item.bit_generator
        if isinstance(item, np.random.BitGenerator):
            return "bit generator", kind
        if kind in (np.random.RandomState, random.Random):
            return (kind.__name__,)
        if kind is deque:
            return "deque", item.maxlen
        is_available = kind in self._known or kind in self._held or name_of(kind)
        if is_available and (isinstance(item, CONTAINERS) or has_only_attributes(kind)):
            return "instance", kind
        raise NotCarriedError(f"a new {kind.__name__}")
