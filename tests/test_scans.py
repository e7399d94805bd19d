"""`dn.scan` in compiled training, against the same code on ordinary arrays."""

import functools

import numpy as np
import pytest
from support.users_code import SCANS, WEIGHT, Formula, X, Y, slopes, train, trained_in_numpy

import distnet as dn

close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", SCANS)
def test_training(name):
    train(model := Formula(SCANS[name]))
    close(model.parameters["weight"], trained_in_numpy(SCANS[name]))


@pytest.mark.parametrize("turns", [0, 10_000])
def test_any_length(turns):
    model = Formula(
        lambda x, w: dn.scan(lambda state, item: (state + 1e-4 * item * w, None), x, np.ones((1, turns)))[0]
    )
    close(model.output(X), output := X + turns * 1e-4 * WEIGHT)
    close(dn.Cost(model, dn.MSE()).gradients(X, Y)["weight"], 2e-4 * turns * (output - Y).sum(0) / X.size)


def test_a_second_derivative():
    def slope(x, w):
        return dn.derivative(SCANS["mixing rows"](x, w), x)

    close(Formula(slope).output(X), slopes(lambda x: SCANS["mixing rows"](x, WEIGHT).sum(), X))
    assert dn.check_gradients(dn.Cost(Formula(slope), dn.MSE()), X, Y)


def test_each_turn_draws_its_own_random_numbers():
    drawn = Formula(lambda x, _: dn.scan(lambda state, item: (state, dn.context().random(len(x))), 0.0, x)[1]).output(X)
    assert len(np.unique(drawn)) == X.size


def test_a_batch_norm_in_the_step_keeps_its_statistics_as_in_a_loop():
    class Repeated(dn.ParametricFunction):
        def __init__(self, scans):
            self.norm, self.scans = dn.BatchNorm(3).astype(np.float64), scans

        def compute(self, x):
            if self.scans:
                return dn.scan(lambda state, item: (self.norm(state) + item[:, None], None), x, x)[0]
            return functools.reduce(lambda state, item: self.norm(state) + item[:, None], x.T, x)

    for model in (models := [Repeated(True), Repeated(False)]):
        train(model)
    close(*([*model.parameters.values(), *model.buffers.values()] for model in models))
