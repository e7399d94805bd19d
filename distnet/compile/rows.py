"""From the graph of the global batch to that of one rank, with sums and gathers where rows mix.

Each value is whole on every rank, split along one axis as the rows are, or partial: this rank's term of a sum.
Which it is never depends on a rank's share, so all ranks make the same collective calls, even with no rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..tensor import primitives as p
from ..tensor.graph import BOOL, INT, Node, Shape, Subgraph, ordered
from . import place
from .row_axes import Way, linear_inputs, ways_of

WHOLE, PARTIAL = "whole", "partial"
_DEEPEST_RECOMPUTATION = 40


class Split(NamedTuple):
    """Each row has an equal run of the axis, or of each of so many `blocks` in it, as after merging (steps, rows)."""

    axis: int
    data_set: int = 0
    blocks: int = 1


class Share(NamedTuple):
    rows: int  # of the global batch
    own: int


type Placement = Split | str


class _Partition:
    def __init__(self, shares: Sequence[Share]) -> None:
        self._shares = shares
        self.placements: dict[Node, Any] = {}  # a tuple of them for a node with several results
        self._local: dict[tuple[Node, Any], Node] = {}

    def settle(self, node: Node, placement: Any, local: Node) -> None:
        self.placements[node], self._local[node, placement] = placement, local

    def local_shape(self, shape: Shape, placement: Placement) -> Shape:
        if not isinstance(placement, Split):
            return shape
        rows, own = self._shares[placement.data_set]
        return tuple(size // rows * own if axis == placement.axis else size for axis, size in enumerate(shape))

    def get(self, node: Node, wanted: Any = None, depth: int = 0) -> Node:
        """This rank's part of a value, as it is placed or else as `wanted`."""
        key = node, self.placements[node] if wanted is None else wanted
        if key not in self._local:
            self._local[key] = self._converted(node, wanted, depth)
        return self._local[key]

    def _converted(self, node: Node, wanted: Placement, depth: int) -> Node:
        placement = self.placements[node]
        if wanted == WHOLE:
            terms = p.cast(self.get(node, PARTIAL), INT if node.dtype == BOOL else node.dtype)
            return p.cast(Node("sum_over_ranks", (terms,), None, node.shape, terms.dtype), node.dtype)
        if wanted == PARTIAL and isinstance(placement, Split):
            own, indices = self._by_row(self.get(node), node, placement, is_whole=False)
            return p.reshape(p.scatter_add(own, indices, self._shares[placement.data_set].rows), node.shape)
        if wanted == PARTIAL:
            is_first = p.cast(place.number(place.IS_FIRST_RANK), BOOL)
            return self.get(node) if p.filling(node) == 0 else p.where(is_first, self.get(node), 0)
        assert isinstance(wanted, Split)
        if placement == WHOLE and depth < _DEEPEST_RECOMPUTATION:  # then only these rows of it need be computed
            if node.op == "reshape" and (source := self._reshaped(wanted, node.shape, node.inputs[0].shape)):
                return p.reshape(self.get(node.inputs[0], source, depth + 1), self.local_shape(node.shape, wanted))
            for way in ways_of(node):
                if way[0] == wanted.axis:
                    return self._split_work(node, way, wanted, depth + 1)[1]
        whole, indices = self._by_row(self.get(node, WHOLE), node, wanted, is_whole=True)
        return p.reshape(p.gather(whole, indices), self.local_shape(node.shape, wanted))

    def _by_row(self, local: Node, node: Node, split: Split, is_whole: bool) -> tuple[Node, Node]:
        """`local` as (before, rows, after), and the places of this rank's rows."""
        (rows, own), before = self._shares[split.data_set], math.prod(node.shape[: split.axis]) * split.blocks
        places = p.add(p.iota(own, 1, 2), place.number((place.OFFSET, split.data_set)))
        shape = before, rows if is_whole else own, math.prod(node.shape[split.axis :]) // (rows * split.blocks)
        return p.reshape(local, shape), p.broadcast(places, (before, own))

    def _reshaped(self, split: Split, shape: Shape, new_shape: Shape) -> Split | None:
        """What cuts the same elements alike in another shape: as many must come before each row's run."""
        rows, before = self._shares[split.data_set].rows, math.prod(shape[: split.axis]) * split.blocks
        found = []
        for axis, size in enumerate(new_shape):
            outer = math.prod(new_shape[:axis])
            blocks = 1 if outer == before else before // outer if outer and before % outer == 0 else 0
            if blocks and size % (blocks * rows) == 0:
                found.append(Split(axis, split.data_set, blocks))
        return min(found, key=lambda each: each.blocks, default=None)

    def _reshape(self, node: Node) -> tuple[Any, Node]:
        (x,), split = node.inputs, self.placements[node.inputs[0]]
        if isinstance(split, Split) and (placement := self._reshaped(split, x.shape, node.shape)):
            return placement, p.reshape(self.get(x), self.local_shape(node.shape, placement))
        return self._ordinary(node)

    def _split_work(self, node: Node, way: Way, like: Split, depth: int = 0) -> tuple[Placement, Node]:
        placement: Placement = PARTIAL if way[0] is None else like._replace(axis=way[0])
        pairs = zip(node.inputs, way[1], strict=True)
        inputs = tuple(self.get(x, WHOLE if axis is None else like._replace(axis=axis), depth) for x, axis in pairs)
        return placement, Node(node.op, inputs, node.setting, self.local_shape(node.shape, placement), node.dtype)

    def visit(self, node: Node) -> None:
        self.settle(node, *_SPECIAL.get(node.op, _Partition._ordinary)(self, node))

    def _ordinary(self, node: Node) -> tuple[Any, Node]:
        placements = [self.placements[x] for x in node.inputs]
        for at, split in enumerate(placements):
            for way in ways_of(node) if isinstance(split, Split) else ():
                if way[1][at] == split.axis and not (way[0] is None and node.dtype == BOOL):
                    return self._split_work(node, way, split)
        linear = linear_inputs(node)
        if any(placements[at] == PARTIAL and node.inputs[at].size >= node.size for at in linear) or (
            node.op != "map" and linear and PARTIAL in placements
        ):
            wanted = (PARTIAL if at in linear else WHOLE for at in range(len(node.inputs)))
            return PARTIAL, node.with_inputs(tuple(map(self.get, node.inputs, wanted, strict=True)))
        return WHOLE, node.with_inputs(tuple(self.get(x, WHOLE) for x in node.inputs))

    def _input(self, node: Node) -> tuple[Any, Node]:
        kind = node.setting[0]
        placement = Split(0, node.setting[1]) if kind == place.DATA else PARTIAL if kind == place.PARTIAL else WHOLE
        return placement, p.leaf(node.setting, self.local_shape(node.shape, placement), node.dtype)

    def _by_rows(self, node: Node) -> tuple[Any, Node]:
        return Split(0, node.setting), self.get(node.inputs[0], Split(0, node.setting))

    def _result(self, node: Node) -> tuple[Any, Node]:
        placement = self.placements[node.inputs[0]][node.setting]
        shape = self.local_shape(node.shape, placement) if node.dtype != object else ()
        return placement, p.result(self.get(node.inputs[0]), node.setting, shape, node.dtype)

    def _first_axes(self, arrays: Sequence[Node]) -> Placement:
        splits = (self.placements[x] for x in arrays)
        return next(
            (split for split in splits if isinstance(split, Split) and (split.axis, split.blocks) == (0, 1)), WHOLE
        )

    def _window_max(self, node: Node) -> tuple[Any, Node]:
        placement = self._first_axes(node.inputs)
        return (placement, placement), node.with_inputs((self.get(node.inputs[0], placement),))

    def _call(self, node: Node) -> tuple[Any, Node]:
        call, arrays = node.setting, node.inputs[1 : 1 + node.setting.arrays]
        placement = WHOLE if call.mixes_rows else self._first_axes(arrays)
        if isinstance(placement, Split):
            length = arrays[0].shape[0]
            call = call._replace(share=(placement.data_set, length, length // self._shares[placement.data_set].rows))
        inputs = self.get(node.inputs[0]), *(self.get(x, placement) for x in arrays)
        return (placement,) * (len(call.results) + 1), Node("call", inputs, call, (), BOOL)

    def _call_backward(self, node: Node) -> tuple[Any, Node]:
        placement, (call, wanted) = self.placements[node.inputs[0]], node.setting
        of_parameters = (WHOLE if placement == WHOLE else PARTIAL,) * (len(wanted) - call.arrays)
        local = node.with_inputs(tuple(self.get(x, placement) for x in node.inputs))
        return (placement,) * call.arrays + of_parameters, local

    def _scan(self, node: Node) -> tuple[Any, Node]:
        """A carry is placed as the body leaves it, which may take a few rounds to settle."""
        loop, body = node.setting, node.setting.body
        placements = (WHOLE if self.placements[x] == PARTIAL else self.placements[x] for x in node.inputs)
        carries, sequences, invariants = loop.parts(list(placements))
        sequences = [WHOLE if isinstance(each, Split) and each.axis == 0 else each for each in sequences]
        for rounds_left in reversed(range(loop.carries + 2)):
            inner = _through(body, (*carries, *(_moved(each, -1) for each in sequences), *invariants), self._shares)
            left = [inner.placements[result] for result in body.results[: loop.carries]]
            settled = [new if old == WHOLE else old for old, new in zip(carries, left, strict=True)]
            if settled == carries or not rounds_left:
                break
            carries = settled
        wanted = (*carries, *(inner.placements[result] for result in body.results[loop.carries :]))
        results = tuple(map(inner.get, body.results, wanted, strict=True))
        local = loop._replace(body=Subgraph(tuple(map(inner.get, body.arguments)), results))
        inputs = tuple(map(self.get, node.inputs, (*carries, *sequences, *invariants), strict=True))
        return (*carries, *(_moved(each, 1) for each in wanted[loop.carries :])), Node("scan", inputs, local, (), BOOL)


def _through(body: Subgraph, placements: Sequence[Placement], shares: Sequence[Share]) -> _Partition:
    inner = _Partition(shares)
    for argument, placement in zip(body.arguments, placements, strict=True):
        shape = inner.local_shape(argument.shape, placement)
        inner.settle(argument, placement, p.argument(argument.setting, shape, argument.dtype))
    for node in ordered(body.results):
        if node.op != "argument":
            inner.visit(node)
    return inner


def body_for_share(body: Subgraph, are_split: Sequence[bool], share: Share) -> Subgraph:
    """For results whose first axis follows the rows, as that of some arguments does."""
    inner = _through(body, [Split(0) if is_split else WHOLE for is_split in are_split], [share])
    return Subgraph(tuple(map(inner.get, body.arguments)), tuple(inner.get(x, Split(0)) for x in body.results))


def _moved(placement: Placement, by: int) -> Placement:
    return placement._replace(axis=placement.axis + by) if isinstance(placement, Split) else placement


_SPECIAL = {
    "input": _Partition._input,
    "by_rows": _Partition._by_rows,
    "reshape": _Partition._reshape,
    "result": _Partition._result,
    "window_max": _Partition._window_max,
    "call": _Partition._call,
    "call_backward": _Partition._call_backward,
    "scan": _Partition._scan,
}


def partitioned(outputs: Sequence[Node], wanted: Sequence[Placement | None], shares: Sequence[Share]) -> list[Node]:
    """This rank's part of each output, placed as `wanted`, or for None as it comes."""
    partition, requests = _Partition(shares), list(zip(outputs, wanted, strict=True))
    by_output: dict[Node, list[Placement | None]] = {}
    for output, placement in requests:
        by_output.setdefault(output, []).append(placement)
    for node in ordered(outputs):
        partition.visit(node)
        for placement in by_output.get(node, ()):  # at once, so that each output keeps its place in the order
            partition.get(node, placement)
    return [partition.get(*request) for request in requests]


def mixes_rows(outputs: Sequence[Node]) -> bool:
    """Whether a partitioned graph needs other ranks."""
    return any(
        node.op == "sum_over_ranks" or (node.op == "scan" and mixes_rows(node.setting.body.results))
        for node in ordered(outputs)
    )
