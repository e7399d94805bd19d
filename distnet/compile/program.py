"""The one way from a graph to something that runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..kernels.runtime.redirection import Redirection, can_stand_for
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


def optimized(outputs: Sequence[Node], bfloat16: bool = False, densities: Sequence[float] = ()) -> list[Node]:
    """The passes over the global batch, which give the same graph on any number of ranks.

    `densities` are those of the first data set's arrays. Skipping zeros changes no sum, but would change its precision.
    """
    of_inputs = {(place.DATA, 0, number): density for number, density in enumerate(() if bfloat16 else densities)}
    graph = converted_on_loading(simplified(outputs), lambda label: label[0] == place.DATA)
    return with_methods(graph, bfloat16, of_inputs)


def localized(outputs: Sequence[Node]) -> list[Node]:
    """The passes over one rank's share."""

    def unmarked(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op == "scan":
            return loops.with_body(node, inputs, localized)
        return inputs[0] if node.op == "by_rows" else node.with_inputs(inputs)

    outputs = rewritten(outputs, unmarked)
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
        destinations = destinations or [None if x.dtype == object else workspace.empty(x.shape, x.dtype) for x in graph]
        progress = machine.lower(steps := in_blocks(localized(graph), machine.hooks.offered), destinations)
        self.begins_in_blocks = any(node.op == "blocks" for node in ordered(steps[:1]))  # before its first output
        is_cut = True
        while is_cut:
            self.tapes.append(Tape(workspace))
            with self.tapes[-1].recording(run=False):
                if len(self.tapes) == 1:
                    self._allocate(graph)
                is_cut = any(on_output(output) if on_output else False for output in progress)
        self.outputs: list[np.ndarray] = machine.results
        self._redirection = None if any(tape.calls_python for tape in self.tapes) else Redirection(self.tapes)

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

    def run_on(self, arrays: Sequence[np.ndarray], results: Sequence[np.ndarray] = ()) -> None:
        """`load`, `run`, and copy the outputs to any `results`. Large arrays are used where they lie, if possible."""
        direct: list[tuple[np.ndarray, np.ndarray]] = []
        later = direct.copy()
        for number, array in enumerate(arrays):
            if (target := self.inputs.get((place.DATA, 0, number))) is None:
                continue
            if self._redirection and can_stand_for(array, target):
                direct.append((array, target))
            else:
                target[...] = array
        for pair in zip(results, self.outputs, strict=False):
            (direct if self._redirection and can_stand_for(*pair) else later).append(pair)
        with self._redirection.using(direct) if self._redirection and direct else nullcontext():
            self.run()
        for result, output in later:
            result[...] = output

    def run(self) -> None:
        for tape in self.tapes:
            tape.replay()
