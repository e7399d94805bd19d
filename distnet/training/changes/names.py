"""The classes and functions that a change may name. A file can name nothing else, so it cannot make code run."""

import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .parts import MISSING, is_users

_STANDARD = {
    "builtins": {"bool", "int", "float", "dict", "list", "set", "bytearray"},
    "collections": {"OrderedDict", "defaultdict", "Counter", "deque"},
    "types": {"SimpleNamespace"},
    "argparse": {"Namespace"},
}


def _is_allowed(item: Any) -> bool:
    if isinstance(item, np.ufunc) or (isinstance(item, type) and issubclass(item, np.number | np.random.BitGenerator)):
        return True
    if isinstance(item, type) and item.__module__.startswith("distnet."):
        return True
    if isinstance(item, type) and item.__qualname__ in _STANDARD.get(item.__module__, ()):
        return True
    return isinstance(item, type | FunctionType | ModuleType) and is_users(item)


def named(module: str, qualified_name: str) -> Any:
    """`MISSING` unless it is allowed, in a module that is already imported."""
    item = sys.modules.get(module, MISSING)
    for name in filter(None, qualified_name.split(".")):
        item = vars(item).get(name, MISSING) if isinstance(item, type | ModuleType) else MISSING
    return item if _is_allowed(item) else MISSING


def name_of(item: Any) -> tuple[str, str] | None:
    if not _is_allowed(item):
        return None
    if isinstance(item, ModuleType):
        return item.__name__, ""
    name = getattr(item, "__module__", "scipy.special"), getattr(item, "__qualname__", item.__name__)
    return name if named(*name) is item else None


def label(item: Any) -> str:
    """Tells the object that a path should lead to from another."""
    return (item if isinstance(item, type | FunctionType) else type(item)).__qualname__
