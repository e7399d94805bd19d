"""One run of NumPy code on stand-ins: what it read from outside, and how far it may go."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from . import primitives as p
from .conversions import Conversions
from .errors import Line, TraceError, refusal, users_line
from .evaluator import evaluate
from .graph import Node, listener, ordered

MOST_OPERATIONS = 100_000


class ChangedInScan(BaseException):
    """The step of a scan is about to change an array from outside it, which must then become a carry."""


class Trace:
    """`inputs` holds, by label, the value of each input of the graph that is known as it is built."""

    def __init__(self, dtype: np.dtype, is_eager: bool = False, notes_lines: bool = False) -> None:
        self.dtype, self.is_eager = dtype, is_eager
        self.inputs: dict[Any, Any] = {}
        self.constants: list[Any] = []  # the labels of values that were read from outside
        self.stand_ins: dict[int, Any] = {}  # for parameters and buffers, by the id of their arrays
        self.lines: dict[Node, Line | None] | None = {} if notes_lines else None
        self.differentiating: Node | None = None  # whose rule is making nodes
        self.derived: set[Node] = set()  # the nodes that rules made, where lines are noted
        self.scan_states: list[list[Node]] = []  # of the scans whose step is running
        self.scan_turns: list[Node] = []
        self.runs_users_code = False
        self.has_seeded = False  # a generator of its own, whose numbers are then constants
        self.generators: list[tuple[Line | None, bytes]] = []  # each one's state, where the code first used it
        self.entered: dict[int, Any] = {}  # the user's functions that ran, and their objects, by id
        self.adapts_names = False  # see `adapting`
        self.conversions = Conversions()
        self.draws = 0  # of streams of random numbers
        self.copied_state: dict[Node, int] = {}  # constants that hold a parameter or a buffer, and its array's id
        self.refused: TraceError | None = None
        self._seen: dict[tuple[int, np.dtype], tuple[Node, Any]] = {}
        self._values: dict[Node, Any] = {}
        self._operations = 0
        self._frame: FrameType | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self._frame = sys._getframe(2)
        try:
            with _entered(self):
                yield
            if self.refused:  # the code caught it, and then went another way than it would on real arrays
                raise self.refused
        except Exception as error:
            # NumPy puts errors of its own in the place of those from `__array__` and `__float__`.
            if self.refused and error is not self.refused and not isinstance(error, TraceError):
                raise self.refused.with_traceback(error.__traceback__) from None
            raise
        finally:
            self._frame = None

    def line(self) -> Line | None:
        return users_line(self._frame)

    def notice(self, node: Node) -> None:
        if self.lines is not None:
            self.lines[node] = self.lines.get(self.differentiating) if self.differentiating else self.line()
            if self.differentiating:
                self.derived.add(node)
        self._operations += self.differentiating is None or node.op == "map"
        if self._operations > MOST_OPERATIONS * (1 if self.differentiating is None else 4):
            raise refusal(
                f"this code runs more than {MOST_OPERATIONS:,} array operations, too many to compile; "
                "write a long loop with dn.scan, or as operations on whole arrays"
            )

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        """An input that holds a copy of `value`, so that the same program serves when that changes."""
        with np.errstate(over="ignore"):
            copy = np.array(value, dtype, order="C")
        if self.is_eager and dtype.kind == "f" and not self._is_written_in_code(value):
            self.conversions.note_constant()
        known, _ = self._seen.get((id(value), dtype), (None, None))
        if known and known.shape == copy.shape and self.inputs[known.setting].tobytes() == copy.tobytes():
            return known
        node = self.outside_value(copy, copy.shape, dtype)
        if copy.ndim:  # numbers that are equal by chance must not change the program
            self._seen[id(value), dtype] = node, value  # kept, or another array might get its id
        return node

    def _is_written_in_code(self, value: Any) -> bool:
        codes = (each.__code__ for each in self.entered.values() if hasattr(each, "__code__"))
        return type(value) is int or any(value is written for code in codes for written in code.co_consts)

    def outside_value(self, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> Node:
        self.constants.append(label := ("constant", len(self.constants)))
        self.inputs[label] = value
        return p.leaf(label, shape, dtype)

    def stand_in(self, array: np.ndarray) -> Any:
        """For a parameter or a buffer."""
        raise NotImplementedError

    def known_stand_in(self, _value: Any) -> Any:
        """That of a value which is itself a parameter or a buffer, or else None."""
        return None

    def known_value(self, node: Node) -> Any:
        """That of a literal or a constant, or else None."""
        if node.op == "input" and node.setting[0] == "constant":
            return self.inputs[node.setting]
        return node.setting if node.op == "literal" else None

    def knows(self, node: Node) -> bool:
        """Whether `value` can tell it. With adapted names, what would have been an ordinary array must serve as one."""
        return self.is_eager or (
            self.adapts_names
            and all(
                x.op != "by_rows" and (x.op != "input" or (x.setting[0] == "constant" and x not in self.copied_state))
                for x in ordered([node])
            )
        )

    def value(self, node: Node) -> np.ndarray:
        with suspended():
            return evaluate([node], self.inputs, self._values)[0]


class _Current(threading.local):
    trace: Trace | None = None
    opaque_context: Any = None  # while a layer that brings its own gradient runs


current = _Current()


@contextmanager
def _entered(trace: Trace | None) -> Iterator[None]:
    before = current.trace, listener.notice
    current.trace, listener.notice = trace, trace.notice if trace else None
    try:
        yield
    finally:
        current.trace, listener.notice = before


def suspended() -> Any:
    """A block whose code runs on real arrays."""
    return _entered(None)


def running_trace(feature: str) -> Trace:
    if current.trace is None:
        raise refusal(f"{feature} works inside a layer's compute, a loss or an objective, where distnet traces NumPy")
    return current.trace
