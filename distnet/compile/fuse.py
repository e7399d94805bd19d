"""Put the graph in the order in which it runs, with elementwise operations and reductions joined into loops.

A loop stays open until something outside needs one of its values. Until then it can take in any operation on its
own space, since nothing waits for it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..kernels.fused import has_code
from ..tensor.graph import Node, Shape, ordered, users_of

_MOST_OPERATIONS, _MOST_INPUTS = 40, 16
_COMPILING_BUDGET, _COST_OF_A_LOOP = 800, 6  # in operations, each of which takes some milliseconds to compile


@dataclass(eq=False)
class FusedLoop:
    """Each member has the `space`'s shape, has one value for each of its last axes, or is reduced from it."""

    space: Shape
    members: list[Node] = field(default_factory=list)
    inputs: dict[Node, None] = field(default_factory=dict)
    results: list[Node] = field(default_factory=list)  # the members that are needed outside
    pending_uses: int = 0


type Step = Node | FusedLoop


def reduces_last_axis(node: Node) -> bool:
    """Then later operations of the same loop can use the result."""
    return node.op == "reduce" and node.setting[1] == (node.ndim - 1,) and node.setting[0] != "prod"


def _space_of(node: Node) -> Shape | None:
    if node.op == "reduce":
        return node.inputs[0].shape
    if node.op == "map" and has_code(node.setting, node.dtype if node.dtype.kind != "b" else node.inputs[-1].dtype):
        return node.shape
    return None


def is_fusable(node: Node) -> bool:
    return _space_of(node) is not None


class _Scheduler:
    def __init__(self, outputs: Sequence[Node]) -> None:
        self.nodes = ordered(outputs)
        self._users, self._outputs = users_of(self.nodes), set(outputs)
        self.steps: list[Step] = []
        self._added: set[Node] = set()
        self._open: dict[Node, FusedLoop] = {}  # by member
        self._reader: dict[Node, FusedLoop] = {}  # by input of the loop's whole shape

    def _close(self, loop: FusedLoop) -> None:
        for user in [user for x in loop.members if x.shape == loop.space for user in self._users[x]]:
            if user.op == "reduce" and user not in self._added:  # it can run now, while its input is at hand
                self._join(user, loop)
        inside = set(loop.members)
        for member in loop.members:
            del self._open[member]
        loop.results = [x for x in loop.members if x in self._outputs or not inside.issuperset(self._users[x])]
        self.steps.append(loop)

    def _can_join(self, node: Node, space: Shape, loop: FusedLoop) -> bool:
        used = [x for x in node.inputs if self._open.get(x) is loop]
        if any(x.op == "reduce" and not reduces_last_axis(x) for x in used):
            return False
        return space == loop.space or (node.op == "map" and bool(used) and space == (*loop.space[:-1], 1))

    def _loop_for(self, node: Node, space: Shape) -> FusedLoop:
        sources = dict.fromkeys(self._open[x] for x in node.inputs if x in self._open)
        readers = (self._reader.get(x) for x in node.inputs if x.shape == space)
        siblings = [loop for loop in readers if loop and loop.members and self._open.get(loop.members[0]) is loop]
        chosen = None
        for loop in sources | dict.fromkeys(siblings):
            together = (loop, chosen) if chosen else (loop,)
            is_small = sum(len(each.members) for each in together) < _MOST_OPERATIONS
            is_small &= sum(len(each.inputs) for each in together) < _MOST_INPUTS
            if is_small and self._can_join(node, space, loop) and (not chosen or chosen.space == loop.space):
                chosen = self._merged(chosen, loop) if chosen else loop
            elif loop in sources:
                self._close(loop)
        return chosen or FusedLoop(space)

    def _merged(self, loop: FusedLoop, other: FusedLoop) -> FusedLoop:
        self._open.update(dict.fromkeys(other.members, loop))
        loop.members += other.members
        loop.inputs |= other.inputs
        loop.pending_uses += other.pending_uses
        return loop

    def add(self, node: Node) -> None:
        if node in self._added:
            return
        self._added.add(node)
        if (space := _space_of(node)) is None:
            for source in node.inputs:
                if source in self._open:
                    self._close(self._open[source])
            self.steps.append(node)
            return
        self._join(node, loop := self._loop_for(node, space))
        if not loop.pending_uses:
            self._close(loop)

    def _join(self, node: Node, loop: FusedLoop) -> None:
        self._added.add(node)
        for source in node.inputs:
            if source in self._open:
                loop.pending_uses -= 1
            elif source.op != "literal":
                loop.inputs[source] = None
                self._reader[source] = loop
        loop.members.append(node)
        loop.pending_uses += len(self._users[node])
        self._open[node] = loop


def _formula_of(loop: FusedLoop) -> tuple[Any, ...]:
    """Loops with the same one share their code."""
    places = {node: place for place, node in enumerate((*loop.inputs, *loop.members))}
    return tuple((node.setting, node.dtype, *map(places.get, node.inputs)) for node in loop.members)


def _within_budget(steps: list[Step]) -> list[Step]:
    """A graph with very many different loops keeps those that do the most work, and runs the others one by one."""
    formulas = {step: _formula_of(step) for step in steps if isinstance(step, FusedLoop) and len(step.members) > 1}
    work: Counter[Any] = Counter()
    for loop, formula in formulas.items():
        work[formula] += math.prod(loop.space)
    ranked = [formula for formula, _ in work.most_common()]
    costs = itertools.accumulate(len(formula) + _COST_OF_A_LOOP for formula in ranked)
    too_dear = {formula for formula, cost in zip(ranked, costs, strict=True) if cost > _COMPILING_BUDGET}

    def one_by_one(loop: FusedLoop) -> Iterator[FusedLoop]:
        for node in sorted(loop.members, key=lambda node: node.serial):
            inputs = dict.fromkeys(x for x in node.inputs if x.op != "literal")
            yield FusedLoop(_space_of(node) or (), [node], inputs, [node])

    parts = (one_by_one(x) if isinstance(x, FusedLoop) and formulas.get(x) in too_dear else (x,) for x in steps)
    return list(itertools.chain.from_iterable(parts))


def scheduled(outputs: Sequence[Node]) -> list[Step]:
    scheduler = _Scheduler(outputs)
    for node in scheduler.nodes:
        scheduler.add(node)
    return _within_budget(scheduler.steps)
