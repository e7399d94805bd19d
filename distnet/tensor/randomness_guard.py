"""Refuse random numbers that a trace would freeze, at the user's line that draws them."""

import functools
import pickle
import random
import sys
from types import CodeType
from typing import Any

import numpy as np

from .errors import is_library, is_users, refusal
from .trace import Trace, current

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_SEEDING = ("default_rng", "RandomState", "Random", "seed", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
FROZEN_RANDOMNESS = (
    "these random numbers would be drawn once and then stay the same, and would differ between ranks; "
    "use dn.context().random(shape) or dn.context().normal(shape)"
)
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
        current.trace.entered[id(function)] = function
        if code:
            _watch(code)


def _note_state(generator: Any, trace: Trace) -> None:
    """If another trace finds it in another state, it was not seeded by the code."""
    if id(generator) not in trace.entered:
        trace.entered[id(generator)] = generator
        trace.generators.append((trace.line(), pickle.dumps(generator)))


def _on_call(_code: CodeType, _offset: int, function: Any, first_argument: Any) -> None:
    if (trace := current.trace) is None:
        return
    name, owner = getattr(function, "__name__", None), getattr(function, "__self__", first_argument)
    if name in _SEEDING:
        trace.has_seeded |= first_argument is not sys.monitoring.MISSING and first_argument is not None
    elif (code := code_of(function)) and is_users(code.co_filename) and not code.co_filename.endswith(".pyx"):
        entering(function)
    elif name == "rvs":  # SciPy's distributions draw from NumPy's own generator, unless they are given another
        _note_state(np.random.get_bit_generator(), trace)
    elif isinstance(owner, _GENERATORS) and name != "Generator":
        if not trace.has_seeded or isinstance(owner, random.SystemRandom):
            raise refusal(FROZEN_RANDOMNESS)
        _note_state(owner, trace)
