"""Refuse random numbers that a trace would freeze, at the user's line that draws them."""

import functools
import random
import sys
from types import CodeType
from typing import Any

import numpy as np

from .errors import is_library, refusal
from .trace import current

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_SEEDING = ("default_rng", "RandomState", "Random", "seed")
_watched: set[CodeType] = set()


@functools.cache
def _tool() -> int:
    tool = next(number for number in (4, 3, 2, 5) if sys.monitoring.get_tool(number) is None)
    sys.monitoring.use_tool_id(tool, "distnet")
    sys.monitoring.register_callback(tool, sys.monitoring.events.CALL, _on_call)
    return tool


def code_of(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _watch(code: CodeType) -> None:
    if code not in _watched:
        _watched.add(code)
        sys.monitoring.set_local_events(_tool(), code, sys.monitoring.events.CALL)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                _watch(inner)


def entering(function: Any) -> None:
    """Note that the running trace is about to call `function`."""
    code = code_of(function)
    if current.trace and not (code and is_library(code.co_filename)):
        current.trace.runs_users_code = True
        if code:
            _watch(code)


def _on_call(_code: CodeType, _offset: int, function: Any, first_argument: Any) -> None:
    if (trace := current.trace) is None:
        return
    if getattr(function, "__name__", None) in _SEEDING:
        trace.has_seeded |= first_argument is not sys.monitoring.MISSING and first_argument is not None
    elif isinstance(getattr(function, "__self__", first_argument), _GENERATORS) and not trace.has_seeded:
        raise refusal(
            "these random numbers would be drawn once and then stay the same, and would differ between ranks; "
            "use dn.context().random(shape) or dn.context().normal(shape)"
        )
    elif (code := code_of(function)) and not code.co_filename.startswith((sys.prefix, sys.base_prefix)):
        entering(function)
