"""A scan, as one recording of its body that the tape repeats."""

from collections.abc import Sequence

import numpy as np

from ...kernels.fetching import announce
from ...kernels.panels import SPLIT_DEPTH
from ...kernels.runtime.tape import empty, repeated, spread_out, threads_at_hand
from ...tensor.graph import Node, Subgraph, ordered
from ...tensor.loops import Loop
from ..cuts import VIEWS
from ..fuse import is_fusable
from ..rows import Share, body_for_share
from .formulas import copied, copy
from .machine import Machine, lowers
from .products import packed_factors

_FEWEST_ROWS, _LEAST_ELEMENTS = 4, 1 << 17  # of a thread's share: its rows, and its values in all turns
_KEEP_TO_THEIR_ROWS = ("argument", "literal", "table", "matmul", "concatenate", "replace", *VIEWS)


def _for_each_thread(loop: Loop, threads: int) -> tuple[int, Subgraph, list[bool]] | None:
    """If the rows are independent: a number of equal shares, the body for one, and which arguments it has a part of.

    Threads then meet once, and not after each kernel of each turn.
    """
    body, lengths = loop.body, {x.shape[:1] for x in loop.body.results}
    if threads == 1 or len(lengths) != 1 or not (rows := sum(lengths.pop())):
        return None
    elements = loop.turns * sum(x.size for x in ordered(body.results) if x.inputs)
    most = min(threads, rows // _FEWEST_ROWS, elements // _LEAST_ELEMENTS)
    if (count := max((count for count in range(1, most + 1) if rows % count == 0), default=1)) <= threads // 2:
        return None
    are_split = [at < loop.carries + loop.sequences and x.shape[:1] == (rows,) for at, x in enumerate(body.arguments)]
    if not _is_made_of_kernels(body):
        return None
    own = body_for_share(body, are_split, Share(rows, rows // count))
    return (count, own, are_split) if _is_made_of_kernels(own) else None


def _is_made_of_kernels(body: Subgraph) -> bool:
    """And of none whose order of summing depends on the number of rows, since threads must change no bit."""
    nodes = ordered(body.results)
    is_deep = any(x.op == "matmul" and x.inputs[0].shape[-1] > SPLIT_DEPTH for x in nodes)
    return not is_deep and all(x.op in _KEEP_TO_THEIR_ROWS or (x.op == "map" and is_fusable(x)) for x in nodes)


def _turns(machine: Machine, loop: Loop, arrays: Sequence[np.ndarray], stacks: Sequence[np.ndarray]) -> None:
    """The carries, among `arrays`, change in place."""
    carries, sequences, invariants = loop.parts(arrays)
    turn, direction = (-1, -1) if loop.is_reversed else (0, 1)
    items = [(x[turn, ...], direction * x.strides[0]) for x in (*sequences, *stacks)]
    views, count = [item for item, _ in items], len(sequences)
    panels = packed_factors(loop.body, dict(enumerate(invariants, loop.carries + count)))
    with repeated(loop.turns, [pair for pair in items if pair[1]]):
        arguments, coming = [*carries, *views[:count], *invariants], announce(items[:count], loop.turns)
        body = Machine(machine.inputs, machine.hooks, arguments, panels, coming)
        body.run(loop.body.results, [*(None,) * loop.carries, *views[count:]])
        pairs = [(old, new) for old, new in zip(carries, body.results, strict=False) if new is not old]
        # One carry may become another, so those that are still to be read are set aside first.
        pairs = [(old, copied(new) if any(np.may_share_memory(new, x) for x in carries) else new) for old, new in pairs]
        for old, new in pairs:
            copy(old, new)


@lowers("scan")
def _scan(machine: Machine, node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    loop = node.setting
    first, sequences, invariants = loop.parts(arrays)
    carries = [copied(x) for x in first]
    stacks = [empty((loop.turns, *item.shape), item.dtype) for item in loop.body.results[loop.carries :]]
    if not loop.turns:
        return carries + stacks
    # Whatever lies within a turn's item moves with it, so nothing else may, such as an outer scan's item.
    moving: list[np.ndarray] = []
    for x in sequences:
        is_alone = not any(np.may_share_memory(x, other) for other in (*moving, *invariants))
        moving.append(x if is_alone and machine.arguments is None else copied(x))
    if not (shares := _for_each_thread(loop, threads_at_hand())):
        _turns(machine, loop, [*carries, *moving, *invariants], stacks)
        return carries + stacks
    count, body, are_split = shares
    own, parts, strides = body.results[0].shape[0], [], []
    for at, (x, is_split) in enumerate(
        zip((*carries, *moving, *invariants, *stacks), are_split + [True] * len(stacks), strict=True)
    ):
        axis = int(at >= loop.carries)
        parts.append(x[(*(slice(None),) * axis, slice(own))] if is_split else x)
        strides += [(parts[-1], own * x.strides[axis])] if is_split else []
    with spread_out(count, strides):
        _turns(machine, loop._replace(body=body), parts[: len(arrays)], parts[len(arrays) :])
    return carries + stacks
