"""The one way from a graph to something that runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..kernels.runtime.tape import Tape, empty
from ..kernels.runtime.workspace import Workspace, aligned_zeros
from ..tensor import loops
from ..tensor.graph import Node, ordered, rewritten
from . import place
from .blocks import in_blocks
from .contractions import with_contractions
from .lowering import Hooks, Machine
from .methods import with_methods
from .recompute import recomputed
from .simplify import converted_on_loading, simplified
from .slopes import with_early_slopes
from .splits import with_parts_apart

LARGE_INPUT_BYTES = 1 << 16


def optimized(outputs: Sequence[Node], bfloat16: bool = False, densities: Sequence[float] = ()) -> list[Node]:
    """The passes over the global batch, which give the same graph on any number of ranks.

    `densities` are those of the first data set's arrays. Skipping zeros changes no sum, but would change its precision.
    """
    of_inputs = {(place.DATA, 0, number): density for number, density in enumerate(() if bfloat16 else densities)}
    graph = converted_on_loading(simplified(outputs), lambda label: label[0] == place.DATA)
    return with_methods(graph, bfloat16, of_inputs)


def localized(outputs: Sequence[Node]) -> list[Node]:
    """The passes over one rank's share."""

    def in_scans(node: Node, inputs: tuple[Node, ...]) -> Node:
        return loops.with_body(node, inputs, localized) if node.op == "scan" else node.with_inputs(inputs)

    if any(node.op == "scan" for node in ordered(outputs)):
        outputs = rewritten(outputs, in_scans)
    return recomputed(with_early_slopes(with_parts_apart(with_contractions(outputs))))


def leaves(outputs: Sequence[Node]) -> Iterator[Node]:
    for node in ordered(outputs):
        if node.op == "input":
            yield node
        elif node.op == "scan":
            yield from leaves(node.setting.body.results)


class Program:
    """An optimized graph, recorded on tapes. Fill `inputs`, `run` it, and read `outputs`.

    `given` arrays are read where they lie, and outputs go to their `destinations`, if any. The others, and the data
    among the inputs, lie in the workspace, and last only until another of its programs runs.
    """

    def __init__(
        self,
        graph: Sequence[Node],
        workspace: Workspace,
        given: Mapping[Any, np.ndarray],
        destinations: Sequence[np.ndarray | None] | None = None,
        hooks: Hooks | None = None,
        on_output: Callable[[int], bool | None] | None = None,
    ) -> None:
        """`on_output` is told each output's place as it is recorded, and returns True to start another tape there."""
        self.inputs: dict[Any, np.ndarray] = dict(given)
        self.tapes: list[Tape] = []
        self._constants: Mapping[Any, Any] | None = None
        machine = Machine(self.inputs, hooks or Hooks())
        progress = machine.lower(in_blocks(localized(graph)), destinations or (None,) * len(graph))
        is_cut = True
        while is_cut:
            self.tapes.append(Tape(workspace))
            with self.tapes[-1].recording(run=False):
                if len(self.tapes) == 1:
                    self._allocate(graph)
                is_cut = any(on_output(output) if on_output else False for output in progress)
        self.outputs: list[np.ndarray] = machine.results

    def _allocate(self, graph: Sequence[Node]) -> None:
        for leaf in (leaf for leaf in leaves(graph) if leaf.setting not in self.inputs):
            allocate: Any = (
                empty if leaf.setting[0] == place.DATA else np.empty if leaf.dtype == object else aligned_zeros
            )
            self.inputs[leaf.setting] = allocate(leaf.shape, leaf.dtype)

    def set_constants(self, values: Mapping[Any, Any]) -> None:
        if values is not self._constants:
            self._constants = values
            for label in values.keys() & self.inputs.keys():
                self.inputs[label][...] = values[label]

    def load(self, arrays: Sequence[np.ndarray], data_set: int = 0) -> None:
        """Copy in, and convert, those of a data set's arrays that the program reads."""
        for number, array in enumerate(arrays):
            if (target := self.inputs.get((place.DATA, data_set, number))) is not None:
                target[...] = array

    def run_on(self, arrays: Sequence[np.ndarray]) -> None:
        """`load` and `run`. Large arrays that need no conversion are read where they lie."""
        moves = []
        for number, array in enumerate(arrays):
            if (target := self.inputs.get((place.DATA, 0, number))) is None:
                continue
            is_alike = (array.shape, array.dtype) == (target.shape, target.dtype) and array.flags.c_contiguous
            if array.nbytes >= LARGE_INPUT_BYTES and is_alike and array.flags.aligned and self._may_read_elsewhere:
                moves += [(*each, array.ctypes.data - target.ctypes.data) for each in self._pointers[number]]
            else:
                target[...] = array
        moved = [(words, places, words[places], distance) for words, places, distance in moves]
        try:
            for words, places, addresses, distance in moved:
                words[places] = addresses + distance
            self.run()
        finally:
            for words, places, addresses, _ in moved:
                words[places] = addresses

    @cached_property
    def _data(self) -> dict[int, np.ndarray]:
        return {label[2]: array for label, array in self.inputs.items() if label[:2] == (place.DATA, 0)}

    @cached_property
    def _may_read_elsewhere(self) -> bool:
        """Only kernels can be pointed at another array."""
        is_shown = any(np.may_share_memory(x, y) for x in self._data.values() for y in self.outputs)
        return not (is_shown or any(tape.calls_python for tape in self.tapes))

    @cached_property
    def _pointers(self) -> dict[int, list[tuple[np.ndarray, np.ndarray]]]:
        return {number: [each for tape in self.tapes for each in tape.pointers_into(x)] for number, x in self._data.items()}

    def run(self) -> None:
        for tape in self.tapes:
            tape.replay()
