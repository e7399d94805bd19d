"""One graph for any row count, from the graphs for several. A `Formula` stands for each number in which they differ."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...tensor.graph import BOOL, INT, Node, Subgraph, ordered
from .constants import Held, computed
from .formulas import Formula, Size, formula_for

type Twins = tuple[Node, ...]  # the same step, in the graph for each row count


class Span(NamedTuple):
    """What stands for a `range`."""

    start: Size
    length: Size
    step: int


class UnfitError(Exception):
    """No one graph serves every row count. `nodes` are where that shows."""

    def __init__(self, reason: str, nodes: Sequence[Node] = ()) -> None:
        super().__init__(reason)
        self.nodes = list(nodes)


_OTHER_STEPS = "this code takes other steps for another number of rows"


def _same[Item](items: Sequence[Item]) -> Item:
    if any(item != items[0] for item in items):
        raise UnfitError(_OTHER_STEPS)
    return items[0]


class _Fit:
    def __init__(self, counts: Sequence[int]) -> None:
        self._counts, self._merged = tuple(counts), dict[Twins, Node]()

    def number(self, values: Sequence[Any], dtype: np.dtype = INT) -> Any:
        if len(set(map(repr, values))) == 1:
            return values[0]
        if dtype == BOOL or not (formula := formula_for(self._counts, tuple(values), dtype)):
            raise UnfitError("a size or a number here follows the number of rows by no formula that distnet knows")
        return formula

    def _span(self, ranges: Sequence[range | None], sizes: Sequence[int]) -> Span | None:
        if all(each is None for each in ranges):
            return None
        whole = [range(size) if each is None else each or range(0) for each, size in zip(ranges, sizes, strict=True)]
        steps = [each.step if len(each) > 1 else 1 for each in whole]
        return Span(self.number([each.start for each in whole]), self.number(list(map(len, whole))), _same(steps))

    def _setting(self, twins: Twins) -> Any:
        first, settings = twins[0], [node.setting for node in twins]
        match first.op:
            case "literal":
                return self.number(settings, first.dtype)
            case "table":  # only `iota` is left, and its shape says all
                return None
            case "checked":  # its message may hold a size
                return first.setting
            case "select" | "replace":
                sizes = zip(*(node.inputs[0].shape for node in twins), strict=True)
                return tuple(map(self._span, zip(*settings, strict=True), sizes, strict=True))
            case "scan":
                _same([(loop.carries, loop.sequences, loop.is_reversed) for loop in settings])
                body = Subgraph(*(self.graph([getattr(x.body, part) for x in settings]) for part in _BODY))
                return first.setting._replace(body=body, turns=self.number([loop.turns for loop in settings]))
        return _same(settings)

    def _node(self, twins: Twins, sources: Sequence[Twins]) -> Node:
        first = twins[0]
        if isinstance(first.setting, Held) and any(node.setting != first.setting for node in twins):
            if not (parts := computed([node.setting.values for node in twins])):
                raise UnfitError("an array here follows the number of rows by no formula that distnet knows")
            return self.graph([[part] for part in parts])[0]
        shape = tuple(map(self.number, zip(*(node.shape for node in twins), strict=True)))
        return Node(first.op, tuple(self._merged[each] for each in sources), self._setting(twins), shape, first.dtype)

    def graph(self, graphs: Sequence[Sequence[Node]]) -> tuple[Node, ...]:
        """It walks back from the outputs, so values that are one by chance in some graph stay apart."""
        _same(list(map(len, graphs)))
        outputs = list(zip(*graphs, strict=True))
        sources: dict[Twins, list[Twins]] = {}
        pending = list(outputs)
        twins: Twins = ()
        try:
            while pending:
                if (twins := pending.pop()) not in sources and twins not in self._merged:
                    _same([(x.op, x.dtype, x.ndim, len(x.inputs), isinstance(x.setting, Held)) for x in twins])
                    sources[twins] = list(zip(*(node.inputs for node in twins), strict=True))
                    pending += sources[twins]
            for twins in sorted(sources, key=lambda each: each[0].serial):
                self._merged[twins] = self._node(twins, sources[twins])
        except UnfitError as error:
            error.nodes += twins
            raise
        return tuple(self._merged[each] for each in outputs)


_BODY = ("arguments", "results")


def fitted(graphs: dict[int, list[Node]]) -> list[Node]:
    """`graphs` has the outputs for each row count."""
    return list(_Fit(list(graphs)).graph(list(graphs.values())))


def at_rows(outputs: Sequence[Node], rows: int) -> list[Node]:
    """A fitted graph for one row count. It raises `ValueError` if its sizes make no sense there."""

    def size(each: Size) -> int:
        if not 0 <= (found := np.rint(each(rows)) if isinstance(each, Formula) else each) < np.inf:
            raise ValueError(f"a size of {found}")
        return int(found)

    def indices(span: Span | None, whole: int) -> range | None:
        if span is None:
            return None
        found = range(start := size(span.start), start + size(span.length) * span.step, span.step)
        if found and not (found[0] in range(whole) and found[-1] in range(whole)):
            raise ValueError(f"{found} of {whole}")
        return found

    new: dict[Node, Node] = {}
    for node in ordered(outputs):
        inputs, shape, setting = tuple(new[x] for x in node.inputs), tuple(map(size, node.shape)), node.setting
        if isinstance(setting, Formula):
            setting = float(node.dtype.type(setting(rows))) if node.is_float else np.rint(setting(rows)).item()
        elif node.op == "table":
            setting = np.arange, *shape
        elif node.op in ("select", "replace"):
            setting = tuple(map(indices, setting, inputs[0].shape, strict=True))
        elif node.op == "scan":
            body, count = at_rows([*setting.body.arguments, *setting.body.results], rows), len(inputs)
            setting = setting._replace(
                body=Subgraph(tuple(body[:count]), tuple(body[count:])), turns=size(setting.turns)
            )
        new[node] = Node(node.op, inputs, setting, shape, node.dtype)
    return [new[node] for node in outputs]
