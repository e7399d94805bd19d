"""Reverse-mode differentiation. Each rule is written in primitives, so it can be differentiated in turn."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import loops, opaque, windows
from . import primitives as p
from .accumulation import add_up
from .errors import refusal
from .graph import Node, ordered, rewritten
from .maps import MAPS, chain
from .routines import ROUTINES

type Gradients = Sequence[Node | None]


def _map(g: Node, y: Node, place: int) -> Node | None:
    rules = MAPS[y.setting].rules
    rule = rules[place] if rules else None
    return rule and p.sum_to(p.broadcast(rule(g, y, *y.inputs), y.shape), y.inputs[place].shape)


def _product_of_others(x: Node, axes: Sequence[int]) -> Node:
    """By halving, and with no division, so that it holds at zeros and in every order."""
    for at, axis in enumerate(axes):
        if (size := x.shape[axis]) > 1:
            halves = [p.select(x, p.along(axis, each, x.ndim)) for each in (range(size // 2), range(size // 2, size))]
            totals = [p.reduce("prod", half, axes[at:]) for half in halves]
            others = zip(halves, reversed(totals), strict=True)
            return p.concatenate([p.multiply(_product_of_others(h, axes[at:]), rest) for h, rest in others], axis)
    return p.full(x.shape, 1, x.dtype)


def _reduce(g: Node, y: Node, _place: int) -> Node:
    (kind, axes), (x,) = y.setting, y.inputs
    if kind == "sum":
        return p.broadcast(g, x.shape)
    if kind == "prod":
        return chain(g, _product_of_others(x, axes))
    wins = p.apply("equal", x, y)  # equal winners share the gradient
    return p.where(wins, p.divide(g, p.reduce("sum", p.cast(wins, x.dtype), axes)), 0)


def _matmul(g: Node, y: Node, place: int) -> Node:
    left, right = y.inputs
    if place == 0:
        return p.matmul(g, p.swap_last_axes(right))
    if right.ndim == 2:
        left, g = windows.as_matrix(left), windows.as_matrix(g)
    return p.matmul(p.swap_last_axes(left), g)


def _replace(g: Node, y: Node, place: int) -> Node:
    return p.select(g, y.setting) if place else p.replace(g, p.zeros_like(y.inputs[1]), y.setting)


def _concatenate(g: Node, y: Node, _wanted: Sequence[bool]) -> Gradients:
    edges = itertools.accumulate((part.shape[y.setting] for part in y.inputs), initial=0)
    return [p.select(g, p.along(y.setting, range(*pair), y.ndim)) for pair in itertools.pairwise(edges)]


def _backwards(x: Node) -> Node:
    return p.select(x, p.along(1, range(x.shape[1] - 1, -1, -1), 3))


def _convolve(g: Node, y: Node, place: int) -> Node:
    x, weight = y.inputs
    if place:
        return windows.convolve_to_weight(x, g, *y.setting)
    return windows.convolve_to_input(g, weight, *y.setting, x.shape)  # type: ignore[call-arg]


def _convolve_to_input(g: Node, y: Node, place: int) -> Node:
    gradient, weight = y.inputs
    return windows.convolve_to_weight(g, gradient, *y.setting) if place else windows.convolve(g, weight, *y.setting)


def _convolve_to_weight(g: Node, y: Node, place: int) -> Node:
    x, gradient = y.inputs
    if place:
        return windows.convolve(x, g, *y.setting)
    return windows.convolve_to_input(gradient, g, *y.setting, x.shape)  # type: ignore[call-arg]


def _spread(g: Node, y: Node, _place: int) -> Node:
    return windows.at_winners(g, y.inputs[1], y.setting[0]) if len(y.inputs) > 1 else windows.window_sum(g, *y.setting)


# (the result's gradient, the result, the place of an input) -> that input's gradient
RULES: dict[str, Callable[[Node, Node, int], Node | None]] = {
    "map": _map,
    "reduce": _reduce,
    "matmul": _matmul,
    "reshape": lambda g, y, _: p.reshape(g, y.inputs[0].shape),
    "transpose": lambda g, y, _: p.transpose(g, np.argsort(y.setting).tolist()),
    "broadcast": lambda g, y, _: p.sum_to(g, y.inputs[0].shape),
    "select": lambda g, y, _: p.replace(p.zeros_like(y.inputs[0]), g, y.setting),
    "replace": _replace,
    "gather": lambda g, y, _: p.scatter_add(g, y.inputs[1], y.inputs[0].shape[1]),
    "scatter_add": lambda g, y, _: p.gather(g, y.inputs[1]),
    "cumulate": lambda g, y, _: _backwards(p.cumulate(_backwards(g))),
    "checked": lambda g, y, _: g,
    "by_rows": lambda g, y, _: p.by_rows(g, y.setting),
    "convolve": _convolve,
    "convolve_to_input": _convolve_to_input,
    "convolve_to_weight": _convolve_to_weight,
    "window_sum": lambda g, y, _: windows.spread(g, *y.setting, y.inputs[0].shape),  # type: ignore[call-arg]
    "spread": _spread,
}


def _window_max(gs: dict[int, Node], y: Node, _wanted: Sequence[bool]) -> Gradients:
    return [windows.spread(gs[0], y.setting, 1.0, y.inputs[0].shape, windows.winners_of(y))]


def _routine(g: Node, y: Node, wanted: Sequence[bool]) -> Gradients:
    rule = ROUTINES[y.setting[0]].rule
    return rule(g, y, *y.inputs) if rule else [None] * len(wanted)


def _factors(gradient: Node) -> list[tuple[Node, Node]] | None:
    """The operands, if a matrix is a sum of products."""
    if gradient.is_map("add") and all(x.shape == gradient.shape for x in gradient.inputs):
        first, second = map(_factors, gradient.inputs)
        return first + second if first and second else None
    if gradient.op != "matmul" or gradient.ndim != 2:
        return None
    left, right = gradient.inputs
    return [(p.swap_last_axes(left) if left.op != "transpose" else left.inputs[0], right)]


def _scan(gs: dict[int, Node], y: Node, wanted: Sequence[bool]) -> Gradients:
    """A scan the other way, which repeats each turn from what was kept of it.

    A weight's gradient is one product of two stacks afterwards, and not a small one in each turn.
    """
    loop, results = y.setting, loops.results_of(y)
    (_, sequences, invariants), (carry_places, item_places, fixed_places) = map(
        loop.parts, (y.inputs, range(len(y.inputs)))
    )
    carried = [place for place in carry_places if y.inputs[place].is_float]
    stacked, summed = ([place for place in places if wanted[place]] for places in (item_places, fixed_places))
    seeded, edge = [place for place in gs if place >= loop.carries], loop.carries + loop.sequences
    first_kept = len(results) - loop.kept
    dear = range(first_kept + loop.carries, len(results))
    read = [*results[first_kept : dear.start], *sequences, *(results[at] for at in dear), *(gs[at] for at in seeded)]
    products: list[int] = []  # for each product, the place of the input whose gradient it adds to
    stacks_of: list[Node | int] = []  # for each stacked value, its stack if that exists, or else its place

    def step(held: Sequence[Node], items: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        # Each is made anew, since one value may be given in two places.
        given = [p.apply("identity", node) for node in (*items[:edge], *invariants)]
        outputs = loop.body.inlined(given)
        seeds = [*held[: len(carried)], *items[edge + len(dear) :]]
        sources = [given[place] for place in (*carried, *summed, *stacked)]
        found = gradients([outputs[place] for place in (*carried, *seeded)], seeds, sources)
        known = dict(zip((*given[:edge], *(outputs[at] for at in dear)), items, strict=False))
        found = rewritten(found, Node.with_inputs, known, after=items[-1].serial)
        sums, values = [], found[len(held) :]
        for place, total, part in zip(summed, held[len(carried) :], found[len(carried) :], strict=False):
            pairs = _factors(part) or []
            is_small = sum(x.size for pair in pairs for x in pair) <= 4 * sum(item.size for item in items)
            sums.append(total if pairs and is_small else p.add(total, part))
            for pair in pairs if is_small else ():
                products.append(place)
                values += pair
        existing = dict(zip(items, read, strict=True))
        new = {value: place for place, value in enumerate(dict.fromkeys(x for x in values if x not in existing))}
        stacks_of.extend(existing[value] if value in existing else new[value] for value in values)
        return [*found[: len(carried)], *sums], list(new)

    first = [gs.get(place) or p.zeros_like(results[place]) for place in carried]
    first += [p.zeros_like(y.inputs[place]) for place in summed]
    last, new_stacks = loops.scan(step, first, read, not loop.is_reversed)
    stacks = [new_stacks[each] if isinstance(each, int) else each for each in stacks_of]
    by_place = dict(zip((*carried, *summed, *stacked), (*last, *stacks), strict=False))
    for place, (left, right) in zip(products, itertools.batched(stacks[len(stacked) :], 2, strict=True), strict=True):
        total = p.sum_to(p.matmul(p.swap_last_axes(left), right), y.inputs[place].shape)
        by_place[place] = p.add(by_place[place], total)
    return [by_place.get(place) for place in range(len(wanted))]


def _call(gs: dict[int, Node], y: Node, wanted: Sequence[bool]) -> Gradients:
    filled = [gs.get(place) or p.zeros_like(result) for place, result in enumerate(opaque.results_of(y))]
    return [None, *opaque.call_backward(y, filled, wanted[1:])]


def _call_backward(_gs: dict[int, Node], y: Node, _wanted: Sequence[bool]) -> Gradients:
    raise refusal(
        f"{y.setting.call.name} brings its own gradient, which cannot be differentiated again; "
        "write it as compute(x), or wrap its dn.derivative in dn.stop_gradient"
    )


# (the gradient or, by place, those of several results; the node; which inputs are wanted) -> all inputs' gradients
JOINT_RULES: dict[str, Callable[[Any, Node, Sequence[bool]], Gradients]] = {
    "concatenate": _concatenate,
    "routine": _routine,
    "window_max": _window_max,
    "scan": _scan,
    "call": _call,
    "call_backward": _call_backward,
}
_HAVE_RESULTS = ("window_max", "scan", "call", "call_backward")


def gradients(
    outputs: Sequence[Node],
    seeds: Sequence[Node],
    sources: Sequence[Node],
    on_rule: Callable[[Node], None] | None = None,
) -> list[Node]:
    """The gradient of the sum of `outputs * seeds` by each source. `on_rule` hears of each node before its rule."""
    first = min((source.serial for source in sources), default=math.inf)
    nodes, active = ordered(outputs, after=first - 1), set(sources)  # type: ignore[arg-type]
    for node in nodes:
        carries_slope = node.is_float or node.op in _HAVE_RESULTS or node.dtype == object
        if carries_slope and not active.isdisjoint(node.inputs) and not node.is_map("stop_gradient"):
            active.add(node)
    terms: dict[Node, list[Node]] = defaultdict(list)
    of_results: dict[Node, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for output, seed in zip(outputs, seeds, strict=True):
        if output in active:
            terms[output].append(seed)
    found: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in terms and node not in of_results:
            continue
        if on_rule:
            on_rule(node)
        wanted = [source in active for source in node.inputs]
        if node in of_results:
            gradient: Any = {place: add_up(each) for place, each in of_results[node].items()}
        else:
            gradient = found[node] = add_up(terms[node])
        if not any(wanted) or node.is_map("stop_gradient"):
            continue
        if node.op == "result":
            of_results[node.inputs[0]][node.setting].append(gradient)
            continue
        if node.op in JOINT_RULES:
            parts = JOINT_RULES[node.op](gradient, node, wanted)
        else:  # last first: a weight's gradient can then be on its way while the input's is computed
            places = reversed(range(len(wanted)))
            parts = [RULES[node.op](gradient, node, place) if wanted[place] else None for place in places][::-1]
        for source, part, is_wanted in zip(node.inputs, parts, wanted, strict=True):
            if part and is_wanted:
                terms[source].append(part)
    return [found.get(source) or p.zeros_like(source) for source in sources]
