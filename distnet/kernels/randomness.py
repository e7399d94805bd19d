"""Random numbers and orders as pure functions of a key, so any rank can compute any part of them."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .runtime.arguments import Setting
from .runtime.arguments import setting as as_array
from .runtime.launch import Kernel
from .runtime.tape import empty, launch, unrecorded
from .runtime.tracing import Pointer, Value, Variable, loop, repeat_while, share, when
from .strides import first_of
from .vectors import chunks, lane_numbers, lanes, largest_lane, load, maximum, store, where

_ROUNDS, _SMALLEST_SIDE = 8, 8
_SIDE_BY_SIDE = 4  # vectors of places, since each round waits for the one before


def derive_key(*parts: object) -> int:
    """A 63-bit key from integers and strings."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def mix(key: Value, counter: Value) -> Value:
    """Output number `counter` of the SplitMix64 generator that starts at `key`."""
    x = key.view(np.uint64) + (counter.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (x ^ (x >> 31)).view(np.int64)


def mix32(x: Value) -> Value:
    """MurmurHash3's finalizer: 32-bit products are the ones that vector units do quickly."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def uniform(dtype: np.dtype, row_key: Value, columns: Value) -> Value:
    """Numbers strictly between 0 and 1 with 24 random bits, the same in float32 and float64."""
    bits = mix32(mix32(columns.astype(np.uint32) + row_key.astype(np.uint32)) ^ (row_key >> 32).astype(np.uint32))
    # Half a step stands in for 0, whose logarithm and reciprocal are infinite.
    return maximum((bits >> 8).view(np.int32).astype(dtype), 0.5) * 2.0**-24


@Kernel
def _map(
    task: Any, function: Any, x: Pointer, out: Pointer, setting: Pointer, place: Pointer, stream: Value, sizes: Any
) -> None:
    (rows, columns), number = sizes, setting[0].astype(np.float64)
    key = mix(mix(place[0], place[1]), stream)
    for row in loop(*share(task, rows)):
        row_key, start = mix(key, place[2] + row), row * columns
        for at, count in chunks(0, columns, lanes(x)):
            drawn = uniform(x.dtype, row_key, lane_numbers(lanes(x)) + at)
            store(out, start + at, function(load(x, start + at, count), drawn, number), count)


def apply_random(
    function: Callable[..., Any], x: np.ndarray, setting: Setting, place: np.ndarray, stream: int, rows: int
) -> np.ndarray:
    """`function(x, uniform, setting)` for contiguous `x`, seen as `rows` rows.

    `place` holds a key, the step and the first row's place in the global batch.
    """
    out = empty(x.shape, x.dtype)
    launch(_map, function, x, out, as_array(setting), place, stream, (rows, x.size // max(1, rows)), work=x.size)
    return out


def _scramble(high: Any, low: Any, side: Any, key: Any) -> Any:
    """A Feistel network: a permutation of the pairs of numbers below `side`."""
    for round_number in range(_ROUNDS):
        hashed = mix(key, low * _ROUNDS + round_number).view(np.uint64)
        moved = high + (((hashed >> 32) * side) >> 32)
        high, low = low, where(moved < side, moved, moved - side)
    return high, low


def _walk(places: Value, sizes: Value, keys: Value) -> Value:
    """Scramble each place again and again until it lands inside its size, which keeps it one to one."""
    side = maximum(sizes.astype(np.float64).intrinsic("sqrt").astype(np.int64) + 1, _SMALLEST_SIDE)
    first = (places.astype(np.float64) / side).astype(np.int64)
    high, low, is_outside = Variable(first), Variable(places - first * side), Variable(places == places)
    for _ in repeat_while(lambda: largest_lane(is_outside.value.astype(np.int64)) > 0):
        moved = _scramble(high.value, low.value, side, keys)
        high.value, low.value = where(is_outside.value, moved, (high.value, low.value))
        is_outside.value = high.value * side + low.value >= sizes
    return high.value * side + low.value


@Kernel
def _permute(
    task: Any, indices: Pointer, sizes: Pointer, groups: Pointer, varies: Value, key: Value, out: Pointer, count: Value
) -> None:
    width = _SIDE_BY_SIDE * lanes(out)
    start, stop = share(task, count, width)
    for at in loop(start, stop, width):
        size, group, mask = (
            Variable(sizes[0].splat(width)),
            Variable(groups[0].splat(width)),
            first_of(stop - at, width),
        )
        with when(varies):
            size.value, group.value = load(sizes, at, mask, sizes[at], width), load(groups, at, mask, width=width)
        store(out, at, _walk(load(indices, at, mask, width=width), size.value, mix(key, group.value)), mask)


def permuted(indices: np.ndarray, sizes: np.ndarray | int, key: int, groups: np.ndarray | int = 0) -> np.ndarray:
    """Entries `indices` of a random permutation of `range(size)`, without building it.

    Given arrays of sizes and groups, each index uses its own group's permutation.
    """
    indices, sizes, groups = (np.ascontiguousarray(x, np.int64) for x in (indices, sizes, groups))
    out = np.empty_like(indices)
    with unrecorded():
        launch(_permute, indices, sizes, groups, sizes.size > 1, key, out, indices.size, work=indices.size * 20)
    return out
