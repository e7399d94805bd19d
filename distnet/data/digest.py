"""A digest of an array that any changed or moved value alters, but rounding does not.

Each column is summed with irregular weights of both signs, so rounding errors add up only as the root of their number.
Two digests are compared column by column, each within a tolerance on that column's own spread and size.
"""

import base64
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Digest = dict[str, Any]
_MOST_BLOCK_ROWS, _LEAST_BLOCKS = 64, 8
_SLAB_VALUES, _RUN_VALUES = 1 << 16, 1 << 22  # of one row, and in all, that are read at once
_MOST_COLUMNS = 1 << 14  # of one axis: further ones share entries
_SHARE_OF_SPREAD, _LEAST_ROUNDING = 1e-5, 1e-11  # by which processors may differ in their preprocessing
_HUGE = 1e15  # a fill value above this would drown its column, so it is summed apart, as NaN is


def _weights(start: int, stop: int) -> np.ndarray:
    """From 1 to 2 in size. Files keep what they give, so they come from no library's generator."""
    bits = np.arange(start + 1, stop + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    fractions = (bits >> np.uint64(11)) / (1 << 52) - 1
    return fractions + np.copysign(1, fractions)


def _working_type(dtype: np.dtype) -> np.dtype:
    """Small integers are exact in float32, where sums are twice as quick."""
    return np.dtype(np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 1) else np.float64)


def _tolerances(dtype: np.dtype) -> list[float]:
    """As shares of a column's size, and of its spread."""
    if dtype.kind != "f":
        return [_LEAST_ROUNDING, 0.0]
    given, working = float(np.finfo(dtype).eps), float(np.finfo(_working_type(dtype)).eps)
    return [max(4 * given, 32 * working, _LEAST_ROUNDING), _SHARE_OF_SPREAD]


def _probes(block: int, dtype: np.dtype) -> np.ndarray:
    """Weights for a block's level, and for its variation: all different, and so short that bytes sum exactly."""
    half = [1 + pow(3, 7 * place, 257) / 256 for place in range(block // 2)]
    return np.array([[round(256 / block**0.5) / 256] * block, half + [-each for each in half]], _working_type(dtype))


def _over_blocks(found: np.ndarray, first_block: int) -> np.ndarray:
    """From each block's level and variation, four numbers a column: their weighted sums, and their squares' sums."""
    found = found.reshape(len(found), -1).astype(np.float64, copy=False)
    sums = _weights(first_block, first_block + len(found)) @ found
    return np.concatenate([sums, np.einsum("ij,ij->j", found, found)]).reshape(4, -1)


def _unmasked(rows: np.ndarray, dtype: Any) -> np.ndarray:
    """A mask is data, but what lies under it is not."""
    return np.ma.filled(rows.astype(dtype, copy=False), np.nan)


def _add_run(table: np.ndarray, rows: np.ndarray, probes: np.ndarray, first_block: int) -> None:
    """`table[0]` is for ordinary values, and `table[1]` for the others."""
    blocks = _unmasked(rows, probes.dtype).reshape(-1, probes.shape[1], table.shape[-1])
    found = probes @ blocks
    if not max(found.max(), -found.min()) < _HUGE / 100:
        is_ordinary = abs(blocks) < _HUGE
        marks = np.nan_to_num(np.arcsinh(blocks), nan=1000, posinf=2000, neginf=3000)
        table[1] += _over_blocks(probes @ np.where(is_ordinary, 0, marks), first_block)
        found = probes @ np.where(is_ordinary, blocks, 0)
    table[0] += _over_blocks(found, first_block)


def digest_rows(read: Callable[[range], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> Digest:
    """In one pass. Where rows have several axes, each index of each axis is a column, so channels may be anywhere."""
    rows, row_shape = shape[0], shape[1:] or (1,)
    block = max(2, min(_MOST_BLOCK_ROWS, rows // _LEAST_BLOCKS) // 2 * 2)
    probes = _probes(block, dtype)
    margins = [np.zeros((2, 4, min(size, _MOST_COLUMNS))) for size in row_shape]
    inner = math.prod(row_shape[1:])
    slab = max(1, _SLAB_VALUES // max(1, inner))
    for first in range(0, row_shape[0] if rows and inner else 0, slab):
        count = min(slab, row_shape[0] - first)
        table, whole = np.zeros((2, 4, count * inner)), rows - rows % block
        step = block * max(1, _RUN_VALUES // (block * count * inner))
        runs = [range(start, min(start + step, whole)) for start in range(0, whole, step)]
        for run in runs + [range(max(0, rows - block), rows)] * (whole < rows):  # the last block may overlap
            part = read(run).reshape(len(run), *row_shape)[:, first : first + count]
            with np.errstate(all="ignore"):
                _add_run(table, part.repeat(2, 0) if rows == 1 else part, probes, -(-run.start // block))
        table[:, :2] *= _weights(first * inner, (first + count) * inner)
        _add_to_margins(margins, table.reshape(2, 4, count, *row_shape[1:]), first)
    return _packed(np.concatenate(margins, axis=2), _tolerances(dtype)) | {"axes": len(row_shape)}


def _add_to_margins(margins: list[np.ndarray], table: np.ndarray, first: int) -> None:
    for axis, margin in enumerate(margins, 2):
        sums = table.sum(tuple(other for other in range(2, table.ndim) if other != axis))
        places = np.arange(table.shape[axis]) + (first if axis == 2 else 0)
        for total, each in zip(margin.reshape(8, -1), sums.reshape(8, -1), strict=True):
            total += np.bincount(places % _MOST_COLUMNS, each, len(total))


def digest(array: np.ndarray) -> Digest:
    array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else np.atleast_1d(array)
    return digest_rows(lambda rows: array[rows.start : rows.stop], array.shape, array.dtype)


def digest_in_any_order(read: Callable[[range], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> Digest:
    """Plain sums for each index of the last axis, which add up to the same however the rows are divided."""
    columns, step = shape[-1] if shape[1:] else 1, max(1, _RUN_VALUES // 4 // max(1, math.prod(shape[1:])))
    table = np.zeros((1, 4, columns))
    for start in range(0, shape[0] if columns else 0, step):
        values = _unmasked(read(range(start, min(start + step, shape[0]))), np.float64).reshape(-1, columns)
        sizes = abs(values)
        table[0, :2] += [each.sum(0, where=sizes < _HUGE) for each in (values, sizes)]
    return _packed(table, _tolerances(dtype)) | {"axes": len(shape) - 1, "is_plain": True}


def combined(digests: Sequence[Digest]) -> Digest:
    """Of several shards."""
    tables, is_plain = np.array([_table(each) for each in digests]), "is_plain" in digests[0]
    if not is_plain:
        tables[:, :, :2] *= _weights(0, len(tables))[:, None, None, None]
    return digests[0] | _packed(tables.sum(0), _loosest(digests))


def _loosest(digests: Sequence[Digest]) -> list[float]:
    return np.max([each["tolerances"] for each in digests], axis=0).tolist()


def _packed(table: np.ndarray, tolerances: list[float]) -> Digest:
    kept = table if table[1:].any() else table[:1]
    text = base64.b64encode(kept.astype("<f8").tobytes()).decode()
    return {"digest": text, "columns": table.shape[-1], "tolerances": tolerances}


def _table(packed: Digest) -> np.ndarray:
    values, table = np.frombuffer(base64.b64decode(packed["digest"]), "<f8"), np.zeros((2, 4, packed["columns"]))
    table.reshape(-1)[: len(values)] = values
    return table


def differing_columns(first: Digest, second: Digest) -> list[int]:
    if first["columns"] != second["columns"]:
        return [0]
    one, other, (of_size, of_spread) = _table(first), _table(second), _loosest([first, second])
    if "is_plain" in first:
        allowed = of_size * np.maximum(one[:, 1], other[:, 1])
    else:
        level, variation = np.maximum(one[:, 2:], other[:, 2:]).swapaxes(0, 1)
        allowed = of_spread * np.sqrt(variation) + of_size * np.sqrt(level + variation)
    return np.flatnonzero((abs(one[:, :2] - other[:, :2]) > allowed[:, None]).any((0, 1))).tolist()
