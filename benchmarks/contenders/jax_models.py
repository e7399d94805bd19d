"""The workloads in JAX: starting weights, and a function of them and a batch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..scientific import Fno, Lstm, Pinn, Potential, Transformer, Volume
from ..workloads import Workload

type Model = tuple[Any, Callable[[Any, Any], Any]]
_random = np.random.default_rng(0)


def _weights(*shape: int, scale: float | None = None) -> Any:
    return jnp.asarray(_random.normal(0, scale or math.prod(shape[:-1]) ** -0.5, shape), jnp.float32)


def _affine(*shape: int) -> Any:
    return _weights(*shape), jnp.zeros(shape[-1])


def _dense(layer: Any, x: Any) -> Any:
    return x @ layer[0] + layer[1]


def _chain(layers: Any, x: Any, activation: Any) -> Any:
    for layer in layers[:-1]:
        x = activation(_dense(layer, x))
    return _dense(layers[-1], x)


def _convolved(layer: Any, x: Any) -> Any:
    space = "DHW"[5 - x.ndim :]
    numbers = f"N{space}C", f"{space}IO", f"N{space}C"
    return jax.lax.conv_general_dilated(x, layer[0], (1,) * len(space), "SAME", dimension_numbers=numbers) + layer[1]


_gelu = functools.partial(jax.nn.gelu, approximate=False)


@functools.singledispatch
def build(workload: Workload) -> Model:
    def forward(weights: Any, x: Any) -> Any:
        for layer in weights[0]:
            x = jax.nn.relu(_convolved(layer, x))
            rows, height, width, channels = x.shape
            x = x[:, : height // 2 * 2, : width // 2 * 2]
            x = x.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))  # faster than reduce_window
        return _chain(weights[1], x.reshape(len(x), -1), jax.nn.relu if workload.activation == "relu" else jnp.tanh)

    convolutions = [_affine(kernel, kernel, *channels) for *channels, kernel in workload.convolution_sizes()]
    return (convolutions, [_affine(*size) for size in workload.dense_sizes()]), forward


@build.register
def _pinn(workload: Pinn) -> Model:
    def residual(layers: Any, points: Any) -> Any:
        """In forward mode, which suits two inputs."""

        def along(axis: int, function: Any) -> Any:
            return lambda at: jax.jvp(function, (at,), (jnp.zeros_like(at).at[:, axis].set(1),))

        def network(at: Any) -> Any:
            return _chain(layers, at, jnp.tanh)[:, 0]

        (u, u_x), (_, u_xx) = along(0, along(0, network))(points)
        if workload.equation == "wave":
            return along(1, along(1, network))(points)[1][1] - u_xx + u
        return along(1, network)(points)[1] + u * u_x - 0.01 / math.pi * u_xx

    return [_affine(*size) for size in workload.dense_sizes()], residual


@build.register
def _potential(workload: Potential) -> Model:
    def energy(positions: Any, weights: Any) -> Any:
        features, layers = weights[0][None], weights[1]
        apart = positions[:, :, None] - positions[:, None]
        distances = jnp.sqrt(jnp.square(apart).sum(-1, keepdims=True) + 1e-6)
        radial = jnp.exp(-4 * jnp.square(distances - workload.centres.astype(positions.dtype)))
        for first in range(0, len(layers) - 1, 4):
            messages = (_chain(layers[first : first + 2], radial, jnp.tanh) * features[:, None]).sum(2)
            features = features + _chain(layers[first + 2 : first + 4], messages, jnp.tanh)
        return _dense(layers[-1], features).sum()

    features = _weights(workload.atoms, workload.width, scale=1 / workload.atoms)
    weights = features, [_affine(*size) for size in workload.dense_sizes()]
    return weights, lambda weights, positions: -jax.grad(energy)(positions, weights)


@build.register
def _transformer(workload: Transformer) -> Model:
    size, hidden = workload.size, workload.hidden

    def normalized(norm: Any, x: Any) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * norm[0] + norm[1]

    def forward(weights: Any, ids: Any) -> Any:
        tokens, positions, blocks, last_norm, head = weights
        x = tokens[ids] + positions
        for first_norm, split, join, second_norm, network in blocks:
            parts = _dense(split, normalized(first_norm, x)).reshape(*ids.shape, 3, workload.heads, -1)
            attended = jax.nn.dot_product_attention(*jnp.unstack(parts, axis=2), is_causal=True)
            x = x + _dense(join, attended.reshape(x.shape))
            x = x + _chain(network, normalized(second_norm, x), _gelu)
        return _dense(head, normalized(last_norm, x))

    def norm() -> Any:
        return jnp.ones(size), jnp.zeros(size)

    blocks = [
        (norm(), _affine(size, 3 * size), _affine(size, size), norm(), [_affine(size, hidden), _affine(hidden, size)])
        for _ in range(workload.blocks)
    ]
    tables = _weights(workload.tokens, size, scale=1), jnp.zeros((workload.length, size))
    return (*tables, blocks, norm(), _affine(size, workload.tokens)), forward


@build.register
def _lstm(workload: Lstm) -> Model:
    size = workload.size

    def forward(weights: Any, x: Any) -> Any:
        x = x.swapaxes(0, 1)
        for layer, recurrent in weights[0]:

            def step(state: Any, gates: Any, recurrent: Any = recurrent) -> Any:
                entry, forget, change, out = jnp.split(gates + state[0] @ recurrent, 4, -1)
                cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(entry) * jnp.tanh(change)
                return ((hidden := jax.nn.sigmoid(out) * jnp.tanh(cell)), cell), hidden

            gates = _dense(layer, x)
            x = jax.lax.scan(step, (jnp.zeros_like(gates[0, :, :size]),) * 2, gates)[1]
        return _dense(weights[1], x).swapaxes(0, 1)

    layers = [(_affine(inputs, 4 * size), _weights(size, 4 * size)) for inputs in (workload.inputs, size)]
    return (layers, _affine(size, 1)), forward


@build.register
def _fno(workload: Fno) -> Model:
    width, modes = workload.width, workload.modes

    def forward(weights: Any, x: Any) -> Any:
        """One axis at a time, so that only the kept modes go through the second transform."""
        x, (rows, height, across, _) = _dense(weights[0], x), x.shape
        for weight, shortcut in weights[1]:
            spectrum = jnp.fft.fft(jnp.fft.rfft(x.astype(jnp.float32), axis=2)[:, :, :modes], axis=1)
            kept = jnp.concatenate([spectrum[:, :modes], spectrum[:, -modes:]], 1)
            mixed = jnp.einsum("bxyi,xyio->bxyo", kept, jax.lax.complex(*weight.astype(jnp.float32)))
            gap = jnp.zeros((rows, height - 2 * modes, modes, width), mixed.dtype)
            spectrum = jnp.fft.ifft(jnp.concatenate([mixed[:, :modes], gap, mixed[:, modes:]], 1), axis=1)
            x = _gelu(jnp.fft.irfft(spectrum, across, axis=2).astype(x.dtype) + _dense(shortcut, x))
        return _chain(weights[2], x, _gelu)

    layers = [(_weights(2, 2 * modes, modes, width, width, scale=width**-2), _affine(width, width)) for _ in range(4)]
    return (_affine(3, width), layers, [_affine(width, 128), _affine(128, 1)]), forward


@build.register
def _volume(workload: Volume) -> Model:
    def forward(layers: Any, x: Any) -> Any:
        for layer in layers[:-1]:
            x = jax.nn.relu(_convolved(layer, x))
        return _convolved(layers[-1], x)

    return [_affine(3, 3, 3, *size) for size in workload.convolution_sizes()], forward
