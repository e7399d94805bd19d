"""Layer normalization over the last axis of contiguous arrays."""

from typing import Any

import numpy as np

from .runtime.arguments import Setting, setting
from .runtime.launch import Kernel
from .runtime.tape import empty, launch
from .runtime.tracing import Pointer, Value, Variable, loop, share
from .softmax import rows_of
from .vectors import broadcast, chunks, first_lanes, lanes, load, store, sum_lanes


def _mean(sums: Variable, columns: Value) -> Value:
    return sum_lanes(sums.value).astype(np.float64) / columns


@Kernel
def _normalize(task: Any, x: Pointer, weight: Pointer, bias: Pointer, epsilon: Pointer, out: Any, sizes: Any) -> None:
    (y, means, scales), (rows, columns) = out, sizes
    for row in loop(*share(task, rows)):
        source, target = x + row * columns, y + row * columns
        sums, squares = Variable(broadcast(x, 0)), Variable(broadcast(x, 0))
        origin = source[0]  # summing differences keeps a large common offset from costing digits
        for at, count in chunks(0, columns, lanes(x)):
            sums.value += load(source, at, count, origin) - origin
        mean = _mean(sums, columns) + origin
        for at, count in chunks(0, columns, lanes(x)):
            centred = first_lanes(load(source, at, count) - mean, count)
            squares.value += centred * centred
        scale = 1 / (_mean(squares, columns) + epsilon[0]).intrinsic("sqrt")
        means[row], scales[row] = mean, scale
        for at, count in chunks(0, columns, lanes(x)):
            normal = (load(source, at, count) - mean) * scale
            store(target, at, normal * load(weight, at, count) + load(bias, at, count), count)


@Kernel
def _input_gradient(
    task: Any, x: Pointer, weight: Pointer, statistics: Any, dy: Pointer, dx: Pointer, sizes: Any
) -> None:
    (means, scales), (rows, columns) = statistics, sizes
    for row in loop(*share(task, rows)):
        start, mean, scale = row * columns, means[row], scales[row]
        sums, products = Variable(broadcast(x, 0)), Variable(broadcast(x, 0))
        for at, count in chunks(0, columns, lanes(x)):
            weighted = load(dy, start + at, count) * load(weight, at, count)
            sums.value += weighted
            products.value += weighted * (load(x, start + at, count) - mean)
        shift, slope = _mean(sums, columns), (sum_lanes(products.value) * scale * scale).astype(np.float64) / columns
        for at, count in chunks(0, columns, lanes(x)):
            weighted = load(dy, start + at, count) * load(weight, at, count)
            centred = load(x, start + at, count) - mean
            store(dx, start + at, (weighted - shift - centred * slope) * scale, count)


def layer_norm(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: Setting
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The result, and each row's mean and reciprocal standard deviation."""
    rows, columns, work = rows_of(x)
    y = empty(x.shape, x.dtype)
    means, scales = (empty((*x.shape[:-1], 1), x.dtype) for _ in range(2))
    launch(_normalize, x, weight, bias, setting(epsilon), (y, means, scales), (rows, columns), work=work)
    return y, means, scales


def layer_norm_gradient(
    x: np.ndarray, weight: np.ndarray, means: np.ndarray, scales: np.ndarray, output_gradient: np.ndarray
) -> np.ndarray:
    rows, columns, work = rows_of(x)
    input_gradient = empty(x.shape, x.dtype)
    launch(_input_gradient, x, weight, (means, scales), output_gradient, input_gradient, (rows, columns), work=work)
    return input_gradient
