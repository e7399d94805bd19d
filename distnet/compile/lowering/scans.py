"""A scan, as one recording of its body that the tape repeats."""

import numpy as np

from ...kernels.product import packed
from ...kernels.runtime.tape import empty, repeated
from ...tensor.graph import Node, ordered
from ..methods import DENSE
from .formulas import copy
from .machine import Machine, lowers


def _copied(x: np.ndarray) -> np.ndarray:
    return copy(empty(x.shape, x.dtype), x)


@lowers("scan")
def _scan(machine: Machine, node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    loop = node.setting
    first, sequences, invariants = loop.parts(arrays)
    carries = [_copied(x) for x in first]
    stacks = [empty((loop.turns, *item.shape), item.dtype) for item in loop.body.results[loop.carries :]]
    if not loop.turns:
        return carries + stacks
    # Whatever lies within a turn's item moves with it, so nothing else may, such as an outer scan's item.
    moving: list[np.ndarray] = []
    for x in sequences:
        is_alone = not any(np.may_share_memory(x, other) for other in (*moving, *invariants))
        moving.append(x if is_alone and machine.arguments is None else _copied(x))
    turn, direction = (-1, -1) if loop.is_reversed else (0, 1)
    items = [(x[turn, ...], direction * x.strides[0]) for x in (*moving, *stacks)]
    views = [item for item, _ in items]
    products = (x for x in ordered(loop.body.results) if x.op == "matmul" and x.setting.name == DENSE)
    factors = {x.inputs[1].setting for x in products if x.inputs[1].op == "argument" and x.inputs[1].ndim == 2}
    panels = {
        at: packed(arrays[at]) for at in sorted(factors) if at >= loop.carries + loop.sequences and arrays[at].size
    }
    with repeated(loop.turns, [pair for pair in items if pair[1]]):
        body = Machine(machine.inputs, machine.hooks, [*carries, *views[: len(moving)], *invariants])
        body.packed = panels
        for _ in body.lower(loop.body.results, [*(None,) * loop.carries, *views[len(moving) :]]):
            pass
        pairs = [(old, new) for old, new in zip(carries, body.results, strict=False) if new is not old]
        # One carry may become another, so those that are still to be read are set aside first.
        pairs = [
            (old, _copied(new) if any(np.may_share_memory(new, x) for x in carries) else new) for old, new in pairs
        ]
        for old, new in pairs:
            copy(old, new)
    return carries + stacks
