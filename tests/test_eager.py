"""DISTNET_EAGER=1 shows values, and changes no result."""

import functools
import math
import sys

import numpy as np
import pytest
from support.users_code import WEIGHT, Formula, X, Y, train, trained_in_numpy

import distnet as dn

close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("DISTNET_EAGER", "1")


def test_print_and_breakpoint_show_each_steps_values(capsys, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(np.array(sys._getframe(1).f_locals["w"])))

    def function(x, w):
        if dn.context().training:
            print(w, f"{w[0]:.3f}", float(w.sum()), isinstance(w, np.ndarray))
            breakpoint()
        return x * w

    train(Formula(function))
    close(stops, [WEIGHT, trained_in_numpy(np.multiply, steps=1)])
    assert capsys.readouterr().out.splitlines() == [f"{w} {w[0]:.3f} {w.sum()} True" for w in stops]


def test_arrays_that_the_code_kept_hold_the_values_of_their_step():
    kept = []
    train(Formula(lambda x, w: (kept.append(x * w), x * w)[1]))
    assert isinstance(kept[-1], np.ndarray)
    close(kept[-1], X * trained_in_numpy(np.multiply, steps=1))
    close([kept[-2][0, 0] + 1, kept[-2].sum()], [X[0, 0] * WEIGHT[0] + 1, np.sum(X * WEIGHT)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * w * (2.0 if w.sum() > 1.4 else 3.0),
        lambda x, w: x * w + (x * w)[x > 0].sum(),
        lambda x, w: x * w * float(x.std()) * np.linalg.eigvals(x.T @ x).real.max() / 10,
    ],
)
def test_branches_and_conversions_that_need_no_gradient_run(function):
    train(model := Formula(function))
    close(model.parameters["weight"], trained_in_numpy(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * w / float(w.std()),
        lambda x, w: x * math.exp(w[0]),
        lambda x, w: x * w.tolist(),
        lambda x, w: x * (w - WEIGHT).sum().item(),
        lambda x, w: np.vectorize(math.sin)(x * w),
        lambda x, w: x * np.linalg.eigvals(np.diag(w)).real,
    ],
)
def test_no_gradient_is_lost_through_a_conversion(function):
    close((model := Formula(function)).output(X), function(X, WEIGHT))
    with pytest.raises(dn.TraceError, match=r"(?s)gradient would be lost.*test_eager\.py"):
        train(model)


def test_a_converted_constant_is_one_if_the_code_says_so():
    model = Formula(lambda x, w: x * w / float(dn.stop_gradient(w).std()))
    expected = 2 * ((X * WEIGHT / WEIGHT.std() - Y) * X).sum(0) / X.size / WEIGHT.std()
    close(dn.Cost(model, dn.MSE()).gradients(X, Y)["weight"], expected)


def test_random_numbers_are_those_of_the_compiled_code(monkeypatch):
    def function(x, w):
        noisy = dn.scan(lambda state, item: (state + item * dn.context().normal(len(x)), state), 0 * x[:, 0], x * w)
        return noisy[1] * dn.context().random(x.shape)

    eager = train(Formula(function))["loss"]
    monkeypatch.setenv("DISTNET_EAGER", "0")
    close(eager, train(Formula(function))["loss"])
