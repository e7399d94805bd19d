"""The call primitive: Python code that brings its own gradient, and runs between the kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from . import primitives as p
from .graph import BOOL, Node, Shape

type Backward = Callable[[Sequence[np.ndarray], Sequence[bool]], Sequence[np.ndarray | None]]


class RowsHere(NamedTuple):
    """Which rows of a batch a call is given."""

    rows: int  # on all ranks
    own: int
    start: int  # of a micro-batch, in its batch
    offset: int  # of this rank's rows, among those of all ranks
    sum_in_place: Callable[[np.ndarray], None] | None


class Callee(Protocol):
    def __call__(
        self, arrays: Sequence[np.ndarray], rows: RowsHere | None, inputs: Any
    ) -> tuple[Sequence[np.ndarray], Backward]:
        """The results, and a function from their gradients to the wanted ones of the arrays and the parameters.

        `rows` is None where the arrays are whole. `inputs` holds the program's inputs by label.
        """


class Call(NamedTuple):
    """The node reads the callee, its arrays and then its parameters. Its last result stands for the `Backward`."""

    name: str
    arrays: int
    results: tuple[tuple[Shape, np.dtype], ...]  # without the first axis, which is that of the arrays
    mixes_rows: bool = False  # then it is given all of them
    share: tuple[int, int, int] | None = None  # of split arrays: the data set, their whole length, and that for a row


class CallBackward(NamedTuple):
    """The node reads a `Backward` and the gradients of the call's results."""

    call: Call
    wanted: tuple[bool, ...]  # for each array and parameter


def results_of(node: Node) -> list[Node]:
    rows = node.inputs[1].shape[0]
    return [p.result(node, place, (rows, *shape), dtype) for place, (shape, dtype) in enumerate(node.setting.results)]


def call(setting: Call, callee: Node, arrays: Sequence[Node], parameters: Sequence[Node]) -> list[Node]:
    return results_of(Node("call", (callee, *arrays, *parameters), setting, (), BOOL))


def call_backward(node: Node, gradients: Sequence[Node], wanted: Sequence[bool]) -> list[Node | None]:
    setting = node.setting
    backward = p.result(node, len(setting.results), (), np.dtype(object))
    found = Node("call_backward", (backward, *gradients), CallBackward(setting, tuple(wanted)), (), BOOL)
    pairs = enumerate(zip(node.inputs[1:], wanted, strict=True))
    return [p.result(found, place, x.shape, x.dtype) if is_wanted else None for place, (x, is_wanted) in pairs]
