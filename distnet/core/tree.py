"""Walk nested functions, and name their arrays: `"2.1.weight"`."""

import fnmatch
from collections.abc import Container, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np

from ..tensor.trace import current
from .errors import ShapeError

type Holder = Any  # a `Parametrized`, which is built on this module


def walk(root: Holder) -> Iterator[tuple[str, Any]]:
    """Each function once, parents first, with the prefix of its names: `""`, `"0."`, `"2.1."`."""
    seen, pending = set(), [("", root)]
    while pending:
        prefix, function = pending.pop()
        if id(function) not in seen:
            seen.add(id(function))
            yield prefix, function
            children = reversed(function.children().items())
            pending += [(f"{prefix}{name}." if name else prefix, child) for name, child in children]


def owned_arrays(root: Holder, store: str) -> Iterator[tuple[str, Any, str, Any]]:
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
    if "" in children:
        return "", name
    raise KeyError(name)


def matching(names: Iterable[str], pattern: str, purpose: str) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f'{purpose} takes parameters\' names or globs, such as "0.*", not {pattern!r}')
    names = names if isinstance(names, dict) else list(names)
    if found := [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return found
    raise ValueError(f"{purpose}: {pattern!r} matches no parameter; the model has {', '.join(names) or 'none'}")


def _as_seen(array: np.ndarray) -> Any:
    return array if current.trace is None else current.trace.stand_in(array)


class NamedArrays(MutableMapping[str, np.ndarray]):
    """A live view of a function's parameters or buffers, its children's included.

    Assigning to a name copies into its array, so that no reference to that array goes stale. Under a trace, it
    holds stand-ins.
    """

    def __init__(self, function: Holder, store: str) -> None:
        self._function, self._store = function, store
        self._own = getattr(function, store)

    def _all(self) -> dict[str, np.ndarray]:
        return {name: _as_seen(array) for name, _, _, array in owned_arrays(self._function, self._store)}

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._own:
            return _as_seen(self._own[name])
        children = self._function.children()
        child, rest = split_name(str(name), children)
        if (below := NamedArrays(children[child], self._store).get(rest)) is None:
            raise KeyError(name)
        return below

    def __setitem__(self, name: str, value: Any) -> None:
        array = self.get(name)
        if array is value:
            return
        is_fixed = self._function.has_fixed_arrays and type(self._function).__module__.startswith("distnet.")
        if array is None and (is_fixed or current.trace):
            raise KeyError(f"there is no {name!r}; the names are {', '.join(self)}")
        if array is None or (not current.trace and any(value is held for held in vars(self._function).values())):
            self._own[name] = value
        elif np.shape(value) != np.shape(array):
            raise ShapeError(f"{name!r} has shape {np.shape(array)}, and cannot take one of {np.shape(value)}")
        else:
            array[...] = value

    def __delitem__(self, name: str) -> None:
        del self._own[name]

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
