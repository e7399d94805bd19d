"""Every object that can be reached from a few roots, with a path to each that other ranks and runs can follow."""

import operator
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .parts import ITEM, MEMBER, MISSING, VARIABLE, Parts, Reader, is_constant, part, readers

CONTENT = "content"  # the kind of place that is an array's values, or a random generator's state
Path = list[tuple[str, Any]]


class Place(NamedTuple):
    holder: Any
    kind: str
    key: Any = None  # members and content change as a whole


def owner_of(array: Any) -> Any:
    """The object whose memory an array views."""
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return array


def follow(roots: dict[str, Any], path: Path) -> Any:
    """`MISSING` where the path leads nowhere."""
    item = roots
    for kind, key in path:
        item = part(item, kind, key)
    return item


def in_words(path: Path) -> str:
    steps = (
        f"[{key!r}]" if kind in (ITEM, MEMBER) else f"'s variable {key}" if kind == VARIABLE else f".{key}"
        for kind, key in path[1:]
    )
    return f"{path[0][1]}{''.join(steps)}"


def _is_same(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) and type(first) in (int, float, str)
    return first is second or (is_plain and first == second)


class Reach:
    """It keeps the objects alive, so that their ids stay theirs."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        self.arrays: list[np.ndarray] = []
        self.sealed: list[Any] = []  # libraries' objects whose parts cannot be listed
        self._found_at: dict[int, tuple[Any, Place]] = {}
        self._seen: list[tuple[Any, Reader, Parts]] = []
        pending = deque((item, Place(roots, ITEM, name)) for name, item in roots.items())
        while pending:
            item, place = pending.popleft()
            if id(item) not in self._found_at and not is_constant(type(item)):
                self._found_at[id(item)] = item, place
                pending += self._visit(item)

    def _visit(self, item: Any) -> Iterator[tuple[Any, Place]]:
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            self.arrays.append(item)
        elif not readers(type(item)):
            self.sealed.append(item)
        for read in readers(type(item)):
            kind, keys, values = parts = read(item)
            if not (kind == MEMBER and isinstance(item, tuple | frozenset)):
                self._seen.append((item, read, parts))
            if not isinstance(item, set | frozenset):  # whose order differs from one process to the next
                pairs = zip(keys, values, strict=False)  # a logger's thread may be adding to them
                yield from ((value, Place(item, kind, key)) for key, value in pairs if not is_constant(type(value)))

    def __contains__(self, item: Any) -> bool:
        return id(item) in self._found_at

    def place_of(self, item: Any) -> Place:
        return self._found_at[id(item)][1]

    def path_to(self, item: Any) -> Path:
        path = []
        while item is not self.roots:
            item, kind, key = self.place_of(item)
            path.append((kind, key))
        return path[::-1]

    def places(self) -> Iterator[tuple[Place, Any]]:
        """Each that can be changed, and what it holds."""
        for item, _, (kind, keys, values) in self._seen:
            if kind == MEMBER:
                yield Place(item, kind), values
            else:
                yield from ((Place(item, kind, key), value) for key, value in zip(keys, values, strict=True))

    def look_again(self) -> tuple[list[Place], bool]:
        """The places that changed since the last look, and whether the same objects can still be reached."""
        places, replaced = [], list[Any]()
        for index, (item, read, (kind, keys, values)) in enumerate(self._seen):
            _, new_keys, new_values = parts = read(item)
            if all(map(operator.is_, values, new_values, strict=False)) and keys == new_keys:
                continue
            self._seen[index] = item, read, parts
            old, new = dict(zip(keys, values, strict=True)), dict(zip(new_keys, new_values, strict=True))
            changed = [key for key in new | old if not _is_same(old.get(key, MISSING), new.get(key, MISSING))]
            replaced += (table.get(key) for key in changed for table in (old, new))
            places += [Place(item, kind, key) for key in ([None] if changed and kind == MEMBER else changed)]
        return places, all(is_constant(type(value)) for value in replaced)
