"""Dense layers large enough for ranks to share their inputs in place of their gradients."""

import numpy as np
import pytest
from mpi4py import MPI
from support.blocks import in_tiny_blocks

import distnet as dn
from distnet.distributed.strategies.factors import Factors

pytestmark = pytest.mark.mpi
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(115, 170)), RANDOM.normal(size=(115, 3))


def plain():
    return [dn.Dense(170, 211), dn.ReLU(), dn.Dense(211, 200), dn.ReLU(), dn.Dropout(0.2), dn.Dense(200, 3)]


def with_a_layer_used_twice():
    twice = dn.Dense(200, 200)
    return [dn.Dense(170, 200), dn.Tanh(), twice, dn.BatchNorm(200), twice, dn.Dense(200, 3)]


def with_several_rows_a_sample():
    return [dn.Reshape(2, 85), dn.Dense(85, 400), dn.ReLU(), dn.Flatten(), dn.Dense(800, 3)]


def train(layers, data=(X, Y), clip_norm=None, **settings):
    model = dn.Sequential(*layers()).initialize(0).astype(np.float64)
    cost = dn.Cost(model, dn.MSE(), {"*.weight": dn.L2(1e-3)})
    dn.fit(cost, *data, optimizer=dn.SGD(0.05, 0.9, clip_norm=clip_norm), epochs=2, progress=False, **settings)
    return np.concatenate([array.ravel() for array in model.parameters.values()])


@pytest.fixture
def taken(monkeypatch):
    names, record = set(), Factors.record
    monkeypatch.setattr(Factors, "record", lambda self, space: (record(self, space), names.update(self.names)))
    return names


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("batch_size", [6, 108])  # a last batch of one row; factors for the last batch alone
@pytest.mark.parametrize(
    ("layers", "names"),
    [
        (plain, {"0.weight", "2.weight"}),
        (with_a_layer_used_twice, {"0.weight"}),
        (with_several_rows_a_sample, {"1.weight"}),
    ],
)
def test_factors_give_the_weights_of_one_process(layers, names, batch_size, clip_norm, taken):
    found = train(layers, batch_size=batch_size, clip_norm=clip_norm)
    assert taken == names
    np.testing.assert_allclose(
        found, train(layers, batch_size=batch_size, clip_norm=clip_norm, comm=MPI.COMM_SELF), atol=1e-11
    )


def test_uneven_shards_give_what_allreduce_gives(taken):
    own = slice(*[0, 90, 115, 115][dn.world().rank :][:2])
    data = (dn.LocalShard(X[own], Y[own]),)
    with in_tiny_blocks():  # which differ between the ranks
        found = train(plain, data, batch_size=23)
    assert taken
    np.testing.assert_allclose(found, train(plain, data, batch_size=23, strategy="allreduce"), atol=1e-11)


def test_a_gradient_that_overflows_only_in_the_product_is_refused(taken):
    model = dn.Dense(200, 200).initialize(0)
    model.parameters["weight"][0] = 0
    x, before = np.zeros((6, 200), np.float32), model.parameters["weight"].copy()
    x[-1, 0] = 1e30
    with pytest.raises(dn.NonFiniteError, match="step 1"):
        dn.fit(dn.Cost(model, dn.MSE()), x, np.ones((6, 200)), optimizer=dn.SGD(), batch_size=6, epochs=1)
    assert taken and np.array_equal(model.parameters["weight"], before)
