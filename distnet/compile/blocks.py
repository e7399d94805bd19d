"""On one rank's graph: run chains of steps on one block of rows after another, while the block is in the cache.

The values inside such a region never reach main memory, and threads share whole blocks. A sum over the rows, such as
a weight's gradient, leaves one term for each block. The blocks follow from the shapes alone, so threads change no bit.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tensor import loops
from ..tensor import primitives as p
from ..tensor.graph import BOOL, Node, Subgraph, ordered
from .cuts import VIEWS, Cut, Source, block_shape, cuts_of, starts_of, stored
from .fuse import is_fusable
from .methods import BFLOAT16, DENSE

_BLOCK_BYTES = 64 << 10  # of a region's largest value
_SMALLEST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 16 << 10, 320 << 10
_LIVE_BYTES = 512 << 10  # of all values of a block that are needed at one time
_LARGEST_WHOLE_BYTES = 64 << 10  # of what every block reads, such as a weight
_LARGE_BYTES, _LEAST_PASSED_BYTES = 128 << 10, 512 << 10  # less stays in the cache anyway
_KERNELS = ("matmul", "contract", "concatenate", "replace", "gather", "cumulate", "spread", "window_sum", "window_max")
# Every rank must run these in one order, whatever its share of the rows makes of its regions.
_HAVE_EFFECTS = ("sum_over_ranks", "call", "call_backward", "checked", "scan")


class Blocks(NamedTuple):
    """The setting of a region. Its first inputs, and all of its results, move on from block to block."""

    bodies: tuple[tuple[Subgraph, int], ...]  # each with its number of blocks
    runs: tuple[int, ...]  # of memory that a block takes of each of those


def _is_plain_convolution(node: Node) -> bool:
    """The other methods prepare their weights at each call, and have blocks of their own."""
    return node.op.startswith("convolve") and node.setting.name in (DENSE, BFLOAT16)


def _bytes(x: Node) -> int:
    return x.size * x.dtype.itemsize


def _largest(node: Node) -> int:
    """The bytes of the largest value that the node touches, also one that a loop does not store."""
    return max(map(_bytes, (node, *map(stored, node.inputs))))


@dataclass
class _Region:
    members: dict[Node, Cut] = field(default_factory=dict)
    units: int = 0
    largest: int = 0

    def runs(self, node: Node) -> int:
        """0 for a sum over the blocks."""
        start = self.members[node].start
        return 0 if start is None else math.prod(node.shape[:start])

    def admit(self, node: Node) -> bool:
        if node.op == "result":  # of a member, which gives none of them outside
            self.members[node] = Cut(self.units, 0, (0,), (Source(node.inputs[0], 1),))
            return True
        are_terms = all(x in self.members and x.shape == node.shape and not self.runs(x) for x in node.inputs)
        if node.is_map("add") and are_terms:
            self.members[node] = Cut(self.units, None, (0, 0), ())
            return True
        is_kernel = node.size and (node.op in _KERNELS or is_fusable(node) or _is_plain_convolution(node))
        return any(self._admit(node, cut) for cut in (cuts_of(node) if is_kernel else ()))

    def _admit(self, node: Node, cut: Cut) -> bool:
        units, parts = math.gcd(self.units, cut.units), [_bytes(x) for x, runs in cut.sources if runs]
        largest = max([self.largest, *parts, 0 if cut.start is None else _bytes(node)])
        if units == 1 or largest > units * _LARGEST_BLOCK_BYTES:
            return False
        terms = min(units, largest // _BLOCK_BYTES) if cut.start is None else 0
        if 2 * terms * _bytes(node) > max(sum(parts), _largest(node)):
            return False
        inside = [(x, runs) for x, runs in cut.sources if stored(x) in self.members]
        if not all(runs and runs == self.runs(x) for x, runs in inside):
            return False
        if not inside and max([math.prod(node.shape[: cut.start or 0]), *(runs for _, runs in cut.sources)]) > 1:
            return False
        if any(min(_bytes(x), _bytes(stored(x))) > _LARGEST_WHOLE_BYTES for x, runs in cut.sources if not runs):
            return False
        self.members[node], self.units, self.largest = cut, units, largest
        return True

    def _passed(self) -> dict[Node, range]:
        """The values that pass between steps which no loop would join, with the places at which they are alive."""
        places, found = {node: place for place, node in enumerate(self.members)}, {}
        steps = list(itertools.accumulate(not is_fusable(node) for node in self.members))
        for node, place in places.items():
            for source in (x for x, _ in self.members[node].sources if x in places):
                if not is_fusable(source) or steps[places[source]] != steps[place]:
                    found[source] = range(places[source], place + 1)
        return found

    def pays(self) -> bool:
        return self.largest >= _LARGE_BYTES and sum(map(_bytes, self._passed())) >= _LEAST_PASSED_BYTES

    def sizes(self) -> list[tuple[int, int]]:
        """Each size of block, in units, with its number. An even number of equal blocks is best."""
        changes = [0] * (len(self.members) + 1)
        for value, alive in self._passed().items():
            changes[alive.start] += _bytes(value)
            changes[alive.stop] -= _bytes(value)
        for_all = min(max(itertools.accumulate(changes)) / _LIVE_BYTES, self.largest / _SMALLEST_BLOCK_BYTES)
        fewest = min(self.units, math.ceil(max(for_all, self.largest / _BLOCK_BYTES)))
        counts = [count for count in range(fewest, min(2 * fewest, self.units + 1)) if self.units % count == 0]
        if counts:
            count = min(counts, key=lambda count: (count % 2, count))
            return [(self.units // count, count)]
        size = -(-self.units // (fewest + fewest % 2))
        return [(size, self.units // size), *([(self.units % size, 1)] if self.units % size else [])]


def _grown(nodes: Sequence[Node], whole: set[Node]) -> tuple[_Region, int, set[Node]]:
    """A region, the number of nodes that were looked at, and those of them that must wait for the region."""
    region, waiting, has_waiting_effect, has_successor = _Region(), set[Node](), False, False
    for count, node in enumerate(nodes):
        if node.op in VIEWS or not node.inputs:
            continue
        if node.op == "result" and node.inputs[0] not in region.members:
            waiting |= {node} if node.inputs[0] in waiting else set()
            continue
        read, is_large = set(map(stored, node.inputs)), _largest(node) >= _LARGE_BYTES
        follows, has_effect = any(x in region.members for x in read), node.op in _HAVE_EFFECTS
        is_held_up = not read.isdisjoint(waiting) or (has_effect and has_waiting_effect)
        if not is_held_up and (follows or is_large) and node not in whole and region.admit(node):
            continue
        # A step that could begin the next region waits, if this one pays and may still grow.
        may_begin = is_large and node not in whole and _Region().admit(node)
        if may_begin and count and (is_held_up or (has_successor and not follows) or not region.pays()):
            return region, count, waiting
        if not (is_held_up or follows):
            continue
        waiting.add(node)
        has_waiting_effect, has_successor = has_waiting_effect or has_effect, has_successor or may_begin
    return region, len(nodes), waiting


def _body(region: _Region, taken: int, read: Sequence[Source], results: Sequence[Node]) -> Subgraph:
    units, places = region.units, {source: place for place, source in enumerate(read)}

    def shape_of(x: Node, start: int | None) -> tuple[int, ...]:
        return x.shape if start is None or not x.shape else block_shape(x.shape, start, units, taken)

    arguments: dict[int, Node] = {}
    made: dict[Any, Node] = {}

    def block(x: Node, start: int | None) -> Node:
        if x in made or x.op == "literal":
            return made.get(x, x)
        if start is not None and x.op in VIEWS:
            if (x, start) not in made:
                (source,) = starts_of(x, start, units) or ()
                made[x, start] = Node(x.op, (block(x.inputs[0], source),), x.setting, shape_of(x, start), x.dtype)
            return made[x, start]
        place = places[Source(x, 0 if start is None else math.prod(x.shape[:start]))]
        if place not in arguments:
            arguments[place] = p.argument(place, shape_of(x, start), x.dtype)
        return arguments[place]

    for node, cut in region.members.items():
        inputs = tuple(map(block, node.inputs, cut.starts, strict=True))
        made[node] = Node(node.op, inputs, node.setting, shape_of(node, cut.start), node.dtype)
    return Subgraph(tuple(arguments[place] for place in range(len(read))), tuple(made[node] for node in results))


def _replacements(region: _Region, results: list[Node], made: dict[Node, Node]) -> dict[Node, Node]:
    """What stands for each of the region's values that is needed outside."""
    sources = dict.fromkeys(source for cut in region.members.values() for source in cut.sources)
    outside = (x for x in sources if x.value not in region.members and x.value.op != "literal")
    read, sizes = sorted(outside, key=lambda x: not x.runs), region.sizes()
    bodies = tuple((_body(region, taken, read, results), count) for taken, count in sizes)
    runs = *(x.runs for x in read if x.runs), *(region.runs(x) or 1 for x in results)
    blocks, count = (
        Node("blocks", tuple(made[x] for x, _ in read), Blocks(bodies, runs), (), BOOL),
        sum(n for _, n in sizes),
    )
    found = {}
    for place, x in enumerate(results):
        found[x] = p.result(blocks, place, x.shape if region.runs(x) else (count, *x.shape), x.dtype)
        if not region.runs(x):
            found[x] = p.reshape(p.reduce("sum", found[x], [0]), x.shape)
    return found


def _with_results_first(nodes: Sequence[Node]) -> list[Node]:
    """Each straight after the step that gives it, and so in the same region."""
    return sorted(nodes, key=lambda node: (node.inputs[0] if node.op == "result" else node).serial)


def in_blocks(outputs: Sequence[Node], whole: Collection[int] = ()) -> list[Node]:
    """The outputs at the places `whole` stay steps of their own."""
    nodes, made = _with_results_first(ordered(outputs)), dict[Node, Node]()
    if not any(node.op == "scan" or _bytes(node) >= _LARGE_BYTES for node in nodes):
        return list(outputs)
    readers: dict[Node, set[Node | None]] = {node: set() for node in nodes}
    for node in nodes:
        for source in node.inputs if node.op not in VIEWS else ():
            readers[stored(source)].add(node)
    for node in outputs:
        readers[stored(node)].add(None)

    def make(node: Node) -> None:
        inputs = tuple(made[source] for source in node.inputs)
        if node.op == "scan":
            made[node] = loops.with_body(node, inputs, in_blocks)
        else:
            made[node] = node if node.op == "argument" else node.with_inputs(inputs)

    while nodes:
        region, count, waiting = _grown(nodes, {outputs[place] for place in whole})
        later, left = {*region.members, *waiting} if region.pays() else set(), []
        for node in nodes[:count]:
            if stored(node) in later:
                left.append(node)
            else:
                make(node)
        if later:
            needed = [x for x in region.members if not readers[x] <= region.members.keys()]
            made |= _replacements(region, needed, made)
        left = [x for x in left if x not in region.members] + nodes[count:]
        nodes = [x for x in left if stored(x) in made or stored(x) not in region.members]
    return [made[node] for node in outputs]
