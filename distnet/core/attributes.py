"""While users' code is traced, its object's attributes show what the trace needs, and afterwards their own values."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

from ..tensor.adapting import adapted
from ..tensor.errors import is_users
from ..tensor.trace import Trace

# Held by the thread that has changed a model for the sake of a trace.
model_lock = threading.RLock()
_MOST_ITEMS = 1000


def _shown(value: Any, trace: Trace, depth: int = 2) -> Any:
    if type(value) in (dict, list, tuple) and depth and len(value) < _MOST_ITEMS:
        items = list(value.values() if isinstance(value, dict) else value)
        new = [_shown(item, trace, depth - 1) for item in items]
        if any(a is not b for a, b in zip(items, new, strict=True)):
            return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
    return value if (stand_in := trace.known_stand_in(value)) is None else stand_in


def _from_classes(holder: Any) -> dict[str, Any]:
    """The user's methods, and arrays that a class holds."""
    members = {name: value for kind in reversed(type(holder).__mro__) for name, value in vars(kind).items()}

    def is_wanted(value: Any) -> bool:
        value = value.__func__ if isinstance(value, staticmethod) else value
        return is_users(value.__code__.co_filename) if isinstance(value, FunctionType) else type(value) is np.ndarray

    return {name: getattr(holder, name) for name, x in members.items() if not name.startswith("__") and is_wanted(x)}


@contextmanager
def traced_attributes(holder: Any, trace: Trace) -> Iterator[None]:
    """Other names for parameters, alone or in dicts and lists, hold stand-ins meanwhile."""
    attributes = getattr(holder, "__dict__", {})
    with model_lock:
        own = {name: value for name, value in attributes.items() if not name.startswith("own_")}
        before = _from_classes(holder) | own if trace.adapts_names else own
        shown = {name: _shown(value, trace) for name, value in before.items()}
        shown = {name: adapted(value) for name, value in shown.items()} if trace.adapts_names else shown
        attributes.update(changed := {name: value for name, value in shown.items() if value is not before[name]})
        try:
            yield
        finally:
            for name, value in changed.items():
                if name not in own:
                    attributes.pop(name, None)
                elif attributes.get(name) is value or not trace.adapts_names:
                    attributes[name] = own[name]
