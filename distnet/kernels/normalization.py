"""Layer normalization over the last axis of contiguous arrays."""

import math
from typing import Any

import numpy as np

from .runtime.launch import NumbaKernel
from .runtime.tape import empty, launch
from .runtime.threads import share
from .softmax import rows_of
from .vectors import broadcast, first_lanes, lanes, load, shifted, store, sum_lanes


@NumbaKernel
def _normalize(
    task: Any, x: Any, weight: Any, bias: Any, epsilon: float, y: Any, means: Any, scales: Any, rows: int, columns: int
) -> None:
    for row in range(*share(task, rows)):
        source, target = shifted(x, row * columns), shifted(y, row * columns)
        sums = squares = broadcast(x, 0.0)
        origin = source[0]  # summing differences keeps a large common offset from costing digits
        for at in range(0, columns, lanes(x)):
            sums += load(source, at, columns - at, origin) - origin
        mean = origin + sum_lanes(sums) / columns
        for at in range(0, columns, lanes(x)):
            centred = first_lanes(load(source, at, columns - at) - mean, columns - at)
            squares += centred * centred
        scale = 1 / math.sqrt(sum_lanes(squares) / columns + epsilon)
        means[row], scales[row] = mean, scale
        for at in range(0, columns, lanes(x)):
            left = columns - at
            normal = (load(source, at, left) - mean) * scale
            store(target, at, normal * load(weight, at, left) + load(bias, at, left), left)


@NumbaKernel
def _input_gradient(
    task: Any, x: Any, weight: Any, means: Any, scales: Any, dy: Any, dx: Any, rows: int, columns: int
) -> None:
    for row in range(*share(task, rows)):
        start, mean, scale = row * columns, means[row], scales[row]
        sums = products = broadcast(x, 0.0)
        for at in range(0, columns, lanes(x)):
            weighted = load(dy, start + at, columns - at) * load(weight, at, columns - at)
            sums += weighted
            products += weighted * (load(x, start + at, columns - at) - mean)
        shift, slope = sum_lanes(sums) / columns, sum_lanes(products) * scale * scale / columns
        for at in range(0, columns, lanes(x)):
            weighted = load(dy, start + at, columns - at) * load(weight, at, columns - at)
            centred = load(x, start + at, columns - at) - mean
            store(dx, start + at, (weighted - shift - centred * slope) * scale, columns - at)


def layer_norm(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The result, and each row's mean and reciprocal standard deviation."""
    rows, columns, work = rows_of(x)
    y = empty(x.shape, x.dtype)
    means, scales = (empty((*x.shape[:-1], 1), x.dtype) for _ in range(2))
    launch(_normalize, x, weight, bias, float(epsilon), y, means, scales, rows, columns, work=work)
    return y, means, scales


def layer_norm_gradient(
    x: np.ndarray, weight: np.ndarray, means: np.ndarray, scales: np.ndarray, output_gradient: np.ndarray
) -> np.ndarray:
    rows, columns, work = rows_of(x)
    input_gradient = empty(x.shape, x.dtype)
    launch(_input_gradient, x, weight, means, scales, output_gradient, input_gradient, rows, columns, work=work)
    return input_gradient
