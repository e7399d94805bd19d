"""What any Python object holds, and how to put something else there."""

import dis
import functools
import operator
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ...optimizers.optimizer import Optimizer

ITEM, MEMBER, ATTRIBUTE, SLOT, VARIABLE, GLOBAL = "item", "member", "attribute", "slot", "variable", "global"
MISSING: Any = object()
Parts = tuple[str, Sequence[Any], tuple[Any, ...]]  # one kind of part: its keys and their values
Reader = Callable[[Any], Parts]

_UNCHANGING = (type(None), int, float, complex, str, bytes, range, slice, type(...), np.generic, np.dtype, np.ufunc)
_MACHINERY = (
    "distnet.distributed.",
    "distnet.kernels.",
    "distnet.compile.",
    "distnet.tensor.",
    "distnet.training.replica.replica",
    "distnet.training.hooks",
)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_FIXED = MethodType, BuiltinFunctionType, functools.partial, property, staticmethod, classmethod  # slots are read-only
_SLOTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__defaults__", "__kwdefaults__"),
    MethodType: ("__self__", "__func__"),
    BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    defaultdict: ("default_factory",),
    np.random.Generator: ("bit_generator",),
}


def _once_for_each_type[Result](function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    return functools.lru_cache(1024)(function)


@_once_for_each_type
def is_constant(kind: Any) -> bool:
    """Whether objects of this type hold nothing that a callback could change."""
    return issubclass(kind, (*_UNCHANGING, PurePath, Enum)) or kind.__module__.startswith(_MACHINERY)


def is_users(item: Any) -> bool:
    """Whether a module, or that of a class or function, is the user's. An installed one is if it imports distnet."""
    name = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None)
    return _is_users_module(str(name))


@functools.cache
def _is_users_module(name: str) -> bool:
    if name == "__main__" or (module := sys.modules.get(name)) is None:
        return True
    if name.partition(".")[0] == "distnet" or not (file := vars(module).get("__file__")):
        return False
    if not (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file or "dist-packages" in file):
        return True
    imported = (item for item in list(vars(module).values()) if issubclass(type(item), ModuleType | type))
    homes = (getattr(item, "__module__" if isinstance(item, type) else "__name__", "") for item in imported)
    return any(str(home).partition(".")[0] == "distnet" for home in homes)


def has_only_attributes(kind: type) -> bool:
    """Whether attributes are all the state there is: a library's class that has more says so to `pickle`."""
    if is_users(kind) or kind.__module__.startswith("distnet.") or kind is SimpleNamespace:
        return True
    if hasattr(kind, "__array__") or hasattr(kind, "__setstate__"):
        return False
    methods = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__")
    return all(getattr(kind, name) is getattr(object, name) for name in methods)


@functools.lru_cache(1024)
def _globals_read(code: CodeType) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_read(each))
    return tuple(dict.fromkeys([*own, *inner]))


def _parts(kind: str, table: Any) -> Parts:
    return kind, tuple(table), tuple(table.values())


def _attributes_but(item: Any, is_left_out: Callable[[str], bool]) -> Parts:
    return _parts(ATTRIBUTE, {name: value for name, value in vars(item).items() if not is_left_out(name)})


def _variables(function: FunctionType) -> Parts:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return _parts(VARIABLE, found)


def _globals(function: FunctionType) -> Parts:
    names, known = _globals_read(function.__code__) if is_users(function) else (), function.__globals__
    return _parts(GLOBAL, {name: known[name] for name in names if name in known})


def _namespace(item: Any) -> Parts:
    """Of the user's class or module."""
    if not is_users(item):
        return ATTRIBUTE, (), ()
    return _attributes_but(item, lambda name: name.startswith(("__", "_abc_")) and name != "__call__")


def _slots(names: Sequence[str], item: Any) -> Parts:
    return _parts(SLOT, {name: value for name in names if (value := getattr(item, name, MISSING)) is not MISSING})


def _slot_names(kind: type) -> Iterator[str]:
    """Those of distnet's classes hold only its programs."""
    for base in kind.__mro__:
        yield from _SLOTS.get(base, ())
        if "__slots__" in vars(base) and has_only_attributes(kind) and not base.__module__.startswith("distnet."):
            yield from (name for name, slot in vars(base).items() if isinstance(slot, MemberDescriptorType))
    if is_users(kind):
        yield "__class__"


@_once_for_each_type
def readers(kind: Any) -> tuple[Reader, ...]:
    """One for each kind of part that objects of this type have. With none, they are sealed."""
    if issubclass(kind, type):
        return _namespace, functools.partial(_slots, ["__bases__"])
    if issubclass(kind, ModuleType):
        return (_namespace,)
    found: list[Reader] = []
    if issubclass(kind, dict):
        found.append(functools.partial(_parts, ITEM))
    elif issubclass(kind, list | tuple | deque | set | frozenset | bytearray):
        found.append(lambda members: (MEMBER, range(len(members)), tuple(members)))
    elif kind is FunctionType:
        found += [_variables, _globals]
    elif issubclass(kind, np.ma.MaskedArray):
        return (functools.partial(_slots, ["_mask"]),)
    if issubclass(kind, Optimizer):  # its state may lie on other ranks, so the hooks fetch it when it is read
        found.append(lambda optimizer: _attributes_but(optimizer, Optimizer.HELD_FOR_TRAINER.__contains__))
    elif kind.__dictoffset__ and (found or has_only_attributes(kind)):
        found.append(lambda item: _parts(ATTRIBUTE, vars(item)))
    elif kind.__name__ == "_lru_cache_wrapper":
        found.append(functools.partial(_slots, ["__wrapped__"]))
    if names := list(_slot_names(kind)):
        found.append(functools.partial(_slots, names))
    return tuple(found)


def parts_of(item: Any) -> list[Parts]:
    return [read(item) for read in readers(type(item))]


def part(item: Any, kind: str, key: Any) -> Any:
    """`MISSING` if there is none."""
    if kind == ATTRIBUTE and isinstance(item, Optimizer):
        return vars(item).get(key, MISSING)
    for found, keys, values in parts_of(item):
        if found == kind and key in keys:
            return values[keys.index(key)]
    return MISSING


def set_part(item: Any, kind: str, key: Any, value: Any) -> None:
    """Runs none of the object's own code, whose effects on rank 0 are changes in their own right.

    `MISSING` deletes the part. Members are set all at once.
    """
    if kind == MEMBER:
        item.clear()
        (item.update if isinstance(item, set) else item.extend)(value)
    elif kind == SLOT and (isinstance(item, _FIXED) or getattr(item, key, MISSING) is value):
        pass
    elif kind == SLOT or isinstance(item, type):
        base: Any = type if isinstance(item, type) else object
        base.__delattr__(item, key) if value is MISSING else base.__setattr__(item, key, value)
    elif kind == VARIABLE:
        cell = item.__closure__[item.__code__.co_freevars.index(key)]
        delattr(cell, "cell_contents") if value is MISSING else setattr(cell, "cell_contents", value)
    else:
        table = item if kind == ITEM else item.__globals__ if kind == GLOBAL else vars(item)
        table.pop(key, None) if value is MISSING else operator.setitem(table, key, value)
