"""Walk nested functions, and name their arrays: `"2.1.weight"`."""

from __future__ import annotations

import fnmatch
from collections.abc import Container, Iterable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import ShapeError

if TYPE_CHECKING:
    from .function import ParametricFunction


class Structure:
    """Counts the changes to any model's layers, settings or arrays that outdate recorded tapes."""

    version = 0


class Watched:
    """An object whose settings are compiled into tapes, so that changing one must outdate them."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray) and getattr(self, "own_parameters", {}).get(name, value) is not value:
            raise AttributeError(f"to change this parameter, write layer.parameters[{name!r}] = values")
        Structure.version += name in vars(self)
        super().__setattr__(name, value)


def walk(root: ParametricFunction) -> Iterator[tuple[str, ParametricFunction]]:
    """Each function once, parents first, with the prefix of its names: `""`, `"0."`, `"2.1."`."""
    seen, pending = set(), [("", root)]
    while pending:
        prefix, function = pending.pop()
        if id(function) not in seen:
            seen.add(id(function))
            yield prefix, function
            pending += [(f"{prefix}{name}.", child) for name, child in reversed(function.children().items())]


def owned_arrays(root: ParametricFunction, store: str) -> Iterator[tuple[str, ParametricFunction, str, Any]]:
    """Each array once, as its full name, its owner, its name there, and itself."""
    seen = set()
    for prefix, function in walk(root):
        for name, array in getattr(function, store).items():
            if id(array) not in seen:
                seen.add(id(array))
                yield prefix + name, function, name, array


def split_name(name: str, children: Container[str]) -> tuple[str, str]:
    """The child that `name` starts with, whose own name may hold dots, and the rest."""
    for at, character in enumerate(name):
        if character == "." and name[:at] in children:
            return name[:at], name[at + 1 :]
    raise KeyError(name)


def matching(names: Iterable[str], pattern: str, purpose: str) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f'{purpose} takes parameters\' names or globs, such as "0.*", not {pattern!r}')
    names = names if isinstance(names, dict) else list(names)
    if found := [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return found
    raise ValueError(f"{purpose}: {pattern!r} matches no parameter; the model has {', '.join(names) or 'none'}")


class NamedArrays(MutableMapping[str, np.ndarray]):
    """A live view of a function's parameters or buffers, its children's included.

    Assigning to a name copies into its array, so that no reference to that array goes stale.
    """

    def __init__(self, function: ParametricFunction, store: str) -> None:
        self._function, self._store = function, store
        self._own = getattr(function, store)

    def _all(self) -> dict[str, np.ndarray]:
        return {name: array for name, _, _, array in owned_arrays(self._function, self._store)}

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._own:
            return self._own[name]
        children = self._function.children()
        child, rest = split_name(str(name), children)
        if (below := NamedArrays(children[child], self._store).get(rest)) is None:
            raise KeyError(name)
        return below

    def __setitem__(self, name: str, value: Any) -> None:
        current = self.get(name)
        if current is value:
            return
        if current is None and self._function.is_built_in:
            raise KeyError(f"there is no {name!r}; the names are {', '.join(self)}")
        if current is None or any(value is held for held in vars(self._function).values()):
            self._own[name] = value
            Structure.version += 1
        elif np.shape(value) != np.shape(current):
            raise ShapeError(f"{name!r} has shape {np.shape(current)}, and cannot take one of {np.shape(value)}")
        else:
            current[...] = value

    def __delitem__(self, name: str) -> None:
        del self._own[name]
        Structure.version += 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def items(self) -> Any:
        return self._all().items()

    def values(self) -> Any:
        return self._all().values()

    def copy(self) -> dict[str, np.ndarray]:
        return self._all()

    def __repr__(self) -> str:
        return repr(self._all())
