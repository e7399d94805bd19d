"""Reduce the windows of an image to one pixel each, and spread pixels back over windows.

`windows` is a view of shape `(batch, *places, *window, channels)` with contiguous channels.
"""

import math
from typing import Any

import numpy as np

from .offsets import offsets
from .runtime.arguments import Fixed
from .runtime.launch import Kernel
from .runtime.tape import empty, launch
from .runtime.tracing import Pointer, Value, Variable, loop, minimum, otherwise, quotient, share, when
from .vectors import broadcast, chunks, lanes, load, prefetch_to_write, store, where

_TAPS_AT_ONCE, _PLACES_AHEAD = 16, 4


@Kernel
def _largest(task: Any, windows: Any, out: Pointer, winners: Pointer | None) -> None:
    base, places, taps, place_count, tap_count, channels = windows
    for place in loop(*share(task, place_count)):
        window = base + places[place]
        for at, count in chunks(0, channels, lanes(base)):
            best, winner = Variable(load(window + at, taps[0], count)), Variable(broadcast(base, 0))
            for tap in loop(1, tap_count):
                value = load(window + at, taps[tap], count)
                wins = (value > best.value) | (value != value)
                best.value, winner.value = where(wins, (value, tap), (best.value, winner.value))
            store(out, place * channels + at, best.value, count)
            if winners is not None:
                store(winners, place * channels + at, winner.value, count)


@Kernel
def _sum(task: Any, windows: Any, out: Pointer, scale: Value) -> None:
    base, places, taps, place_count, tap_count, channels = windows
    for place in loop(*share(task, place_count)):
        window, target = base + places[place], out + place * channels
        for first in loop(0, tap_count, _TAPS_AT_ONCE):
            for at, count in chunks(0, channels, lanes(base)):
                total = Variable(broadcast(base, 0))
                for tap in loop(first, minimum(first + _TAPS_AT_ONCE, tap_count)):
                    total.value += load(window + at, taps[tap], count)
                with when(first == 0):
                    store(target, at, total.value * scale, count)
                with otherwise():
                    store(target, at, total.value * scale + load(target, at, count), count)


@Kernel
def _spread(
    task: Any, windows: Any, pixels: Pointer, winners: Any, scale: Value, images: Value, accumulate: bool
) -> None:
    base, places, taps, place_count, tap_count, channels = windows
    first, last = share(task, images)  # windows may overlap, but only within an image
    in_image = quotient(place_count, images)
    for place in loop(first * in_image, last * in_image):
        window, coming = base + places[place], base + places[minimum(place + _PLACES_AHEAD, place_count)]
        for tap in loop(0, tap_count):
            target, coming_target = window + taps[tap], coming + taps[tap]
            for at, count in chunks(0, channels, lanes(base)):
                prefetch_to_write(coming_target, at)
                value = load(pixels, place * channels + at, count) * scale
                if winners is not None:
                    value = where(load(winners, place * channels + at, count, width=value.lanes) == tap, value, 0)
                store(target, at, value + load(target, at, count) if accumulate else value, count)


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
        launch(_spread, described, pixels, winners, float(scale), len(windows), Fixed(bool(accumulate)), work=work)
