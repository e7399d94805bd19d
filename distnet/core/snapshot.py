"""Tell quickly that no attribute of some objects has been set, added or removed."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np


class Snapshot:
    """It sees into the objects' dicts and lists, but not into their arrays or into other objects."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._views: list[Any] = []
        self._containers: set[int] = set()
        self.sees_everything = True  # all attributes are of kinds whose changes it would notice
        for item in objects:
            self._add(getattr(item, "__dict__", {}))
        self._seen = list(itertools.chain.from_iterable(self._views))

    def _add(self, container: dict[Any, Any] | list[Any], holds_state: bool = False) -> None:
        self._containers.add(id(container))
        self._views += [container.keys(), container.values()] if isinstance(container, dict) else [container]
        for name, value in container.items() if isinstance(container, dict) else enumerate(container):
            if (
                type(value) in (dict, list)
                and name not in ("_untrained", "input_names")
                and id(value) not in self._containers
            ):
                self._add(value, holds_state=name in ("own_parameters", "own_buffers"))
            elif isinstance(value, np.ndarray) and not holds_state:
                self.sees_everything = False

    def holds(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        return len(now) == len(self._seen) and all(map(operator.is_, now, self._seen, strict=True))
