"""Give each value its memory, for just as long as it is needed, and launch each step."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.fetching import NOTHING
from ...kernels.runtime.tape import empty
from ...tensor.graph import Node
from ..fuse import FusedLoop, Step, scheduled
from .formulas import copied, copy, launch_loop

# (the machine, a node, *its inputs' arrays) -> its array, or a list of them for several results
LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowers[Function: Callable[..., Any]](*ops: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


@dataclass
class Hooks:
    """What a program may ask of those who run it."""

    sum_in_place: Callable[[np.ndarray], None] | None = None
    # (an output's place, a "matmul" that gives it, its operands' arrays) -> whether it is computed elsewhere instead
    takes_product: Callable[[int, Node, np.ndarray, np.ndarray], bool] | None = None
    offered: Collection[int] = ()  # the places of the outputs that it is asked about, on every rank alike


def _sources(step: Step) -> Sequence[Node]:
    return list(step.inputs) if isinstance(step, FusedLoop) else step.inputs


def parts_of(whole: Node) -> list[tuple[slice, ...]]:
    """Where each input of a concatenation lies in it."""
    edges = itertools.accumulate((part.shape[whole.setting] for part in whole.inputs), initial=0)
    return [(*(slice(None),) * whole.setting, slice(*pair)) for pair in itertools.pairwise(edges)]


def contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else copied(array)


class Machine:
    """Lowers one graph. `inputs` has the program's by label, and `arguments` a loop body's.

    `packed` has, by their place, the arguments that the loop has copied into panels. `coming` lists what its next
    turn will read.
    """

    def __init__(
        self,
        inputs: Mapping[Any, Any],
        hooks: Hooks,
        arguments: Sequence[np.ndarray] | None = None,
        packed: Mapping[int, Any] | None = None,
        coming: np.ndarray = NOTHING,
    ) -> None:
        self.inputs, self.hooks, self.arguments, self.packed = inputs, hooks, arguments, packed or {}
        self.coming = coming
        self._arrays: dict[Node, Any] = {}
        self._uses: Counter[Node] = Counter()
        self._destinations: dict[Node, np.ndarray] = {}
        self._orders: dict[Node, tuple[int, ...]] = {}  # of the axes in memory
        self._wholes: dict[Node, tuple[Node, Any]] = {}
        self._owners: dict[Node, Node] = {}  # of the scratch memory that a value lies in
        self._sharers: Counter[Node] = Counter()  # for each owner, the values in its memory that are still needed
        self.wanted_results: dict[Node, dict[int, Node]] = defaultdict(dict)  # of a node with several, by place
        self.results: list[Any] = []

    def new(self, node: Node, anywhere: bool = True) -> np.ndarray:
        """Memory for a node's value: where it is wanted in the end, if the node can write `anywhere`."""
        if anywhere and node in self._destinations:
            return self._destinations[node]
        self._owners[node] = node
        if axes := self._orders.get(node):
            return empty(tuple(node.shape[axis] for axis in axes), node.dtype).transpose(np.argsort(axes).tolist())
        return empty(node.shape, node.dtype)

    def _part_of_whole(self, node: Node) -> np.ndarray:
        """A loop writes a part of a concatenation in its place."""
        whole, index = self._wholes[node]
        if whole not in self._destinations:
            self._destinations[whole] = self.new(whole)
        return self._destinations[whole][index]

    def _note_orders(self, steps: Sequence[Step]) -> None:
        """A stack of products is laid out as its transpose, if that is then to be reshaped."""
        for step in (step for step in steps if isinstance(step, Node) and step.op == "reshape"):
            turned = step.inputs[0]
            if turned.op == "transpose" and turned.setting[-1] == turned.ndim - 1:
                product = turned.inputs[0]
                if product.op == "matmul" and product.inputs[1].ndim > 2 and self._uses[product] == 1:
                    self._orders[product] = turned.setting

    def _note_wholes(self, steps: Sequence[Step]) -> None:
        for whole in (step for step in steps if isinstance(step, Node) and step.op == "concatenate"):
            for part, index in zip(whole.inputs, parts_of(whole), strict=True):
                if self._uses[part] == 1:
                    self._wholes[part] = whole, index

    def viewing(self, node: Node, view: np.ndarray) -> np.ndarray:
        """Note that a node's value lies in the memory of its first input."""
        if node.inputs[0] in self._owners:
            self._owners[node] = self._owners[node.inputs[0]]
        return view

    def may_overwrite(self, source: Node, by: Node) -> bool:
        """Whether the step that makes `by` is the last to need the memory of `source`."""
        owner = self._owners.get(source)
        is_last = owner is not None and self._uses[source] == 1 and self._sharers[owner] == 1
        return is_last and by not in self._destinations and self._arrays[source].flags.c_contiguous

    def take_over(self, source: Node, by: Node) -> np.ndarray:
        self._owners[by] = self._owners[source]
        return self._arrays[source]

    def _fused(self, loop: FusedLoop) -> list[np.ndarray]:
        """A result takes the place of an input that it outlives, since that memory is in the cache."""
        spare = [x for x in loop.inputs if x.shape == loop.space and not any(m.op == "reduce" for m in loop.members)]
        outputs = []
        for node in loop.results:
            if node in self._wholes:
                outputs.append(self._part_of_whole(node))
                continue
            fitting = (x for x in spare if (x.shape, x.dtype) == (node.shape, node.dtype))
            if source := next((x for x in fitting if self.may_overwrite(x, node)), None):
                spare.remove(source)
            outputs.append(self.take_over(source, node) if source else self.new(node))
        launch_loop(loop, [self._arrays[x] for x in loop.inputs], outputs)
        return outputs

    def _aim(self, outputs: Sequence[Node], destinations: Sequence[np.ndarray | None]) -> None:
        """Have an output computed in its destination, unless something else reads it where a strategy may send it."""
        for node, destination in zip(outputs, destinations, strict=True):
            while destination is not None and destination.flags.c_contiguous:
                if self._uses[node] > 1 and self.arguments is None:
                    break
                self._destinations[node] = destination.reshape(node.shape)
                if node.op != "reshape":
                    break
                node = node.inputs[0]

    def run(self, outputs: Sequence[Node], destinations: Sequence[np.ndarray | None]) -> None:
        for _ in self.lower(outputs, destinations):
            pass

    def lower(self, outputs: Sequence[Node], destinations: Sequence[np.ndarray | None]) -> Iterator[int]:
        """Launch all steps, and yield each output's place once it is in `results` and in any destination."""
        steps, places = scheduled(outputs), dict[Node, list[int]]()
        for place, node in enumerate(outputs):
            places.setdefault(node, []).append(place)
        self._uses.update([*outputs, *(source for step in steps for source in _sources(step))])
        self._aim(outputs, destinations)
        self._note_wholes(steps)
        self._note_orders(steps)
        for step in steps:
            if isinstance(step, Node) and step.op == "result":
                self.wanted_results[step.inputs[0]][step.setting] = step
        self.results = [None] * len(outputs)
        for step in steps:
            made = step.results if isinstance(step, FusedLoop) else [step]
            self._arrays.update(zip(made, self._launch(step, places), strict=True))
            self._sharers.update(self._owners[node] for node in made if node in self._owners)
            for source in _sources(step):
                self._release(source)
            for node, place in [(each, at) for each in made for at in places.get(each, ())]:
                array, destination = self._arrays[node], destinations[place]
                if destination is None:
                    self.results[place] = array
                else:
                    if array is not None:
                        copy(destination, array)
                    self.results[place] = destination
                    self._release(node)
                del array
                yield place

    def _launch(self, step: Step, places: dict[Node, list[int]]) -> list[Any]:
        if isinstance(step, FusedLoop):
            return self._fused(step)
        arrays, takes_product = [self._arrays[source] for source in step.inputs], self.hooks.takes_product
        is_only_output = self.arguments is None and step in places and step in self._destinations
        is_offered = step.op == "matmul" and is_only_output and len(arrays) == 2
        is_offered = is_offered and places[step][0] in self.hooks.offered
        if takes_product and is_offered and takes_product(places[step][0], step, *arrays):
            return [None]
        return [LOWERINGS[step.op](self, step, *arrays)]

    def _release(self, node: Node) -> None:
        self._uses[node] -= 1
        if not self._uses[node]:
            del self._arrays[node]
            self._destinations.pop(node, None)
            if node in self._owners:
                self._sharers[self._owners[node]] -= 1
