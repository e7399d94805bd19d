"""Find regions: chains of steps that can run on one block of rows after another, and gain by it.

Their values then stay in the cache. A sum over the rows, such as a weight's gradient, leaves one term for each block.
The blocks follow from the shapes alone, so threads change no bit.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..tensor.graph import Node
from .cuts import VIEWS, Cut, Source, cuts_of, stored
from .fuse import is_fusable
from .methods import BFLOAT16, DENSE

_BLOCK_BYTES = 64 << 10  # of a region's largest value
_SMALLEST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 16 << 10, 2 << 20  # the latter where one sample cannot be cut
_LIVE_BYTES = 512 << 10  # of all values of a block that are needed at one time
_LARGEST_WHOLE_BYTES = 64 << 10  # of what every block reads, such as a weight
_LARGE_BYTES, _LEAST_PASSED_BYTES = 128 << 10, 512 << 10  # less stays in the cache anyway
_KERNELS = ("matmul", "contract", "concatenate", "replace", "gather", "cumulate", "spread", "window_sum", "window_max")
# Every rank must run these in one order, whatever its share of the rows makes of its regions.
_HAVE_EFFECTS = ("sum_over_ranks", "call", "call_backward", "checked", "scan")


def _is_plain_convolution(node: Node) -> bool:
    """The other methods prepare their weights at each call, and have blocks of their own."""
    return node.op.startswith("convolve") and node.setting.name in (DENSE, BFLOAT16)


def _bytes(x: Node) -> int:
    return x.size * x.dtype.itemsize


def _largest(node: Node) -> int:
    """The bytes of the largest value that the node touches, also one that a loop does not store."""
    return max(map(_bytes, (node, *map(stored, node.inputs))))


def is_large(node: Node) -> bool:
    return _largest(node) >= _LARGE_BYTES


@dataclass
class Region:
    members: dict[Node, Cut] = field(default_factory=dict)
    units: int = 0
    largest: int = 0
    most_blocks: float = math.inf  # with more, a sum's terms would outweigh what it reads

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
        most_blocks = max(sum(parts), _largest(node)) / (2 * _bytes(node)) if cut.start is None else math.inf
        if min(units, largest // _BLOCK_BYTES) > most_blocks:
            return False
        inside = [(x, runs) for x, runs in cut.sources if stored(x) in self.members]
        if not all(runs and runs == self.runs(x) for x, runs in inside):
            return False
        if not inside and max([math.prod(node.shape[: cut.start or 0]), *(runs for _, runs in cut.sources)]) > 1:
            return False
        if any(min(_bytes(x), _bytes(stored(x))) > _LARGEST_WHOLE_BYTES for x, runs in cut.sources if not runs):
            return False
        self.members[node], self.units, self.largest = cut, units, largest
        self.most_blocks = min(self.most_blocks, most_blocks)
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
        for_all = min(
            max(itertools.accumulate(changes)) / _LIVE_BYTES, self.largest / _SMALLEST_BLOCK_BYTES, self.most_blocks
        )
        fewest = min(self.units, math.ceil(max(for_all, self.largest / _BLOCK_BYTES)))
        counts = [count for count in range(fewest, min(2 * fewest, self.units + 1)) if self.units % count == 0]
        if counts:
            count = min(counts, key=lambda count: (count % 2, count))
            return [(self.units // count, count)]
        size = -(-self.units // (fewest + fewest % 2))
        return [(size, self.units // size), *([(self.units % size, 1)] if self.units % size else [])]


def first_region(nodes: Sequence[Node], apart: set[Node]) -> tuple[Region, int, set[Node]]:
    """A region, the number of nodes that were looked at, and those of them that must wait for the region.

    The rest of those can run before it. No node that is to stay `apart` joins it.
    """
    region, waiting, has_waiting_effect, has_successor = Region(), set[Node](), False, False
    for count, node in enumerate(nodes):
        if node.op in VIEWS or not node.inputs:
            continue
        if node.op == "result" and node.inputs[0] not in region.members:
            waiting |= {node} if node.inputs[0] in waiting else set()
            continue
        read, has_effect = set(map(stored, node.inputs)), node.op in _HAVE_EFFECTS
        follows = any(x in region.members for x in read)
        is_held_up = not read.isdisjoint(waiting) or (has_effect and has_waiting_effect)
        if not is_held_up and (follows or is_large(node)) and node not in apart and region.admit(node):
            continue
        # A step that could begin the next region ends this one, unless this one pays and may still grow.
        may_begin = is_large(node) and node not in apart and Region().admit(node)
        if may_begin and count and (is_held_up or (has_successor and not follows) or not region.pays()):
            return region, count, waiting
        if is_held_up or follows:
            waiting.add(node)
            has_waiting_effect, has_successor = has_waiting_effect or has_effect, has_successor or may_begin
    return region, len(nodes), waiting
