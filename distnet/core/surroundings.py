"""All that users' traced code can read, so that it need not be traced again while none of that has changed.

It is found by following attributes, globals and closures. Anything that is not known to give the same at each call,
such as a file, the clock or another library, makes the code `Unknowable`, and such code is traced every time.
"""

import argparse
import builtins
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np

from ..tensor.errors import is_users
from ..tensor.stand_in import FUNCTIONS
from ..tensor.transforms import derivative, scan, stop_gradient
from .bytecode import read_code
from .context import context

_MOST_ITEMS, _MOST_BYTES = 20_000, 1 << 20
_UNCHANGING = (NoneType, bool, int, float, complex, str, bytes, range, np.dtype, np.number, np.bool)
_BUILT_IN = "abs all any bool dict divmod enumerate float int isinstance len list map max min pow range reversed round"
_BUILT_IN += " slice sorted sum super tuple zip AssertionError NotImplementedError RuntimeError TypeError ValueError"
_OF_NUMPY = "arange array asarray eye full identity linspace ndarray ones tri zeros float32 float64 int64 complex64"
_STATE = ("own_parameters", "own_buffers")
_NEVER_CALLED = (
    "__init__",
    "__new__",
    "__post_init__",
    "__repr__",
    "__eq__",
    "__hash__",
    "__replace__",
    "__annotate_func__",
)


class Unknowable(Exception):
    pass


@functools.cache
def _pure() -> set[int]:
    """The ids of functions and types whose results follow from their arguments."""
    named = [*map(vars(builtins).get, _BUILT_IN.split()), *map(vars(np).get, _OF_NUMPY.split())]
    own = derivative, scan, stop_gradient, context, np.fft.fftfreq, np.fft.rfftfreq, functools.reduce, ...
    return set(map(id, (*named, *own, *FUNCTIONS, *filter(callable, vars(math).values()))))


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith("distnet.") or kind in (object, SimpleNamespace, argparse.Namespace)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _codes(inner) if isinstance(inner, CodeType) else ()


class Surroundings:
    """Of the `objects`, as they are before a trace."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._views: list[Iterable[Any]] = []  # of containers
        self._classes: set[type] = set()
        self._met: dict[int, Any] = {}
        self._names: dict[tuple[int, str], tuple[Any, str]] = {}  # each looked up in a module
        self._cells: list[CellType] = []
        self._functions: list[FunctionType] = []
        self._arrays: list[np.ndarray] = []
        self._pending, self._bytes = list(objects), 0
        while self._pending:
            self._meet(self._pending.pop())
        self._seen, self._found = self._now(), self._contents()

    def _now(self) -> list[Any]:
        values = [names.get(name) for names, name in self._names.values()] + [
            cell.cell_contents for cell in self._cells
        ]
        for function in self._functions:
            values += function.__code__, function.__defaults__, function.__kwdefaults__
        return [*itertools.chain.from_iterable(self._views), *values]

    def _contents(self) -> list[Any]:
        return [(array.shape, array.dtype, array.tobytes()) for array in self._arrays]

    def holds(self) -> bool:
        with contextlib.suppress(ValueError):  # a cell has been emptied
            now = self._now()
            is_same = len(now) == len(self._seen) and all(map(operator.is_, now, self._seen, strict=True))
            return is_same and self._contents() == self._found
        return False

    def covers(self, entered: Iterable[Any]) -> bool:
        """Whether these functions and objects, which a trace ran, were among those found."""
        return all(id(getattr(each, "__code__", each)) in self._met for each in entered)

    def _meet(self, value: Any) -> None:
        if id(value) in self._met or isinstance(value, _UNCHANGING):
            return
        self._met[id(value)], kind = value, type(value)
        if len(self._met) + len(self._pending) > _MOST_ITEMS:
            raise Unknowable
        if id(value) in _pure() or (kind is np.ufunc and "(vectorized)" not in value.__name__):
            return
        if kind is np.ndarray and not value.dtype.hasobject and self._bytes + value.nbytes <= _MOST_BYTES:
            self._bytes += value.nbytes
            self._arrays.append(value)
        elif kind is dict:
            self._meet_items(value, value.keys())
        elif kind in (list, tuple, frozenset):
            self._views += [value] if kind is list else []
            self._pending += value
        elif kind is FunctionType:
            self._meet_function(value)
        elif kind is slice:
            self._pending += value.start, value.stop, value.step
        elif kind is MethodType:
            self._pending += value.__func__, value.__self__
        elif kind is functools.partial:
            self._pending += value.func, value.args, value.keywords
        elif kind in (staticmethod, property):
            self._pending.append(value.fget if kind is property else value.__func__)
        else:
            self._meet_object(value)

    def _meet_items(self, items: Any, followed: Iterable[Any]) -> None:
        self._views += items.keys(), items.values()
        self._pending += [*items.keys(), *(items[key] for key in list(followed))]

    def _meet_object(self, value: Any) -> None:
        """Programs read parameters and buffers where they lie, so only their places are watched."""
        if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
            raise Unknowable
        attributes = vars(value)
        self._meet_items(attributes, attributes.keys() - {*_STATE, "_untrained", "input_names"})
        for name in attributes.keys() & _STATE:
            self._meet_items(attributes[name], ())
        for kind in () if _is_own(type(value)) else type(value).__mro__:
            if not _is_own(kind) and kind not in self._classes:
                self._classes.add(kind)
                members = vars(kind)
                if members.keys() & {"__slots__", *_STATE} or "__firstlineno__" not in members:
                    raise Unknowable
                is_used = (name for name, x in members.items() if callable(x) or not name.startswith("__"))
                self._meet_items(members, (name for name in is_used if name not in _NEVER_CALLED))

    def _meet_function(self, function: FunctionType) -> None:
        code, reading = function.__code__, read_code(function.__code__)
        names = {name for each in _codes(code) for name in each.co_names}
        reaches_further = reading.imports or any(not name.startswith(".") for name in reading.assigned)
        if not is_users(code.co_filename) or reaches_further or any(x.startswith(("__", "own_")) for x in names):
            raise Unknowable
        self._met |= {id(each): each for each in _codes(code)}
        self._functions.append(function)
        self._pending += vars(function), function.__defaults__, function.__kwdefaults__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for read in reading.reads:
            if read.is_global:
                self._follow(self._looked_up(function.__globals__, read.variable, vars(builtins)), read.path)
            elif read.variable in cells and read.variable != "__class__":  # which only `super()` reads
                with contextlib.suppress(ValueError):  # it is empty, so the trace fails
                    self._follow((cell := cells[read.variable]).cell_contents, read.path)
                    self._cells.append(cell)

    def _looked_up(self, names: dict[str, Any], name: str, further: dict[str, Any]) -> Any:
        self._names[id(names), name] = names, name
        if name not in names and name not in further:
            raise Unknowable
        return names[name] if name in names else further[name]

    def _follow(self, value: Any, path: tuple[tuple[str, Any], ...]) -> None:
        """Of a module, only what the code names."""
        for how, name in path:
            if how == "." and isinstance(value, ModuleType):
                value = self._looked_up(vars(value), name, {})
            else:
                break
        self._pending.append(value)
