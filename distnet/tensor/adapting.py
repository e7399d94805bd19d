"""Give users' code other meanings for the names that NumPy's protocols cannot reach.

NumPy never tells a stand-in of `np.asarray(x)`, `np.zeros(3)[0] = x` or `table[x]`. Code that is refused for such a
reason is traced again, as a copy of its function that sees its globals and its closure through `adapted`. Neither
NumPy nor the user's module changes, and what this cannot reach is refused as before.
"""

import dis
import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .errors import is_users
from .functions.special import NO_UFUNCS
from .operands import holds_stand_in, traced
from .stand_in import FUNCTIONS, StandIn
from .trace import current

_TO_BE_FILLED = (np.zeros, np.ones, np.empty, np.full, np.eye, np.identity)
_TO_BE_FILLED_LIKE = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
_CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_RANGES = (np.arange, np.linspace, np.logspace, np.geomspace)


class Table(np.ndarray):
    """An ordinary array that a stand-in may index."""

    def __getitem__(self, index: Any) -> Any:
        return traced(np.asarray(self))[index] if holds_stand_in(index) else super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Table)


def _to_be_filled(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    if function is np.full and holds_stand_in([*arguments, *settings.values()]):
        return FUNCTIONS[function](*arguments, **settings)
    made = function(*arguments, **settings)
    is_traceable = isinstance(made, np.ndarray) and made.ndim and made.dtype.char in "?ilqfdFD"
    if not (current.trace and is_traceable and made.flags.c_contiguous):
        return made
    if function in (np.empty, np.empty_like) or not made.any():
        return FUNCTIONS[np.zeros](made.shape, made.dtype)
    return FUNCTIONS[np.array](made, made.dtype)


def _converted(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    if arguments and holds_stand_in(arguments[0]) and "like" not in settings:
        return FUNCTIONS[function](*arguments, **settings)
    made = _as_table(function, *arguments, **settings)
    is_new = arguments and isinstance(arguments[0], list | tuple)
    return _to_be_filled(np.asarray, made) if is_new and made.dtype.kind == "f" else made


def _as_table(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    made = function(*arguments, **settings)
    return made.view(Table) if type(made) is np.ndarray else made


def _of_scipy(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    is_traced = holds_stand_in([*arguments, *settings.values()])
    return (NO_UFUNCS[function.__name__] if is_traced else function)(*arguments, **settings)


_REPLACEMENTS = {
    id(function): functools.partial(replacement, function)
    for functions, replacement in (
        ((*_TO_BE_FILLED, *_TO_BE_FILLED_LIKE), _to_be_filled),
        (_CONVERSIONS, _converted),
        (_RANGES, _as_table),
    )
    for function in functions
}


class _Module:
    def __init__(self, module: ModuleType) -> None:
        object.__setattr__(self, "_module", module)

    def __getattr__(self, name: str) -> Any:
        return adapted(getattr(self._module, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real = real

    def __missing__(self, name: str) -> Any:
        return adapted(self._real[name])


@functools.lru_cache(maxsize=1024)
def _rebinds_outer_names(code: CodeType) -> bool:
    """A copy of such a function would write to names of its own."""
    return any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    ) or any(_rebinds_outer_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def _copy(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    def cell(old: CellType) -> CellType:
        try:
            value = old.cell_contents
        except ValueError:  # not assigned yet
            return old
        return old if (new := adapted(value, copies)) is value else CellType(new)

    copies[id(function)] = function  # for one that calls itself
    closure = tuple(map(cell, function.__closure__ or ()))
    defaults = tuple(adapted(value, copies) for value in function.__defaults__ or ())
    copy = FunctionType(
        function.__code__, _Globals(function.__globals__), None, defaults, closure, function.__kwdefaults__
    )
    copy.__dict__ = function.__dict__
    copies[id(function)] = copy
    return copy


def adapted(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """What users' code is to see in the place of `value`."""
    if current.trace is None or isinstance(value, StandIn):
        return value
    if type(value) is np.ndarray:
        return value.view(Table) if (stand_in := current.trace.known_stand_in(value)) is None else stand_in
    if id(value) in _REPLACEMENTS:
        return _REPLACEMENTS[id(value)]
    if isinstance(value, ModuleType):
        is_own = is_users(getattr(value, "__file__", None) or "<frozen>")
        return _Module(value) if is_own or value.__name__ in ("numpy", "scipy", "scipy.special") else value
    if isinstance(value, MethodType):
        function = adapted(value.__func__, copies)
        return value if function is value.__func__ else MethodType(function, value.__self__)
    if type(value) is functools.partial:
        return functools.partial(adapted(value.func, copies), *value.args, **value.keywords)
    if not isinstance(value, FunctionType) or isinstance(value.__globals__, _Globals):
        return value
    if (value.__module__ or "").startswith("scipy.special") and value.__name__ in NO_UFUNCS:
        return functools.partial(_of_scipy, value)
    if not is_users(value.__code__.co_filename) or _rebinds_outer_names(value.__code__):
        return value
    copies = {} if copies is None else copies
    return copies.get(id(value)) or _copy(value, copies)
