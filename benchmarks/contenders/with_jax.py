"""JAX with Optax: the whole step, with the gathering of its rows, under `jit` with donated buffers."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..workloads import Workload
from . import Train, parser, report


def _forward(workload: Workload, layers: Any, x: Any) -> Any:
    count = len(workload.convolutions)
    for weight, bias in layers[:count]:
        x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        rows, height, width, channels = x.shape
        x = jax.nn.relu(x + bias)[:, : height // 2 * 2, : width // 2 * 2]
        x = x.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))  # faster than reduce_window
    x = x.reshape(len(x), -1)
    for weight, bias in layers[count:-1]:
        x = (jax.nn.relu if workload.activation == "relu" else jnp.tanh)(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def prepare(workload: Workload, precision: str) -> Train:
    random, optimizer, (x, y) = np.random.default_rng(0), optax.adam(1e-3), map(jnp.asarray, workload.data())
    shapes = [(kernel, kernel, *channels) for *channels, kernel in workload.convolution_sizes()]
    layers = [
        (jnp.asarray(random.normal(0, math.prod(shape[:-1]) ** -0.5, shape), jnp.float32), jnp.zeros(shape[-1]))
        for shape in shapes + workload.dense_sizes()
    ]
    state = layers, optimizer.init(layers)

    def cost(layers: Any, x: Any, y: Any) -> Any:
        estimate = _forward(workload, *jax.tree.map(lambda array: array.astype(precision), (layers, x)))
        loss = optax.squared_error if workload.loss == "mse" else optax.softmax_cross_entropy_with_integer_labels
        return loss(estimate.astype(jnp.float32), y).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, x: Any, y: Any, rows: Any) -> Any:
        updates, moments = optimizer.update(jax.grad(cost)(state[0], x[rows], y[rows]), state[1])
        return optax.apply_updates(state[0], updates), moments

    def train(epochs: int) -> None:
        nonlocal state
        for _ in range(epochs):
            for rows in random.permutation(workload.rows).astype(np.int32).reshape(-1, workload.batch):
                state = step(state, x, y, rows)
        jax.block_until_ready(state)

    return train


if __name__ == "__main__":
    arguments = parser().parse_args()
    report(arguments, lambda workload: prepare(workload, arguments.precision))
