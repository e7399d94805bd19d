"""Objectives, models with several outputs and losses with parameters, for tests on one rank and on several."""

import numpy as np

import distnet as dn

_random = np.random.default_rng(5)
POINTS, EDGE, KNOWN = _random.uniform(-1, 1, (20, 2)), _random.uniform(-1, 1, (6, 2)), _random.normal(size=(6, 1))
SETS, SIZES = {"inside": POINTS, "edge": (EDGE, KNOWN)}, {"inside": 8, "edge": 4}
VALUES, LABELS = np.sin(POINTS.sum(1, keepdims=True)), (POINTS[:, 0] > 0).astype(int)


def network(outputs=1):
    return dn.Sequential(dn.Dense(2, 4), dn.Tanh(), dn.Dense(4, outputs)).initialize(1).astype(np.float64)


def burgers(model, batch):
    points, (edge, known) = batch["inside"], batch["edge"]
    u = model(points)[:, 0]
    u_x, u_t = dn.derivative(u, points).T
    u_xx = dn.derivative(u_x, points)[:, 0]
    return {"residual": (u_t + u * u_x - 0.01 / np.pi * u_xx) ** 2, "edge": (model(edge) - known) ** 2}


def burgers_by_hand(model, points, edge, known):
    first, bias, second, last = model.parameters.values()
    hidden = np.tanh(points @ first + bias)
    u, slopes = (hidden @ second + last)[:, 0], (1 - hidden**2) * second[:, 0]
    (u_x, u_t), u_xx = first @ slopes.T, (-2 * hidden * slopes) @ first[0] ** 2
    residual = np.mean((u_t + u * u_x - 0.01 / np.pi * u_xx) ** 2)
    return {"residual": residual, "edge": np.mean((np.tanh(edge @ first + bias) @ second + last - known) ** 2)}


def two_sets(model, batch):
    edge, known = batch["edge"]
    return {"inside": model(batch["inside"]) ** 2, "edge": (model(edge) - known) ** 2}


class TwoHeads(dn.ParametricFunction):
    def __init__(self):
        self.inner = network(3)

    def compute(self, x):
        return self.inner(x)[:, :1], self.inner(x)[:, 1:]


class Noisy(dn.Loss):
    def __init__(self):
        self.parameters = {"log_variance": np.zeros(1)}

    def value(self, estimate, target):
        return (estimate - target) ** 2 * np.exp(-self.parameters["log_variance"]) + self.parameters["log_variance"]


def train(cost, *data, **settings):
    """The weights and the history's figures, in one dict."""
    settings = {"optimizer": dn.Adam(0.02), "batch_size": 8, "epochs": 2, "progress": False} | settings
    history = dn.fit(cost, *data, **settings)
    return {name: np.array(values) for name, values in (*cost.trainable.parameters.items(), *history.items())}
