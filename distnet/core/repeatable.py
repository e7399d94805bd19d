"""Refuse a trace that holds, as a constant, something that training or the code itself changes.

The code is traced again, with all such things changed. The graph and its constants must come out the same.
"""

import contextlib
import io
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType
from typing import Any

import numpy as np

from ..tensor.errors import refusal
from ..tensor.graph import Node, ordered
from ..tensor.randomness_guard import FROZEN_RANDOMNESS
from .attributes import model_lock
from .tracing import ModelTrace

type Retrace = Callable[[], tuple[ModelTrace, Sequence[Node]]]

_LATE_COUNT = 720720 * 10**4 - 1  # past any warm-up, and just before a multiple of most periods
_MOST_ITEMS = 100
_CHANGING = (
    "a value that is read here changes from one call to the next, and would be frozen. Read parameters from "
    ".parameters inside the traced code, make layers in __init__, keep state in buffers, and take random numbers and "
    "the step from dn.context()"
)
_CONVERTED = (
    "a traced value becomes a Python number or an ordinary array here, and is then used, so its gradient would be "
    "lost; keep it an array, or convert dn.stop_gradient(x) if it is meant to be a constant"
)


class _Probes(threading.local):
    own = 0  # this thread's
    everyones = [0]  # noqa: RUF012


_probes = _Probes()


def probes_so_far() -> list[int]:
    """A list of one number, which rises with each probe by any thread."""
    return _probes.everyones


def probes_by_other_threads() -> int:
    """Parameters are wrong during a probe, so whatever ran while this number rose must run again."""
    with model_lock:
        return _probes.everyones[0] - _probes.own


@contextlib.contextmanager
def _other_values(arrays: Sequence[np.ndarray]) -> Iterator[None]:
    unique = {id(x): x for x in arrays if x.flags.writeable and x.dtype.kind in "fi"}
    saved = [(array, array.copy()) for array in unique.values()]
    _probes.own += bool(saved)
    _probes.everyones[0] += bool(saved)
    try:
        for array, _ in saved:
            array += 0.25 + np.abs(array) / 2 if array.dtype.kind == "f" else 1
        yield
    finally:
        for array, values in saved:
            array[...] = values


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """One who is debugging sees each pass once."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_arguments, **_settings: None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = hook


class _Cell:
    """A closure's variable, as a container of one item."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, _key: Any) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, _key: Any, value: Any) -> None:
        self._cell.cell_contents = value


def _numbers_in_reach(trace: ModelTrace) -> list[tuple[Any, Any, Any]]:
    """Each as its container, its key there, and its value."""
    places: list[tuple[Any, Any]] = []
    for each in trace.entered.values():
        attributes = getattr(each, "__dict__", {})
        places += [(attributes, name) for name in attributes] if isinstance(attributes, dict) else []
        if isinstance(code := getattr(each, "__code__", None), CodeType):
            places += [(each.__globals__, name) for name in code.co_names]
            places += [(_Cell(cell), None) for cell in each.__closure__ or ()]
    found = []
    for container, key in places:
        with contextlib.suppress(KeyError, ValueError):  # no global, or an empty cell
            found.append((container, key, value := container[key]))
            if isinstance(value, dict | list) and len(value) <= _MOST_ITEMS:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found += [(value, name, item) for name, item in items]
    return [place for place in found if type(place[2]) in (int, float)]


def _has_changed(container: Any, key: Any, value: Any) -> bool:
    try:
        return type(container[key]) is type(value) and abs(container[key] - value) > 0
    except LookupError:
        return False


def _compare(first: ModelTrace, outputs: Sequence[Node], second: ModelTrace, again: Sequence[Node]) -> None:
    for (line, state), (other_line, other_state) in zip(first.generators, second.generators, strict=False):
        if line == other_line and state != other_state:
            raise refusal(FROZEN_RANDOMNESS, line)
    for a, b in zip(ordered(outputs), ordered(again), strict=False):
        values = [np.asarray(trace.known_value(node)).tobytes() for trace, node in ((first, a), (second, b))]
        is_own_state = first.copied_state.get(a) in first.parameters or first.copied_state.get(a) in first.buffers
        differs = a.dtype != object and values[0] != values[1] and not is_own_state
        if differs or (a.op, a.shape) != (b.op, b.shape) or (a.op != "scan" and (a.setting,) != (b.setting,)):
            if line := first.conversions.last_before(a):
                raise refusal(_CONVERTED, line, is_unreached=True)
            raise refusal(_CHANGING, (second.lines or {}).get(b), is_unreached=True)


def require_repeatable(first: ModelTrace, outputs: Sequence[Node], retrace: Retrace) -> None:
    with model_lock, unnoticed() if first.is_eager else contextlib.nullcontext():
        numbers = _numbers_in_reach(first)
        with _other_values([*first.differentiated, *first.updated]):
            second = retrace()
        counters = [place for place in numbers if _has_changed(*place)]
        try:
            _compare(first, outputs, *second)
            for container, key, value in counters:
                container[key] = type(value)(_LATE_COUNT)
            for _ in range(2 if counters else 0):
                try:
                    later = retrace()
                except LookupError, ArithmeticError:  # such a count is beyond the code
                    break
                _compare(first, outputs, *later)
        finally:
            for container, key, value in counters:
                container[key] = value
