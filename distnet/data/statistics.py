"""The mean and spread of each channel, in one pass over data of any size."""

import math
from typing import Any

import numpy as np

from ..core.names import as_table
from ..core.stored import is_instance
from .sources import as_source, read_rows, runs_of

_BLOCK_VALUES = 1 << 20
_ROUNDINGS_IN_DEVIATION, _ROUNDINGS_IN_RANGE = 2, 16


def channel_statistics(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation along the last axis in float64, without the masked values.

    A channel that is constant, or would be but for the rounding of its own type, gets a scale of 1.
    """
    source = as_source(x := as_table(x), "x").with_nan_masked()
    if len(source.shape) < 2 or not math.prod(source.shape):
        raise ValueError(f"x must have shape (rows, ..., channels) and hold data, not {source.shape}")
    channels = source.shape[-1]
    count, origin, mean, squares = np.zeros((4, channels))
    least, most = np.full(channels, np.inf), np.full(channels, -np.inf)
    for rows in runs_of(source, range(len(source)), max(1, _BLOCK_VALUES // math.prod(source.shape[1:]))):
        block = read_rows(source, "x", rows).reshape(-1, channels)
        values = np.array(np.ma.getdata(block), np.float64, order="C")
        kept: Any = ~np.ma.getmaskarray(block) if np.ma.is_masked(block) else True
        least = np.minimum(least, values.min(0, where=kept, initial=np.inf))
        most = np.maximum(most, values.max(0, where=kept, initial=-np.inf))
        added = np.broadcast_to(kept, values.shape).sum(0)
        if len(spoiled := np.flatnonzero((added > 0) & ~(np.isfinite(least) & np.isfinite(most)))):
            raise ValueError(f"channel {spoiled[0]} of x holds NaN or infinity; mask such values, or fill them")
        origin = np.where((count == 0) & (added > 0), least, origin)  # sums about a real value keep their digits
        np.subtract(values, origin, out=values, where=kept)
        own_mean = values.sum(0, where=kept) / np.maximum(added, 1)
        np.subtract(values, own_mean, out=values, where=kept)
        shift, share = own_mean - mean, added / np.maximum(count + added, 1)
        squares += np.square(values, out=values, where=kept).sum(0, where=kept) + shift**2 * count * share
        count, mean = count + added, mean + shift * share
    if not count.all():
        raise ValueError(f"every value in channel {count.argmin()} of x is masked; leave that channel out")
    deviation = np.sqrt(squares / count)
    kinds = x.dtypes if is_instance(x, "pandas", "DataFrame") else [source.dtype]
    rounding = np.array([_epsilon(kind) for kind in kinds]) * np.maximum(abs(least), abs(most))
    is_constant = (deviation <= _ROUNDINGS_IN_DEVIATION * rounding) & (most - least <= _ROUNDINGS_IN_RANGE * rounding)
    # In very large numbers even the rounding exceeds 1, and must not reach the model at that size.
    return origin + mean, np.where(is_constant, np.maximum(deviation, 1), deviation)


def _epsilon(kind: Any) -> float:
    kind = getattr(kind, "numpy_dtype", kind)  # pandas' nullable types
    kind = np.dtype(kind) if isinstance(kind, np.dtype | type | str) else np.dtype(object)
    if kind.kind in "iub":
        return 0.0
    return float(np.finfo(kind if kind.kind == "f" and kind.itemsize < 8 else np.float64).eps)
