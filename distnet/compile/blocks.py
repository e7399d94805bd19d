"""On one rank's graph: put each of its `regions` into one node, whose body is the work of one block."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ..tensor import loops
from ..tensor import primitives as p
from ..tensor.graph import BOOL, Node, Subgraph, ordered
from .cuts import VIEWS, Source, block_shape, starts_of, stored
from .regions import Region, first_region, is_large


class Blocks(NamedTuple):
    """The setting of a region. Its first inputs, and all of its results, move on from block to block."""

    bodies: tuple[tuple[Subgraph, int], ...]  # each with its number of blocks
    runs: tuple[int, ...]  # of memory that a block takes of each of those


def _body(region: Region, taken: int, read: Sequence[Source], results: Sequence[Node]) -> Subgraph:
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


def _replacements(region: Region, results: list[Node], made: dict[Node, Node]) -> dict[Node, Node]:
    """What stands for each of the region's values that is needed outside."""
    sources = dict.fromkeys(source for cut in region.members.values() for source in cut.sources)
    outside = (x for x in sources if x.value not in region.members and x.value.op != "literal")
    read, sizes = sorted(outside, key=lambda x: not x.runs), region.sizes()
    bodies = tuple((_body(region, taken, read, results), count) for taken, count in sizes)
    runs = *(x.runs for x in read if x.runs), *(region.runs(x) or 1 for x in results)
    blocks = Node("blocks", tuple(made[x] for x, _ in read), Blocks(bodies, runs), (), BOOL)
    count = sum(count for _, count in sizes)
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
    if not any(node.op == "scan" or is_large(node) for node in nodes):
        return list(outputs)
    readers: dict[Node, set[Node | None]] = {node: set() for node in nodes}
    for node in nodes:
        for source in node.inputs if node.op not in VIEWS else ():
            readers[stored(source)].add(node)
    for node in outputs:
        readers[stored(node)].add(None)

    apart = {outputs[place] for place in whole}

    def make(node: Node) -> None:
        inputs = tuple(made[source] for source in node.inputs)
        if node.op == "scan":
            made[node] = loops.with_body(node, inputs, in_blocks)
        else:
            made[node] = node if node.op == "argument" else node.with_inputs(inputs)

    while nodes:
        region, count, waiting = first_region(nodes, apart)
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
