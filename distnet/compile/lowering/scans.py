"""A scan, as one recording of its body that the tape repeats."""

import numpy as np

from ...kernels.fetching import announce
from ...kernels.runtime.tape import empty, repeated
from ...tensor.graph import Node
from .formulas import copied, copy
from .machine import Machine, lowers
from .products import packed_factors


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
    turn, direction = (-1, -1) if loop.is_reversed else (0, 1)
    items = [(x[turn, ...], direction * x.strides[0]) for x in (*moving, *stacks)]
    views = [item for item, _ in items]
    panels = packed_factors(loop.body, dict(enumerate(invariants, loop.carries + loop.sequences)))
    with repeated(loop.turns, [pair for pair in items if pair[1]]):
        coming = announce(items[: len(moving)], loop.turns)
        body = Machine(machine.inputs, machine.hooks, [*carries, *views[: len(moving)], *invariants], panels, coming)
        body.run(loop.body.results, [*(None,) * loop.carries, *views[len(moving) :]])
        pairs = [(old, new) for old, new in zip(carries, body.results, strict=False) if new is not old]
        # One carry may become another, so those that are still to be read are set aside first.
        pairs = [(old, copied(new) if any(np.may_share_memory(new, x) for x in carries) else new) for old, new in pairs]
        for old, new in pairs:
            copy(old, new)
    return carries + stacks
