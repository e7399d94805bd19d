"""Scans, random numbers, and opaque and traced layers inside each other, on ranks that may have no rows."""

import numpy as np
import pytest
from mpi4py import MPI
from support.users_code import SCANS, Formula, OpaqueSine, X, Y, train

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)


class Using(dn.ParametricFunction):
    def __init__(self, inner, function):
        self.inner, self.function = inner, function

    def compute(self, x):
        return self.function(self.inner, x)


class WithForward(dn.ParametricFunction):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x, context):
        return self.inner.forward(x, context)


class WithGradients(dn.ParametricFunction):
    def __init__(self, inner):
        self.inner = inner

    def output(self, x):
        return self.inner.output(x)

    def gradients(self, x, output_gradient):
        by_input, named = self.inner.gradients(x, output_gradient)
        return by_input, {f"inner.{name}": gradient for name, gradient in named.items()}


def centred(x, w):
    return np.sin(x * w - x.mean(0))


def repeated(layer, x):
    return dn.scan(lambda state, item: (layer(state) + item[:, None], None), x, x)[0]


def noisy(x, w):
    return x * w * dn.context().random(x.shape) + dn.context().normal(3) + dn.context().step


MODELS = {
    "a scan that mixes rows": lambda: Formula(SCANS["mixing rows"]),
    "a scan down the rows": lambda: Formula(SCANS["down the rows"]),
    "random numbers in a scan": lambda: Using(Formula(noisy), repeated),
    "opaque in a scan": lambda: Using(OpaqueSine(), repeated),
    "opaque around a mean": lambda: Using(OpaqueSine(), lambda layer, x: layer(layer(x) - x.mean(0))),
    "random numbers in forward": lambda: WithForward(Formula(noisy)),
    "a mean in forward": lambda: WithForward(Formula(centred)),
    "a roll in gradients": lambda: WithGradients(Formula(lambda x, w: np.roll(x * w, 1, 0))),
}


def assert_as_on_one_rank(make, rows=2):
    def results(comm):
        history = train(model := make(), X[:rows], Y[:rows], comm=comm)
        score = dn.evaluate(dn.Cost(model, dn.MSE()), X[:rows], Y[:rows], comm=comm)["loss"]
        return [*history["loss"], score, *model.parameters["inner.weight" if hasattr(model, "inner") else "weight"]]

    np.testing.assert_allclose(results(None), results(MPI.COMM_SELF), rtol=1e-10)


@pytest.mark.parametrize("name", MODELS)
def test_with_fewer_rows_than_ranks(name):
    assert_as_on_one_rank(MODELS[name])


def test_eager_code_sees_the_global_batch(monkeypatch):
    monkeypatch.setenv("DISTNET_EAGER", "1")
    assert_as_on_one_rank(lambda: Formula(lambda x, w: np.asarray(x * w) / (float(x.std()) if x.sum() else 1)), 5)


def test_bfloat16_gives_one_result_on_any_number_of_ranks():
    x = np.random.default_rng(0).normal(size=(40, 64)).astype(np.float32)

    def weights(comm):
        model = dn.Sequential(dn.Dense(64, 64), dn.ReLU(), dn.Dense(64, 64)).initialize(0)
        train(model, x, x, batch_size=40, epochs=1, precision="bfloat16", comm=comm)
        return model.parameters["0.weight"]

    np.testing.assert_allclose(weights(None), weights(MPI.COMM_SELF), atol=1e-6)
