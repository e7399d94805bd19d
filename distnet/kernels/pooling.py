"""Reduce the windows of an image to one pixel each, and spread pixels back over windows.

`windows` is a view of shape `(batch, *places, *window, channels)` with contiguous channels.
"""

import math
from typing import Any

import numpy as np

from .offsets import offsets
from .runtime.launch import NumbaKernel
from .runtime.tape import empty, launch
from .runtime.threads import share
from .runtime.tracing import traced
from .vectors import broadcast, lanes, load, prefetch_to_write, shifted, store, where

_TAPS_AT_ONCE, _PLACES_AHEAD = 16, 4


@NumbaKernel
def _largest(task: Any, windows: Any, out: Any, winners: Any) -> None:
    base, places, taps, place_count, tap_count, channels = windows
    for place in range(*share(task, place_count)):
        for at in range(0, channels, lanes(base)):
            source, left = shifted(base, places[place] + at), channels - at
            best, winner = load(source, taps[0], left), broadcast(base, 0)
            for tap in range(1, tap_count):
                value = load(source, taps[tap], left)
                wins = (value > best) | (value != value)
                best, winner = where(wins, value, best), where(wins, tap, winner)
            store(out, place * channels + at, best, left)
            if winners is not None:
                store(winners, place * channels + at, winner, left)


@NumbaKernel
def _sum(task: Any, windows: Any, out: Any, scale: float) -> None:
    base, places, taps, place_count, tap_count, channels = windows
    for place in range(*share(task, place_count)):
        target = shifted(out, place * channels)
        for first in range(0, tap_count, _TAPS_AT_ONCE):
            for at in range(0, channels, lanes(base)):
                source, left, total = shifted(base, places[place] + at), channels - at, broadcast(base, 0)
                for tap in range(first, min(first + _TAPS_AT_ONCE, tap_count)):
                    total += load(source, taps[tap], left)
                store(target, at, total * scale + load(target, at, left) if first else total * scale, left)


@traced
def _if_winner(value: Any, winners: Any, at: Any, left: Any, tap: Any) -> Any:
    return value if winners is None else where(load(winners, at, left, width=value.lanes) == tap, value, 0)


@NumbaKernel
def _spread(task: Any, windows: Any, pixels: Any, winners: Any, scale: float, images: int, accumulate: int) -> None:
    base, places, taps, place_count, tap_count, channels = windows
    first, last = share(task, images)  # windows may overlap, but only within an image
    for place in range(first * (place_count // images), last * (place_count // images)):
        for tap in range(tap_count):
            target = shifted(base, places[place] + taps[tap])
            for at in range(0, channels, lanes(base)):
                source, left = place * channels + at, channels - at
                prefetch_to_write(base, places[min(place + _PLACES_AHEAD, place_count)] + taps[tap] + at)
                value = _if_winner(load(pixels, source, left) * scale, winners, source, left, tap)
                store(target, at, value + load(target, at, left) if accumulate else value, left)


def _describe(windows: np.ndarray) -> tuple[tuple[Any, ...], tuple[int, ...], int]:
    """The kernels' view of the windows, the shape with one pixel for each, and a rough cost."""
    split = windows.ndim // 2
    places, window, channels = windows.shape[:split], windows.shape[split:-1], windows.shape[-1]
    tables = offsets(windows, slice(split)), offsets(windows, slice(split, -1))
    described = (windows, *tables, math.prod(places), math.prod(window), channels)
    return described, (*places, channels), math.prod(windows.shape[:-1]) * (4 + channels // 4)


def largest(windows: np.ndarray, with_winners: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Each window's maximum and, if asked, where in the window it first stands."""
    described, shape, work = _describe(windows)
    out = empty(shape, windows.dtype)
    fits_a_byte = described[4] <= 127
    winners = empty(shape, np.int8 if fits_a_byte else np.int32) if with_winners else None
    launch(_largest, described, out, winners, work=work)
    return out, winners


def summed(windows: np.ndarray, scale: float) -> np.ndarray:
    described, shape, work = _describe(windows)
    out = empty(shape, windows.dtype)
    launch(_sum, described, out, float(scale), work=work)
    return out


def spread(windows: np.ndarray, pixels: np.ndarray, scale: float, winners: np.ndarray | None, accumulate: bool) -> None:
    """Write or add `scale * pixels` to each whole window, or to its winner and zero to the rest."""
    described, _, work = _describe(windows)
    if len(windows):
        launch(_spread, described, pixels, winners, float(scale), len(windows), accumulate, work=work)
