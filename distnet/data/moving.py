"""Find where a transform moves the targets, so that their weights can follow.

The transform is run again with the same random numbers, on targets that are made to be recognised.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

Run = Callable[[np.ndarray], tuple[bool, np.ndarray]]  # targets -> whether the inputs came out as before, and targets


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"the targets have masks or pixel weights, which cannot follow this transform: {reason}. "
        "Write transform(x, y, weights, random), and return (x, y, weights) with all three moved alike"
    )


def moved_weights(run: Run, y: np.ndarray, weights: np.ndarray, result: np.ndarray) -> np.ndarray:
    """The weights of `result`, which the transform made of `y`. `weights` has as many axes as `y`."""
    with np.errstate(all="ignore"):
        origins = _origins(run, y, result)
        if origins is None:
            return _by_levels(run, y, np.broadcast_to(weights, y.shape), result)
    if np.array_equal(origins, np.arange(y.size).reshape(y.shape)):
        return weights
    return np.broadcast_to(weights, y.shape).reshape(-1)[origins]


def _origins(run: Run, y: np.ndarray, result: np.ndarray) -> np.ndarray | None:
    """The place in `y` of each target, if the transform only moves them. One run settles that usual case."""
    first = 1 << 12  # above the constants that people pad with
    with suppress(LookupError, ArithmeticError, ValueError, TypeError, AssertionError):  # it may take only real labels
        numbers = np.arange(first, first + y.size, dtype=np.float64 if y.dtype.kind == "f" else np.int64)
        is_repeated, found = run(numbers.reshape(y.shape))
        origins = found.astype(np.int64) - first
        is_exact = found.dtype.itemsize == 8 or first + y.size <= 1 << 24
        if is_exact and found.shape == result.shape and (origins + first == found).all():
            is_still = np.array_equal(origins, np.arange(y.size).reshape(y.shape))
            if (is_repeated or is_still) and origins.min() >= 0 and origins.max() < y.size:
                moved = y.reshape(-1)[origins].astype(result.dtype)
                return origins if np.array_equal(moved, result, equal_nan=True) else None
    return None


def _by_levels(run: Run, y: np.ndarray, weights: np.ndarray, result: np.ndarray) -> np.ndarray:
    """For transforms that also change values: send the weights through as patterns of 0 and 1, a bit at a time."""

    def probe(pattern: np.ndarray | bool) -> np.ndarray:
        is_repeated, found = run(np.broadcast_to(pattern, y.shape).astype(y.dtype))
        if not is_repeated or found.shape != result.shape:
            raise _refusal("what it does depends on the targets, or on other random numbers than those of `random`")
        return found

    def alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        same = np.isclose(first, second, 0, 0, equal_nan=True)
        return same.all(tuple(range(y.ndim, same.ndim)))  # a label may have become one-hot

    zeros, ones = probe(False), probe(True)
    is_made_up = alike(zeros, ones)  # such as padding
    # Padding has weight 0, but for rows of one weight: those may as well come with no pixel weights at all.
    firsts = weights.reshape(len(y), -1)[:, :1]
    is_even = (weights.reshape(len(y), -1) == firsts).all(1)
    is_lost = is_made_up.reshape(len(y), -1).all(1) | (is_made_up & ~alike(zeros, result)).reshape(len(y), -1).any(1)
    if (is_lost & ~is_even).any():
        raise _refusal("it does not make each target from the targets at one place")
    # What is interpolated from a target of weight 0 has weight 0 too.
    kept = alike(probe(weights > 0), ones) & ~is_made_up
    levels = np.unique(weights[weights > 0])
    codes, found = np.searchsorted(levels, weights), np.zeros(kept.shape, np.int64)
    for bit in range(int(codes.max()).bit_length()):
        pattern = probe(codes >> bit & 1 > 0)
        is_set = alike(pattern, ones)
        if (kept & ~is_set & ~alike(pattern, zeros)).any():
            raise _refusal("it blends targets of different weights")
        found |= is_set.astype(np.int64) << bit
    padding = (firsts[:, 0] * is_even).reshape(-1, *(1,) * (kept.ndim - 1))
    return np.where(kept, np.append(levels, 0).take(found, mode="clip"), padding * is_made_up)
