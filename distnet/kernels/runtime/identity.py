"""A digest of everything that a kernel's machine code follows from, the same in every process."""

import dataclasses
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from . import processor

_KERNELS = __name__.rsplit(".", 2)[0]
_LIBRARIES = sys.stdlib_module_names | {"numpy", "llvmlite"}
_PLAIN = (types.NoneType, int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc, range, slice)


def _toolchain() -> bytes:
    """Covers the processor, the libraries and this package's source."""
    versions = sys.version, llvmlite.__version__, np.__version__
    digest = hashlib.sha256(repr((versions, processor.TRIPLE, processor.NAME, processor.FEATURES)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


_TOOLCHAIN = _toolchain()  # now, since an upgrade may replace the files while this process runs


def digest_of(*items: Any) -> str:
    return hashlib.sha256(_TOOLCHAIN + repr(_describe(items, {})).encode()).hexdigest()[:32]


def _is_in_package(module: str | None) -> bool:
    return f"{module}.".startswith(f"{_KERNELS}.")


def _is_in_toolchain(module: str | None) -> bool:
    return _is_in_package(module) or str(module).partition(".")[0] in _LIBRARIES


def _describe(item: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    if isinstance(item, np.dtype):
        return item.str  # its repr is slow
    if isinstance(item, _PLAIN):
        return repr(item)
    if id(item) in seen:
        return seen[id(item)][0]
    if isinstance(item, types.ModuleType) and not _is_in_package(item.__name__):
        return item.__name__
    if isinstance(item, tuple):
        return [_describe(member, seen) for member in ((*item,) if type(item) is tuple else (type(item), *item))]
    if isinstance(item, set | frozenset):
        return sorted(repr(_describe(member, dict(seen))) for member in item)
    seen[id(item)] = len(seen), item
    return type(item).__name__, _describe(_parts(item), seen)


def _parts(item: Any) -> tuple[Any, ...]:
    match item:
        case types.FunctionType():
            return _function_parts(item)
        case types.ModuleType():
            return _module_parts(item)
        case types.CodeType():
            return item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_exceptiontable
        case type() if _is_in_toolchain(item.__module__):
            return sys.modules[item.__module__], item.__qualname__
        case type():
            members = {name: x for name, x in vars(item).items() if callable(x) or not name.startswith(("__", "_abc"))}
            return item.__qualname__, item.__bases__, members
        case list():
            return tuple(item)
        case Mapping():
            return tuple(item.items())
        case np.ndarray():
            return item.dtype, item.shape, item.tobytes()
        case enum.Enum():
            return type(item), item.name, item.value
        case functools.partial():
            return item.func, item.args, item.keywords
        case types.MethodType():
            return item.__func__, item.__self__
        case property():
            return (item.fget,)
        case _ if hasattr(item, "__wrapped__"):
            return (item.__wrapped__,)
        case _ if dataclasses.is_dataclass(item):
            return type(item), *(getattr(item, field.name) for field in dataclasses.fields(item))
        case _ if " at 0x" in repr(item):
            return type(item), getattr(item, "__name__", None), object.__getstate__(item)
    return type(item), repr(item)


def _module_parts(module: types.ModuleType) -> tuple[Any, ...]:
    """For a module of this package: its constants as they are now, and the modules that it draws on."""
    constants, sources = _survey(module)
    return module.__name__, *(vars(module)[name] for name in constants), *sources


@functools.cache
def _survey(module: types.ModuleType) -> tuple[list[str], list[types.ModuleType]]:
    constants, sources = [], set()
    for name, member in vars(module).items():
        if isinstance(member, types.FunctionType | type):
            sources.add(member.__module__)
        elif isinstance(member, types.ModuleType) and not hasattr(module, "__path__"):
            sources.add(member.__name__)
        elif name.isupper() and isinstance(member, (*_PLAIN, tuple, np.ndarray)):
            constants.append(name)
    return constants, [sys.modules[name] for name in sorted(filter(_is_in_package, sources))]


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    captured = cells, function.__defaults__, function.__kwdefaults__
    if _is_in_toolchain(module := function.__globals__.get("__name__", "")):
        return sys.modules[module], code.co_qualname, code, captured
    names = sorted(_words(code))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    modules = [x for x in (*used.values(), *cells) if isinstance(x, types.ModuleType)]
    for each in modules:  # grows, for `package.module.constant`
        if not _is_in_toolchain(each.__name__):
            members = {f"{each.__name__}.{name}": vars(each)[name] for name in names if name in vars(each)}
            modules += [x for x in members.values() if isinstance(x, types.ModuleType) and x not in modules]
            used |= members
    reads_environment = "environ" in names or "getenv" in names
    return code, captured, used, [os.environ.get(name) for name in names if reads_environment and name.isidentifier()]


def _words(code: types.CodeType) -> set[str]:
    """The names and strings in some code, by which it may reach globals, attributes and environment variables."""
    inner = (_words(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)
