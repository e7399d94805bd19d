"""softmax(queries keysᵀ) values, in memory that grows linearly with the length."""

import itertools
from typing import Any

import numpy as np

from ..tensor import primitives as p
from ..tensor import special
from ..tensor.array import Array
from ..tensor.transforms import scan
from .dropout import dropped

BLOCK = 128  # the most queries whose scores are held at once
CAUSAL_STAGES = 4  # each reads only the keys up to its last query, which saves 3/8 of the work


def _steps(count: int) -> Any:
    return Array(p.iota(count))


def _at_once(queries: Any, places: Any, keys: Any, values: Any, mask: Any, rate: float) -> Any:
    """`places` are the queries' steps where they see no later key, and else None."""
    scores = queries @ keys.mT
    is_seen: Any = None if places is None else _steps(keys.shape[2]) <= places[:, None]
    if mask is not None:
        is_seen = mask[:, None, None] if is_seen is None else mask[:, None, None] & is_seen
    if is_seen is not None:  # finite, so that a query with nothing to see gives no NaN
        scores = np.where(is_seen, scores, float(np.finfo(scores.dtype).min) / 2)
    attended = dropped(special.softmax(scores), rate) @ values
    return attended if mask is None else np.where(is_seen.any(-1, keepdims=True), attended, 0)


def _by_blocks(queries: Any, places: Any, *others: Any) -> Any:
    """A scan keeps only its inputs for the backward pass, which computes each block's scores again."""
    rows, heads, length, size = queries.shape
    if length <= BLOCK:
        return _at_once(queries, places, *others)
    count = -(-length // BLOCK)
    block = -(-length // count)
    spare = count * block - length
    blocks = np.pad(queries, [(0, 0), (0, 0), (0, spare), (0, 0)]).reshape(rows, heads, count, block, size)
    places = None if places is None else np.pad(places, (0, spare)).reshape(1, count, block)

    def step(_: None, given: Any) -> tuple[None, Any]:
        return None, _at_once(given[0], None if places is None else given[1][0], *others)

    _, attended = scan(step, None, (blocks.swapaxes(1, 2), places))
    return attended.swapaxes(1, 2).reshape(rows, heads, count * block, size)[:, :, :length]


def attend(queries: Any, keys: Any, values: Any, mask: Any, causal: bool, rate: float) -> Any:
    """Each is `(batch, heads, length, size)`, and the keys' mask `(batch, length)`. Who sees no key gets zeros."""
    if not causal:
        return _by_blocks(queries, None, keys, values, mask, rate)
    length = queries.shape[2]
    stages, parts = min(CAUSAL_STAGES, -(-2 * length // BLOCK)), []
    for start, stop in itertools.pairwise(length * stage // stages for stage in range(stages + 1)):
        seen = keys[:, :, :stop], values[:, :, :stop], None if mask is None else mask[:, :stop]
        parts.append(_by_blocks(queries[:, :, start:stop], _steps(length)[start:stop], *seen, rate))
    return np.concatenate(parts, 2)
