"""The workloads in distnet, as a user would write them."""

import functools
from typing import Any

import numpy as np

import distnet as dn

from ..scientific import Fno, Lstm, Pinn, Potential, Transformer, Volume
from ..workloads import Workload


def _chain(sizes: list[tuple[int, int]], activation: Any) -> list[dn.ParametricFunction]:
    return [layer for size in sizes for layer in (dn.Dense(*size), activation())][:-1]


def _regression(*layers: dn.ParametricFunction) -> dn.Cost:
    return dn.Cost(dn.Sequential(*layers).initialize(0), dn.MSE())


@functools.singledispatch
def build(workload: Workload) -> dn.Cost:
    layers: list[dn.ParametricFunction] = []
    for inputs, outputs, kernel in workload.convolution_sizes():
        layers += [dn.Conv2D(inputs, outputs, kernel, padding="same"), dn.ReLU(), dn.MaxPool2D(2)]
    layers += [dn.Flatten()] if layers else []
    layers += _chain(workload.dense_sizes(), dn.ReLU if workload.activation == "relu" else dn.Tanh)
    return dn.Cost(dn.Sequential(*layers).initialize(0), dn.MSE() if workload.loss == "mse" else dn.CrossEntropy())


class InNumPy(dn.ParametricFunction):
    """A dense workload with no built-in layer."""

    def __init__(self, workload: Workload) -> None:
        self.parameters = build(workload).estimator.parameters.copy()
        self.layers, self.is_rectified = len(workload.widths), workload.activation == "relu"

    def compute(self, x: Any) -> Any:
        for layer in range(self.layers):
            if layer:
                x = np.maximum(x, 0) if self.is_rectified else np.tanh(x)
            x = x @ self.parameters[f"{2 * layer}.weight"] + self.parameters[f"{2 * layer}.bias"]
        return x


@build.register
def _pinn(workload: Pinn) -> dn.Cost:
    def residual(model: Any, points: Any, source: Any) -> Any:
        u = model(points)[:, 0]
        u_x, u_t = dn.derivative(u, points).T
        u_xx = dn.derivative(u_x, points)[:, 0]
        if workload.equation == "wave":
            return (dn.derivative(u_t, points)[:, 1] - u_xx + u - source) ** 2
        return (u_t + u * u_x - 0.01 / np.pi * u_xx - source) ** 2

    return dn.Objective(dn.Sequential(*_chain(workload.dense_sizes(), dn.Tanh)).initialize(0), residual)


class Forces(dn.ParametricFunction):
    def __init__(self, workload: Potential) -> None:
        self.layers = [dn.Dense(*size) for size in workload.dense_sizes()[:-1]]
        self.energy, self.centres = dn.Dense(workload.width, 1, bias=False), workload.centres
        features = np.random.default_rng(0).standard_normal((workload.atoms, workload.width), np.float32)
        self.parameters = {"features": features / workload.atoms}

    def compute(self, positions: Any) -> Any:
        apart = positions[:, :, None] - positions[:, None]
        distances = np.sqrt((apart**2).sum(-1, keepdims=True) + 1e-6)
        radial, features = np.exp(-4 * (distances - self.centres) ** 2), self.parameters["features"][None]
        for first in range(0, len(self.layers), 4):
            a, b, c, d = self.layers[first : first + 4]
            messages = (b(np.tanh(a(radial))) * features[:, None]).sum(2)
            features = features + d(np.tanh(c(messages)))
        return -dn.derivative(self.energy(features), positions)


@build.register
def _potential(workload: Potential) -> dn.Cost:
    return _regression(Forces(workload))


class Positions(dn.ParametricFunction):
    def __init__(self, length: int, size: int) -> None:
        self.parameters = {"weight": np.zeros((length, size), np.float32)}

    def compute(self, x: Any) -> Any:
        return x + self.parameters["weight"]


@build.register
def _transformer(workload: Transformer) -> dn.Cost:
    size, tokens = workload.size, workload.tokens
    blocks = (dn.TransformerBlock(size, workload.heads, workload.hidden, causal=True) for _ in range(workload.blocks))
    first, last = (
        (dn.Embedding(tokens, size), Positions(workload.length, size)),
        (dn.LayerNorm(size), dn.Dense(size, tokens)),
    )
    return dn.Cost(dn.Sequential(*first, *blocks, *last).initialize(0), dn.CrossEntropy())


@build.register
def _lstm(workload: Lstm) -> dn.Cost:
    size = workload.size
    return _regression(dn.LSTM(workload.inputs, size), dn.LSTM(size, size), dn.Dense(size, 1))


@build.register
def _fno(workload: Fno) -> dn.Cost:
    width, layers = workload.width, []
    for _ in range(4):
        spectral = dn.SpectralConv(width, width, (workload.modes,) * 2)
        layers += [dn.Residual(spectral, shortcut=dn.Dense(width, width)), dn.GELU()]
    return _regression(dn.Dense(3, width), *layers, *_chain([(width, 128), (128, 1)], dn.GELU))


@build.register
def _volume(workload: Volume) -> dn.Cost:
    pairs = ((dn.Conv3D(*size, 3, padding="same"), dn.ReLU()) for size in workload.convolution_sizes())
    return _regression(*[layer for pair in pairs for layer in pair][:-1])
