"""Short ways to make users' layers, and to train them."""

import numpy as np

import distnet as dn

X = np.random.default_rng(0).normal(size=(6, 3))
Y = np.random.default_rng(1).normal(size=(6, 3))
WEIGHT = np.array([0.5, -1.0, 2.0])


class Formula(dn.ParametricFunction):
    """`function(x, weight)` as a layer."""

    def __init__(self, function):
        self.function = function
        self.parameters = {"weight": WEIGHT.copy()}

    def compute(self, x):
        return self.function(x, self.parameters["weight"])


def _steps_first(x):
    return x.swapaxes(0, 1).reshape(-1, 3)


def _rows_first(merged):
    return merged.reshape(4, -1, 3).swapaxes(0, 1)


# Of `x` with shape (rows, 4, 3); and whether they mix the rows.
MERGED_AXES = [
    (lambda x, w: _rows_first(np.tanh(_steps_first(x * w) @ np.tri(3))), False),
    (lambda x, w: _rows_first(_steps_first(x) * w + np.sin(np.arange(4 * len(x)))[:, None]), False),
    (lambda x, w: _rows_first(_steps_first(x) * np.tanh(x * w).reshape(-1, 3)), True),
    (lambda x, w: np.tanh(_steps_first(x * w)).reshape(x.shape), True),
    (lambda x, w: _rows_first(np.cumsum(_steps_first(x * w), 0)), True),
]


class OpaqueSine(dn.ParametricFunction):
    """`sin(x * weight)`, with a gradient of its own."""

    def __init__(self):
        self.parameters = {"weight": WEIGHT.copy()}

    def output(self, x):
        return np.sin(x * self.parameters["weight"])

    def gradients(self, x, output_gradient):
        inner = output_gradient * np.cos(x * self.parameters["weight"])
        return inner * self.parameters["weight"], {"weight": (inner * x).reshape(-1, 3).sum(0)}


def train(cost, x=X, y=Y, **settings):
    """A model stands for its squared error."""
    cost = cost if isinstance(cost, dn.Cost) else dn.Cost(cost, dn.MSE())
    usual = {"optimizer": dn.SGD(0.1), "batch_size": len(X), "epochs": 2, "shuffle": False, "progress": False}
    return dn.fit(cost, x, y, **usual | settings)


def slopes(function, at, step=1e-6):
    """The gradient of `function(at)` by finite differences."""
    moves = step * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([function(at + move) - function(at - move) for move in moves], at.shape) / (2 * step)


def trained_in_numpy(function, x=X, y=Y, steps=2):
    """The weight that `train(Formula(function))` must reach, found without distnet's derivatives."""
    weight = WEIGHT
    for _ in range(steps):
        weight = weight - 0.1 * slopes(lambda weight: np.mean((function(x.copy(), weight.copy()) - y) ** 2), weight)
    return weight


def _nested(x, w):
    def outer(state, item):
        return dn.scan(lambda inner, value: (np.sin(inner + value * item), None), state, x * w)[0], state

    return dn.scan(outer, x[:, 0], x)[1]


def _in_place(x, w):
    total = np.zeros_like(x)

    def step(state, item):
        state *= item[:, None]
        total[:, 1:] += state[:, 1:]
        return state, None

    return dn.scan(step, x * w, x)[0] + total


SCANS = {
    "carries that swap": lambda x, w: dn.scan(lambda s, v: ((s[1], s[0] * v), s[0]), (x[:, 0], x[:, 1]), x * w)[1],
    "mixing rows": lambda x, w: dn.scan(lambda s, v: (np.sin(s - s.mean() + v * v.max()), s), x[:, 0], x * w)[1],
    "one number carried": lambda x, w: dn.scan(lambda s, v: (s + v.mean(), s * v), 0.0, x * w)[1],
    "down the rows": lambda x, w: dn.scan(lambda s, v: (s / 2 + v, s), w, (x * w).T)[1].T,
    "a counter": lambda x, w: dn.scan(lambda s, v: (s + 1, v * w[s] + x[:, s]), 0, x)[1],
    "nested": _nested,
    "in place": _in_place,
}
