"""The same numbers in awkward places in memory."""

import numpy as np


def scattered(array, rng):
    """A copy that is contiguous, or has its axes in another order, reversed, stepped or cut from a larger array."""
    array = np.array(array)
    if array.ndim == 0 or rng.random() < 0.5:
        return array
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    steps = rng.choice([1, 1, 1, -1, 2], array.ndim)
    sizes = np.array(array.shape)[order]
    space = np.full(sizes * abs(steps) + rng.integers(2, size=array.ndim), 99).astype(array.dtype)
    view = space[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, sizes))]
    view = view.transpose(np.argsort(order))
    view[...] = array
    return view
