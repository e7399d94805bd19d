"""What decides the results of a user's function or object: its code, and the values that the code reads.

A value that the code also changes, such as a counter or a cache, is state and is left out. Libraries count by name.
"""

import inspect
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .bytecode import read_code
from .function import ParametricFunction

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEEPEST, _MOST_VISITS, _MOST_ITEMS, _MOST_AS_TEXT, _SAMPLED_ROWS = 16, 10_000, 1000, 32, 128
_NOT_RUN_IN_TRAINING = ("draw", "initialize", "starting_values")
_CHANGING = (
    "append",
    "appendleft",
    "add",
    "extend",
    "insert",
    "update",
    "setdefault",
    "pop",
    "popleft",
    "clear",
    "fill",
)
_TRAINED = ((".", "parameters"), (".", "buffers"))
_MISSING: Any = object()
Trail = tuple[str | int, ...]  # the variables, attributes and objects through which a value was reached


def behaviour(name: str, item: Any, is_layer: bool = False) -> dict[str, Any]:
    """Names to JSON values or arrays. A layer counts by the attributes that it reads, and by nothing else."""
    search = _Search(is_layer)
    search.visit_methods(name, item, ()) if is_layer else search.visit(name, item, ())
    return {key: value for key, (value, trail) in search.found.items() if search.changed.isdisjoint(trail)}


def _is_ours(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).partition(".")[0] == "distnet"


def _is_library(item: type | FunctionType | ModuleType) -> bool:
    name = item.__name__ if isinstance(item, ModuleType) else str(item.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file or name in sys.builtin_module_names
    return name != "__main__" and (is_installed or name.partition(".")[0] == "distnet")


def _member(owner: Any, kind: str, name: Any) -> Any:
    """Without running any of the user's code: a property is given as its method."""
    if kind == "[":
        with suppress(LookupError, TypeError):
            return dict.get(owner, name, _MISSING) if isinstance(owner, dict) else owner[name]
        return _MISSING
    on_class = inspect.getattr_static(type(owner), name, None)
    if isinstance(on_class, property | cached_property):
        return MethodType(on_class.fget if isinstance(on_class, property) else on_class.func, owner)  # type: ignore[arg-type]
    if isinstance(on_class, FunctionType | MemberDescriptorType | staticmethod | classmethod) or isinstance(
        owner, tuple
    ):
        return getattr(owner, name, _MISSING)
    return inspect.getattr_static(owner, name, _MISSING)


def _can_follow(owner: Any, kind: str) -> bool:
    if kind == "[":
        return isinstance(owner, dict | list | tuple)
    if isinstance(owner, type | ModuleType):
        return not _is_library(owner)
    return isinstance(owner, Namespace | SimpleNamespace) or not _is_library(type(owner))


class _Search:
    def __init__(self, is_layer: bool) -> None:
        self.found: dict[str, tuple[Any, Trail]] = {}
        self.changed: set[str | int] = set()
        self._is_layer, self._open, self._visits = is_layer, list[Any](), 0
        self._functions_read: dict[Any, Any] = {}  # holds their arguments, so that no `id` is used again

    def visit(self, name: str, value: Any, trail: Trail) -> None:
        self._visits += 1
        is_too_far = len(self._open) > _DEEPEST or self._visits > _MOST_VISITS
        if value is _MISSING or is_too_far or any(value is each for each in self._open):
            return
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = float(value) if value.dtype.kind == "f" else value.item()
        if isinstance(value, Enum | np.dtype | slice | range | complex | np.generic):
            self.found[name] = str(value), trail
        elif value is None or isinstance(value, int | float | str):
            self.found[name] = value, trail
        else:
            self._open.append(value)
            self._visit_object(name, value, (*trail, id(value)))
            self._open.pop()

    def _visit_object(self, name: str, value: Any, trail: Trail) -> None:
        if isinstance(value, np.memmap) and value.ndim:
            value = value[:: 1 + len(value) // _SAMPLED_ROWS]
        elif hasattr(type(value), "iloc"):  # of pandas
            value = value.to_numpy()
        if isinstance(value, np.ndarray):
            self.found[name] = value if value.dtype.kind in "biufc" else list(value.shape), trail
        elif isinstance(value, set | frozenset):
            self.found[name] = sorted(repr(item) for item in value if isinstance(item, int | float | str)), trail
        elif isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
            self.found[name] = [*value] if len(value) <= _MOST_AS_TEXT else np.array(value, np.float64), trail
        elif isinstance(value, list | tuple | dict):
            self.found[f"the length of {name}"] = len(value), trail
            for key, item in [*(value.items() if isinstance(value, dict) else enumerate(value))][:_MOST_ITEMS]:
                if isinstance(key, int | float | str):
                    self.visit(f"{name}[{key!r}]", item, trail)
        elif isinstance(value, partial):
            self._visit_call(name, value.func, value.args, value.keywords, trail)
        elif isinstance(value, FunctionType | MethodType):
            self._visit_call(name, value, (), {}, trail)
        elif wrapped := inspect.getattr_static(value, "__wrapped__", None):  # as by functools.cache or Numba
            self.visit(name, wrapped, trail)
        elif isinstance(value, type | np.ufunc) or inspect.isroutine(value):
            self.found[name] = getattr(value, "__name__", type(value).__name__), trail
        elif not isinstance(value, ModuleType | ParametricFunction):  # a model's weights change as it trains
            self.found[f"the class of {name}"] = type(value).__name__, trail
            if not self.visit_methods(name, value, trail):
                self._visit_attributes(name, value, trail)

    def visit_methods(self, name: str, item: Any, trail: Trail) -> bool:
        """Those that the user wrote and distnet calls. Returns whether there are any."""
        bases = [kind for kind in type(item).__mro__ if _is_ours(kind)]
        called = {key for kind in bases for key in vars(kind) if not key.startswith("_")} | {"__call__", "compute"}
        written = [
            (key, method)
            for kind in type(item).__mro__
            if not _is_library(kind)
            for key, method in vars(kind).items()
            if key in called and key not in _NOT_RUN_IN_TRAINING and isinstance(method, FunctionType)
        ]
        for _, method in written:
            self._read(name, method, (item,), {}, trail)
        return bool(written)

    def _visit_attributes(self, name: str, item: Any, trail: Trail) -> None:
        """Of a library's object, only arrays and functions: the rest may be a clock or a progress bar's count."""
        takes_all = _can_follow(item, ".") or callable(item)
        for key, value in [*getattr(item, "__dict__", {}).items()]:
            is_held_function = (callable(item) or _is_ours(item)) and callable(value)
            if is_held_function or (not key.startswith("_") and (takes_all or isinstance(value, np.ndarray))):
                self.visit(f"{name}'s {key.lstrip('_')}", value, (*trail, f".{key}"))

    def _visit_call(
        self, name: str, function: Any, given: tuple[Any, ...], named: dict[str, Any], trail: Trail
    ) -> None:
        if isinstance(function, MethodType):
            function, given = function.__func__, (function.__self__, *given)
        if isinstance(function, FunctionType) and not _is_library(function):
            return self._read(name, function, given, named, trail)
        if isinstance(function, FunctionType):
            self.found[name] = function.__name__, trail
            for variable, value in _enclosed(function).items():
                self.visit(f"{name}'s {variable}", value, trail)
        else:
            self.visit(name, function, trail)
        for key, value in (*enumerate(given, 1), *named.items()):
            self.visit(f"{name}'s argument {key}", value, trail)

    def _read(
        self, name: str, function: FunctionType, given: tuple[Any, ...], named: dict[str, Any], trail: Trail
    ) -> None:
        if (key := (function, *map(id, (*given, *named.values())))) in self._functions_read:
            return
        self._functions_read[key] = given, named
        reading, variables = read_code(function.__code__), _arguments(function, given, named)
        self.changed |= reading.assigned
        if not self._is_layer:
            variables |= _enclosed(function)
            self.found[name] = "your own code", trail
            earlier: list[str] = self.found.get(f"the code of {name}", ({"digests": []},))[0]["digests"]
            python = "{}.{}".format(*sys.version_info)  # each has its own bytecode
            self.found[f"the code of {name}"] = {"python": python, "digests": sorted([*earlier, reading.digest])}, trail
        outside = {} if self._is_layer else function.__globals__
        for variable, is_global, path, is_changed in reading.reads:
            value = (outside if is_global else variables).get(variable, _MISSING)
            shown, steps = "" if variable == "self" else variable, [*trail, variable]
            for kind, member in path:
                if value is _MISSING or not _can_follow(value, kind):
                    is_changed |= kind == "." and member in _CHANGING
                    break
                if is_changed and kind == "[" and isinstance(_member(value, kind, member), int | float):
                    break  # as in `counts[0] += 1`
                steps += [id(value), f".{member}"] if kind == "." else [id(value)]
                is_inherited = any(_is_ours(base) and hasattr(base, str(member)) for base in type(value).__mro__)
                value = _MISSING if is_inherited or (kind, member) in _TRAINED else _member(value, kind, member)
                shown += f".{member}" if kind == "." else f"[{member!r}]"
            if is_changed and not isinstance(value, ModuleType | np.ufunc):
                self.changed.add(id(value))
            if shown:
                self.visit(f"{name}'s {shown.lstrip('.')}", value, tuple(steps))
            elif not self._is_layer:
                self._visit_attributes(name, value, tuple(steps))


def _enclosed(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    values.pop("__class__", None)
    return values


def _arguments(function: FunctionType, given: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are fixed before the call: by a default, a partial or a method's object."""
    spec = inspect.getargs(function.__code__)
    positional = spec.args[: function.__code__.co_argcount]
    values = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    values |= (function.__kwdefaults__ or {}) | dict(zip(positional, given, strict=False)) | dict(named)
    rest = {spec.varargs: given[len(positional) :], spec.varkw: {k: v for k, v in named.items() if k not in spec.args}}
    return values | {name: value for name, value in rest.items() if name and value}
