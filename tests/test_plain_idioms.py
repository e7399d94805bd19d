"""NumPy as people write it, also where its dispatch protocols do not reach."""

import functools
import types

import numpy as np
import pandas as pd
import pytest
import scipy.special
from numpy import asarray
from scipy.special import logsumexp, softmax
from support.users_code import WEIGHT, Formula, X, Y, slopes, train, trained_in_numpy

import distnet as dn

TABLE = np.array([0.5, 2.0])
close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)


def filled(x, w):
    out = np.zeros((len(x), 3))
    same = out
    for column in range(3):
        out[:, column] = x[:, -column] * w[column]
    return same


def accumulated(x, w):
    total = np.ones(x.shape)
    first = total[:, :1]
    total += x * w
    steps, offsets = np.linspace(0, 1, 3), np.array([0.0, 1.0, 2.0])
    steps += np.ones(3)
    offsets *= w
    return total + first * steps + offsets


def with_constants_that_are_still_ordinary(x, w):
    matrix, mask = np.eye(3), np.zeros(3, bool)
    mask[1] = True
    scale = float(np.linalg.eigvals(matrix * 2).real.max()) if mask.any() else 0.0
    matrix[0, 1] = w[0]
    return np.asarray(x) @ matrix * scale + x[:, mask]


def through_a_helper(x, w):
    return filled(np.array(x), w)


IDIOMS = [
    filled,
    accumulated,
    with_constants_that_are_still_ordinary,
    through_a_helper,
    lambda x, w: np.asarray(x * w) + asarray(x, dtype=float),
    lambda x, w: x @ np.array([[w[0], 1, 0], [0, w[1], 0], [w[2], 0, 1]]) + np.full(3, w[0]),
    lambda x, w: w * TABLE[(x > 0).astype(int)] + np.eye(3)[x.argmax(1)] + (np.arange(3.0) ** 2)[x.argsort(1)],
    lambda x, w: softmax(x * w, axis=1) + scipy.special.log_softmax(x * w) + logsumexp(x * w, 0, b=x**2),
    lambda x, w: x * w if isinstance(x, np.ndarray) and isinstance(x.sum(), float) else x,
]


@pytest.mark.parametrize("is_eager", ["0", "1"])
@pytest.mark.parametrize("function", IDIOMS)
def test_it_gives_numpys_values_and_their_gradient(function, is_eager, monkeypatch):
    monkeypatch.setenv("DISTNET_EAGER", is_eager)
    close((model := Formula(function)).output(X), function(X, WEIGHT))
    train(model)
    close(model.parameters["weight"], trained_in_numpy(function))


def test_methods_and_tables_of_a_layer_are_reached_and_left_as_they_were():
    class Looking(dn.ParametricFunction):
        signs = np.array([-1.0, 1.0])

        def __init__(self):
            self.table = TABLE.copy()

        def joined(self, x):
            return np.array([self.table[(x > 0) * 1], self.signs[(x > 0) * 1]])

        def compute(self, x):
            return self.joined(x).sum(0)

    table = (layer := Looking()).table
    close(layer.output(X), np.where(X > 0, 3, -0.5))
    assert layer.table is table
    assert not vars(layer).keys() & {"joined", "signs", "compute"}
    table[1] = 4
    close(layer.output(X), np.where(X > 0, 5, -0.5))


def test_a_loss_and_a_regularizer_are_reached():
    cost = dn.Cost(
        model := Formula(np.multiply),
        lambda estimate, target: (np.asarray(estimate) - np.asarray(target)) ** 2,
        {"weight": lambda weight: np.array(weight) ** 2},
    )
    train(cost, epochs=1)
    close(model.parameters["weight"], trained_in_numpy(np.multiply, steps=1) - 0.2 * WEIGHT)


def test_pandas_leaves_an_operator_to_the_traced_array():
    scales = pd.Series([1.0, 2.0, 3.0])
    close(Formula(lambda x, w: scales * w + x * scales).output(X), (WEIGHT + X) * [1, 2, 3])


class Tied(dn.ParametricFunction):
    def __init__(self, hold, use):
        self.parameters = {"weight": (weight := np.arange(9.0).reshape(3, 3) / 9)}
        self.held, self.use = hold(weight), use

    def compute(self, x):
        return self.use(self.held, x)


@pytest.mark.parametrize("is_eager", ["0", "1"])
@pytest.mark.parametrize(
    ("hold", "use"),
    [
        (np.transpose, lambda held, x: x @ (2 * held)),
        (lambda w: w[::-1, 1], lambda held, x: x * np.exp(held)),
        (lambda w: {"list": [w]}, lambda held, x: x @ (2 * held["list"][0])),
        (lambda w: types.SimpleNamespace(w=w), lambda held, x: x @ held.w.T),
        (lambda w: lambda x: x @ np.tanh(w) * w[1, 1], lambda held, x: held(x)),
    ],
)
def test_other_names_and_views_of_a_parameter_have_its_gradient(hold, use, is_eager, monkeypatch):
    monkeypatch.setenv("DISTNET_EAGER", is_eager)
    model = Tied(hold, use)
    expected = slopes(lambda w: np.mean((use(hold(w), X) - Y) ** 2), model.parameters["weight"])
    close(dn.Cost(model, dn.MSE()).gradients(X, Y)["weight"], expected)


def test_a_layer_takes_numbers_none_and_named_options():
    class Cut(dn.ParametricFunction):
        def compute(self, x, width=3, mask=None, *, scale=1.0):
            return scale * x[:, :width] if mask is None else x

    class Picked(dn.ParametricFunction):
        def compute(self, x, width, mask):
            return x[:, :width] if mask is None else x

    cut, picked = Cut(), Picked()
    close(Formula(lambda x, w: cut(x, width=2, scale=w[0]) + picked(x, 2, None)).output(X), 1.5 * X[:, :2])
    for scale in (2, 3):
        close(cut(X, scale=scale), scale * X)
