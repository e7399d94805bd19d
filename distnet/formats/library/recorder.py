"""Lower a block's graph, and note each kernel's arguments as places that will exist in the host program."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from ...compile.lowering import Hooks, Machine
from ...compile.lowering.machine import lowers
from ...compile.program import leaves, localized, optimized
from ...kernels.runtime.cache import Code
from ...kernels.runtime.launch import ADDRESS, HEADER_WORDS
from ...kernels.runtime.processor import LINE_BYTES
from ...kernels.runtime.repetition import Repetition
from ...kernels.runtime.tape import directed, host
from ...kernels.runtime.workspace import Workspace, aligned_empty
from ...tensor.graph import Node
from .folding import GIVEN, STORED, digest_of
from .interface import Procedure

SCRATCH = "scratch"


class Address(NamedTuple):
    base: tuple[Any, ...]  # (GIVEN, an argument's place), (STORED, a digest) or (SCRATCH,)
    offset: int = 0
    strides: tuple[int, ...] = ()  # for a turn of each loop around it


class Call(NamedTuple):
    code: Code
    words: list[int | Code | Address]


class Stop(NamedTuple):
    """Return `status` if the flag is set."""

    flag: Address
    status: int


class Loop(NamedTuple):
    count: int  # type: ignore[assignment]
    turn: Address
    body: list[Step]


type Step = Call | Stop | Loop


@dataclass
class _Check:
    """It passes through `host`, and becomes a `Stop`."""

    flag: np.ndarray
    status: int

    def __call__(self) -> None:
        raise RuntimeError("a library's checks run only in the library")


@lowers("stop_if")
def _stop_if(machine: Machine, node: Node, x: np.ndarray, flag: np.ndarray) -> np.ndarray:
    host(_Check(flag, node.setting))
    return machine.viewing(node, x)


def whole_lines(size: int) -> int:
    return -(-size // LINE_BYTES) * LINE_BYTES


class Recorder(Workspace):
    """Both the workspace and the listener of one block. `stored` gains the tables that its kernels read."""

    def __init__(self, stored: dict[str, bytes]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.scratch_bytes = 0
        self._stored = stored
        self._regions: dict[int, tuple[int, Address]] = {}  # by their first byte: their end, and where they will be
        self._kept: list[np.ndarray] = []  # so that no other array takes a region's memory
        self._repetitions: list[Repetition] = []

    def record(self, procedure: Procedure, rows: int, outputs: Sequence[Node]) -> None:
        graph, count = optimized(outputs), len(procedure.inputs)
        given = [
            self._placed(aligned_empty((rows, *x.shape), x.dtype), Address((GIVEN, place)))
            for place, x in enumerate(procedure.arguments)
        ]
        inputs: dict[Any, np.ndarray] = {(GIVEN, place): array for place, array in enumerate(given)}
        for leaf in leaves(graph):
            if leaf.setting[0] == STORED:
                values = np.frombuffer(self._stored[leaf.setting[1]], leaf.dtype).reshape(leaf.shape)
                inputs[leaf.setting] = self._placed(values, Address(leaf.setting[:2]))
        with directed(self, self, run=False):
            Machine(inputs, Hooks()).run(localized(graph), given[count:])

    def _placed(self, array: np.ndarray, address: Address) -> np.ndarray:
        if array.size:
            low, high = byte_bounds(array)
            self._regions[low] = high, address
            self._kept.append(array)
        return array

    def _reserve(self, size: int) -> Address:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + whole_lines(size)
        return Address((SCRATCH,), start)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        array = super().empty(shape, dtype)
        low, high = byte_bounds(np.asarray(array.base))
        if low not in self._regions:
            self._regions[low] = high, self._reserve(high - low)
        return array

    def _address(self, array: np.ndarray) -> Address:
        if not array.size:
            return Address((SCRATCH,))
        first, strides = array.ctypes.data, tuple(each.stride_of(array) for each in self._repetitions)
        for low, (high, address) in self._regions.items():
            if low <= first < high:
                return Address(address.base, address.offset + first - low, strides)
        # A table or a number that the lowering made. A view that moves needs all of its array.
        low, high = byte_bounds(array.base if any(strides) and isinstance(array.base, np.ndarray) else array)
        content = ctypes.string_at(low, high - low)
        self._stored.setdefault(digest := digest_of(content), content)
        return Address((STORED, digest), first - low, strides)

    def add_record(self, words: list[int | Code], arrays: dict[int, np.ndarray], is_parallel: bool) -> None:
        code = words[ADDRESS]
        assert isinstance(code, Code), "a process that has run a kernel knows only its address"
        placed = [self._address(arrays[at]) if at in arrays else word for at, word in enumerate(words)]
        self.steps.append(Call(code, placed[HEADER_WORDS:]))

    def add_host_call(self, function: Callable[[], object]) -> None:
        if not isinstance(function, _Check):
            raise TypeError("the model has a step that only NumPy can run, so it cannot go into a library")
        self.steps.append(Stop(self._address(function.flag), function.status))

    @contextmanager
    def repeating(self, repetition: Repetition) -> Iterator[None]:
        loop, outer = Loop(repetition.count, self._reserve(repetition.index.nbytes), []), self.steps
        self._placed(repetition.index, loop.turn)
        self.steps = loop.body
        self._repetitions.append(repetition)
        yield
        self._repetitions.pop()
        self.steps = outer
        outer.append(loop)
