"""Softmax over the last axis of contiguous arrays, its gradient, and cross-entropy from logits."""

import math
from typing import Any

import numpy as np

from .functions import exp_nonpositive
from .runtime.launch import NumbaKernel
from .runtime.tape import empty, launch
from .runtime.threads import share
from .runtime.tracing import inlined, traced
from .vectors import (
    broadcast,
    first_lanes,
    lane_numbers,
    lanes,
    largest_lane,
    load,
    maximum,
    shifted,
    store,
    sum_lanes,
    where,
)


def rows_of(x: np.ndarray) -> tuple[int, int, int]:
    """Rows, columns and a rough cost for a kernel that works along the last axis."""
    rows = math.prod(x.shape[:-1])
    return rows, x.shape[-1], rows * (40 + x.shape[-1])


@inlined
def _exponentiate(x: Any, out: Any, columns: int) -> Any:
    """Write exp(x - max(x)), and return the maximum and the sum."""
    peaks = broadcast(x, -np.inf)
    for at in range(0, columns, lanes(x)):
        peaks = maximum(peaks, load(x, at, columns - at, -np.inf))
    peak, sums = largest_lane(peaks), broadcast(x, 0.0)
    for at in range(0, columns, lanes(x)):
        grown = exp_nonpositive(load(x, at, columns - at, -np.inf) - peak)
        store(out, at, grown, columns - at)
        sums += grown
    return peak, sum_lanes(sums)


@NumbaKernel
def _softmax(task: Any, x: Any, y: Any, rows: int, columns: int) -> None:
    for row in range(*share(task, rows)):
        out = shifted(y, row * columns)
        scale = 1 / _exponentiate(shifted(x, row * columns), out, columns)[1]
        for at in range(0, columns, lanes(x)):
            store(out, at, load(out, at, columns - at) * scale, columns - at)


@NumbaKernel
def _softmax_gradient(task: Any, y: Any, dy: Any, dx: Any, rows: int, columns: int) -> None:
    for row in range(*share(task, rows)):
        start, stop = row * columns, (row + 1) * columns
        sums = broadcast(y, 0.0)
        for at in range(start, stop, lanes(y)):
            sums += load(y, at, stop - at) * load(dy, at, stop - at)
        overlap = sum_lanes(sums)
        for at in range(start, stop, lanes(y)):
            store(dx, at, load(y, at, stop - at) * (load(dy, at, stop - at) - overlap), stop - at)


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


@traced
def _wanted(target: Any, row: Any, at: Any, columns: Any) -> Any:
    """Lanes of one row's target probabilities. `target` is `(probabilities,)` or `(labels, None)`."""
    if len(target) == 1:
        return load(target[0], row * columns + at, columns - at)
    one = broadcast(target[0], at * 0 + 1)
    return where((lane_numbers(one.lanes) + at).astype(one.dtype) == target[0][row], one, 0)


@NumbaKernel
def _cross_entropy(
    task: Any,
    logits: Any,
    target: Any,
    class_weights: Any,
    smoothing: float,
    scale: float,
    losses: Any,
    counts: Any,
    gradient: Any,
    rows: int,
    columns: int,
) -> None:
    for row in range(*share(task, rows)):
        x, out = shifted(logits, row * columns), shifted(gradient, row * columns)
        peak, exponentials = _exponentiate(x, out, columns)
        gaps = mass = count = plain = broadcast(x, 0.0)
        for at in range(0, columns, lanes(x)):
            wanted, weights = _wanted(target, row, at, columns), load(class_weights, at, columns - at)
            smooth = weights * (wanted * (1 - smoothing) + smoothing / columns)
            # A class that is not wanted may have a logit of minus infinity.
            gaps += where(smooth == 0, 0, smooth * (peak - load(x, at, columns - at)))
            mass, count = mass + smooth, count + weights * wanted
            plain += first_lanes(where(wanted < 0, np.nan, wanted), columns - at)
        row_mass = sum_lanes(mass)
        is_valid = abs(sum_lanes(plain) - 1) <= PROBABILITY_TOLERANCE
        losses[row] = sum_lanes(gaps) + row_mass * math.log(exponentials) if is_valid else np.nan
        counts[row] = sum_lanes(count) / sum_lanes(plain)
        for at in range(0, columns, lanes(x)):
            wanted, weights = _wanted(target, row, at, columns), load(class_weights, at, columns - at)
            smooth = weights * (wanted * (1 - smoothing) + smoothing / columns)
            store(out, at, (load(out, at, columns - at) * (row_mass / exponentials) - smooth) * scale, columns - at)


PROBABILITY_TOLERANCE = 0.02


def cross_entropy(
    logits: np.ndarray, target: np.ndarray, class_weights: np.ndarray, smoothing: float, scale: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's loss, its class weight, and `scale` times its gradient.

    `target` holds probabilities or labels, as floats. A row whose target is neither has a NaN loss.
    """
    rows, columns, work = rows_of(logits)
    losses, counts = (empty((*logits.shape[:-1], 1), logits.dtype) for _ in range(2))
    gradient = empty(logits.shape, logits.dtype)
    described = (target,) if target.shape == logits.shape else (target, None)
    arguments = (class_weights, float(smoothing), float(scale), losses, counts, gradient, rows, columns)
    launch(_cross_entropy, logits, described, *arguments, work=2 * work)
    return losses, counts, gradient
