"""Tell quickly that no attribute of some objects has been changed, added or removed."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_PLAIN = (str, int, float, dict, list, np.dtype)


def _equals_only_its_like(value: Any) -> bool:
    """Whether no other object that `==` accepts would differ in effect. Large arrays make `==` on a container raise."""
    if isinstance(value, tuple):
        return all(map(_equals_only_its_like, value))
    return (
        value.size > 1
        if type(value) is np.ndarray
        else isinstance(value, _PLAIN) or type(value).__eq__ is object.__eq__
    )


class Snapshot:
    """It sees into the objects' dicts and lists, but not into their arrays or into other objects."""

    def __init__(self, objects: Iterable[Any]) -> None:
        found: dict[int, Any] = {}
        self._exact: list[tuple[Any, Any, Any]] = []  # each a container, a key and the very object
        self.sees_everything = True  # all attributes are of kinds whose changes it would notice
        for item in objects:
            self._add(getattr(item, "__dict__", {}), found)
        self._containers, self._copies = ([pair[at] for pair in found.values()] for at in range(2))

    def _add(self, container: dict[Any, Any] | list[Any], found: dict[int, Any], holds_state: bool = False) -> None:
        found[id(container)] = container, (copy := container.copy())
        for name, value in copy.items() if isinstance(copy, dict) else enumerate(copy):
            is_bookkeeping = name in ("_untrained", "input_names")
            if is_bookkeeping or not _equals_only_its_like(value):
                self._exact.append((container, name, value))
            if type(value) in (dict, list) and not is_bookkeeping and id(value) not in found:
                self._add(value, found, holds_state=name in ("own_parameters", "own_buffers"))
            elif isinstance(value, np.ndarray) and not holds_state:
                self.sees_everything = False

    def holds(self) -> bool:
        for container, name, value in self._exact:
            try:
                if container[name] is not value:
                    return False
            except LookupError:
                return False
        try:
            return self._containers == self._copies  # which passes over the same objects at once
        except Exception:
            return False
