"""Make the changes that an `Encoder` wrote."""

import functools
import random
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np

from ...core.errors import MismatchError
from ...kernels.runtime.workspace import aligned_zeros
from .encoding import CONTAINERS
from .names import label, named
from .parts import MISSING, set_part
from .reach import CONTENT, Place, follow, in_words
from .watch import stored_part


def _numbers_type(text: str) -> np.dtype:
    if (dtype := np.dtype(text)).hasobject:
        raise ValueError(f"an array of {dtype} does not hold numbers")
    return dtype


def _stretches(shape: tuple[int, ...], array: np.ndarray) -> bool:
    return len(shape) == array.ndim and all(size in (1, full) for size, full in zip(shape, array.shape, strict=True))


def _method(owner: Any, name: str) -> MethodType:
    if not isinstance(method := getattr(owner, name), MethodType):
        raise TypeError(f"{name} is not a method")
    return method


def _instance(kind: Any) -> Any:
    base: Any = next((base for base in kind.__mro__ if base.__module__ in ("builtins", "collections", "types")), object)
    return base.__new__(kind)


def _bit_generator(kind: type) -> np.random.BitGenerator:
    if not issubclass(kind, np.random.BitGenerator):
        raise TypeError(f"{kind} is no random generator")
    return kind()


_FORMS: dict[str, Callable[..., Any]] = {
    "missing": lambda: MISSING,
    "enum": lambda kind, name: kind.__members__[name],
    "tuple": lambda *members: members,
    "frozenset": lambda *members: frozenset(members),
    "named tuple": lambda kind, *members: tuple.__new__(kind, members),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "scalar": lambda dtype, content: np.frombuffer(content, dtype)[0],
    "dtype": _numbers_type,
    "bytes": bytes.fromhex,
    "complex": complex,
    "slice": slice,
    "range": range,
    "path": Path,
    "method": _method,
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **dict(keywords)),
}
_RECIPES: dict[str, Callable[..., Any]] = {
    "named": named,
    "instance": _instance,
    "array": lambda shape, dtype: aligned_zeros(shape, _numbers_type(dtype)),
    "masked array": lambda shape, dtype: np.ma.zeros(shape, _numbers_type(dtype)),
    "view": lambda array, shape, dtype, *place: np.ndarray(shape, _numbers_type(dtype), array, *place),
    "generator": np.random.Generator,
    "bit generator": _bit_generator,
    "RandomState": np.random.RandomState,
    "Random": random.Random,
    "deque": lambda length: deque(maxlen=length),
}


class Decoder:
    def __init__(
        self, objects: list[dict[str, Any]], arrays: Sequence[np.ndarray], known: dict[str, Any], held: dict[str, Any]
    ) -> None:
        self._entries, self._arrays, self._roots = objects, arrays, {"known": known, "held": held}
        self._objects: dict[int, Any] = {}

    def apply(self) -> list[Place]:
        """Returns the places that it set."""
        settings = []
        for number, entry in enumerate(self._entries):  # all are found before any path changes
            item = self._object(number)
            parts = [(kind, self._value(key), self._value(value)) for kind, key, value in entry.get("parts", ())]
            settings.append((item, "known" not in entry, parts))
        for item, is_set_in_full, parts in settings:
            if is_set_in_full and isinstance(item, CONTAINERS):
                item.clear()
            for kind, key, value in parts:
                self._set_content(item, value) if kind == CONTENT else set_part(item, kind, key, value)
        return [Place(item, kind, key) for item, _, parts in settings for kind, key, _ in parts]

    def _value(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((form, arguments),) = value.items()
        return self._object(arguments) if form == "object" else _FORMS[form](*map(self._value, arguments))

    def _object(self, number: int) -> Any:
        if number not in self._objects:
            self._objects[number] = self._find_or_make(self._entries[number])
        return self._objects[number]

    def _find_or_make(self, entry: dict[str, Any]) -> Any:
        recipe, *arguments = self._value(entry.get("make", {"tuple": [None]}))
        where = ""
        for start in entry.keys() & self._roots.keys():
            path = self._value(entry[start])
            item, where = follow(self._roots[start], path), f" at {in_words(path)}"
            fits = recipe != "array" or [getattr(item, name, None) for name in ("shape", "dtype")] == arguments
            if item is not MISSING and label(item) == entry["label"] and fits and recipe != "view":
                return item
        if recipe and (item := _RECIPES[recipe](*arguments)) is not MISSING:
            return item
        raise MismatchError(
            f"a callback's change needs a {entry['label']}{where}, and there is none; "
            "every rank, and a resumed run, must build the same objects and callbacks afresh"
        )

    def _set_content(self, item: Any, content: Any) -> None:
        if isinstance(item, np.ndarray):
            number, shape, dtype = content
            if not _stretches(shape, target := stored_part(item).view()):
                raise MismatchError(f"a callback changed an array of shape {shape}, which has {target.shape} here")
            target.flags.writeable = True  # pandas hands out read-only views of memory that is not
            target[...] = self._arrays[number].view(dtype).reshape(shape)
        elif isinstance(item, np.random.BitGenerator):
            item.state = content
        else:
            (item.set_state if isinstance(item, np.random.RandomState) else item.setstate)(content)
