"""Softmax over the last axis of contiguous arrays, its gradient, and cross-entropy from logits."""

import math
from typing import Any

import numpy as np

from .functions import exp_nonpositive
from .runtime.arguments import Setting, setting
from .runtime.launch import Kernel
from .runtime.tape import empty, launch
from .runtime.tracing import Pointer, Value, Variable, libm, loop, share
from .vectors import (
    Count,
    broadcast,
    chunks,
    first_lanes,
    lane_numbers,
    lanes,
    largest_lane,
    load,
    maximum,
    store,
    sum_lanes,
    where,
)

PROBABILITY_TOLERANCE = 0.02


def rows_of(x: np.ndarray) -> tuple[int, int, int]:
    """Rows, columns and a rough cost for a kernel that works along the last axis."""
    rows = math.prod(x.shape[:-1])
    return rows, x.shape[-1], rows * (40 + x.shape[-1])


def _exponentiate(x: Pointer, out: Pointer, columns: Value) -> tuple[Value, Value]:
    """Write exp(x - max(x)), and return the maximum and the sum."""
    peaks = Variable(broadcast(x, -np.inf))
    for at, count in chunks(0, columns, lanes(x)):
        peaks.value = maximum(peaks.value, load(x, at, count, -np.inf))
    peak, sums = largest_lane(peaks.value), Variable(broadcast(x, 0))
    for at, count in chunks(0, columns, lanes(x)):
        grown = exp_nonpositive(load(x, at, count, -np.inf) - peak)
        store(out, at, grown, count)
        sums.value += grown
    return peak, sum_lanes(sums.value)


@Kernel
def _softmax(task: Any, x: Pointer, y: Pointer, rows: Value, columns: Value) -> None:
    for row in loop(*share(task, rows)):
        out = y + row * columns
        scale = 1 / _exponentiate(x + row * columns, out, columns)[1]
        for at, count in chunks(0, columns, lanes(x)):
            store(out, at, load(out, at, count) * scale, count)


@Kernel
def _softmax_gradient(task: Any, y: Pointer, dy: Pointer, dx: Pointer, rows: Value, columns: Value) -> None:
    for row in loop(*share(task, rows)):
        start, stop, sums = row * columns, (row + 1) * columns, Variable(broadcast(y, 0))
        for at, count in chunks(start, stop, lanes(y)):
            sums.value += load(y, at, count) * load(dy, at, count)
        overlap = sum_lanes(sums.value)
        for at, count in chunks(start, stop, lanes(y)):
            store(dx, at, load(y, at, count) * (load(dy, at, count) - overlap), count)


def softmax(x: np.ndarray) -> np.ndarray:
    rows, columns, work = rows_of(x)
    y = empty(x.shape, x.dtype)
    launch(_softmax, x, y, rows, columns, work=work)
    return y


def softmax_gradient(y: np.ndarray, output_gradient: np.ndarray) -> np.ndarray:
    rows, columns, work = rows_of(y)
    input_gradient = empty(y.shape, y.dtype)
    launch(_softmax_gradient, y, output_gradient, input_gradient, rows, columns, work=work)
    return input_gradient


@Kernel
def _cross_entropy(
    task: Any, logits: Pointer, target: Any, class_weights: Pointer, settings: Any, results: Any, sizes: Any
) -> None:
    """`target` is `(probabilities,)` or `(labels, None)`."""
    (losses, counts, gradient), (rows, columns) = results, sizes
    smoothing, scale = (each[0].astype(np.float64) for each in settings)
    kept, spread = 1 - smoothing, smoothing / columns

    def targets(row: Value, at: Value, count: Count) -> tuple[Value, Value, Value]:
        """Some classes' probabilities, their weights, and the smoothed probabilities times the weights."""
        if len(target) == 1:
            wanted = load(target[0], row * columns + at, count)
        else:
            classes = (lane_numbers(lanes(logits)) + at).astype(logits.dtype)
            wanted = where(classes == target[0][row], broadcast(logits, 1), 0)
        weights = load(class_weights, at, count)
        return wanted, weights, weights * (wanted * kept + spread)

    for row in loop(*share(task, rows)):
        x, out = logits + row * columns, gradient + row * columns
        peak, exponentials = _exponentiate(x, out, columns)
        gaps, mass, weighted, plain = (Variable(broadcast(x, 0)) for _ in range(4))
        for at, count in chunks(0, columns, lanes(x)):
            wanted, weights, smooth = targets(row, at, count)
            # A class that is not wanted may have a logit of minus infinity.
            gaps.value += where(smooth == 0, 0, smooth * (peak - load(x, at, count)))
            mass.value += smooth
            weighted.value += weights * wanted
            plain.value += first_lanes(where(wanted < 0, np.nan, wanted), count)
        row_mass, probability = sum_lanes(mass.value), sum_lanes(plain.value)
        is_valid = abs(probability.astype(np.float64) - 1) <= PROBABILITY_TOLERANCE
        losses[row] = where(is_valid, sum_lanes(gaps.value) + row_mass * libm("log", exponentials), np.nan)
        counts[row] = sum_lanes(weighted.value) / probability
        for at, count in chunks(0, columns, lanes(x)):
            smooth = targets(row, at, count)[2]
            store(out, at, (load(out, at, count) * (row_mass / exponentials) - smooth) * scale, count)


def cross_entropy(
    logits: np.ndarray, target: np.ndarray, class_weights: np.ndarray, smoothing: Setting, scale: Setting
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's loss, its class weight, and `scale` times its gradient.

    `target` holds probabilities or labels, as floats. A row whose target is neither has a NaN loss.
    """
    rows, columns, work = rows_of(logits)
    losses, counts = (empty((*logits.shape[:-1], 1), logits.dtype) for _ in range(2))
    gradient = empty(logits.shape, logits.dtype)
    described = (target,) if target.shape == logits.shape else (target, None)
    arguments = class_weights, (setting(smoothing), setting(scale)), (losses, counts, gradient), (rows, columns)
    launch(_cross_entropy, logits, described, *arguments, work=2 * work)
    return losses, counts, gradient
