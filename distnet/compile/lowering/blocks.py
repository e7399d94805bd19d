"""A region of `compile.blocks`, as one recording for each size of block."""

import numpy as np

from ...kernels.fetching import announce
from ...kernels.runtime.tape import empty, repeated, spread_out, threads_at_hand
from ...tensor.graph import Node
from .formulas import copied
from .machine import Machine, contiguous, lowers
from .products import packed_factors


@lowers("blocks")
def _blocks(machine: Machine, node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    bodies, runs = node.setting
    results = [empty(x.shape, x.dtype) for _, x in sorted(machine.wanted_results[node].items())]
    cut, remaining = len(runs) - len(results), list[np.ndarray]()

    def apart(x: np.ndarray) -> np.ndarray:
        """Whatever lies within a block moves with it, so nothing else may."""
        return copied(x) if any(np.may_share_memory(x, other) for other in remaining) else x

    for x, count in zip((*arrays[:cut], *results), runs, strict=True):
        remaining.append(apart(contiguous(x)).reshape(count, -1))
    whole = [apart(x) for x in arrays[cut:]]
    is_reused = sum(count for _, count in bodies) > threads_at_hand()  # else each thread packs for its one block
    panels = packed_factors(bodies[0][0], dict(enumerate(whole, cut))) if is_reused else {}
    for body, count in bodies:
        views, moving = [], []
        for place, like in enumerate((*body.arguments[:cut], *body.results)):
            length = like.size // runs[place]
            views.append(remaining[place][:, :length].reshape(like.shape, copy=False))
            moving.append((views[-1], length * like.dtype.itemsize))
            remaining[place] = remaining[place][:, count * length :]
        # Where most threads would get no block, they share each kernel instead, which gives the same bits.
        with (spread_out if 2 * count >= threads_at_hand() else repeated)(count, moving):
            arguments, coming = [*views[:cut], *whole], announce(moving[:cut], count)
            Machine(machine.inputs, machine.hooks, arguments, panels, coming).run(body.results, views[cut:])
    return results
