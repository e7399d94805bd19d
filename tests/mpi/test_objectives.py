"""Objectives and several outputs are exact on any number of ranks, and rank 0's values count."""

import numpy as np
import pytest
from mpi4py import MPI
from support.objectives import (
    EDGE,
    KNOWN,
    LABELS,
    POINTS,
    SETS,
    SIZES,
    VALUES,
    Noisy,
    TwoHeads,
    burgers,
    network,
    train,
    two_sets,
)
from support.problems import assert_close

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
RANK, SIZE, ALONE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, MPI.COMM_SELF


def own(array):
    return np.array_split(array, SIZE)[RANK]


def test_burgers(strategy):
    def run(**settings):
        return train(
            dn.Objective(network(), burgers),
            SETS,
            batch_size={"inside": 10, "edge": 1},
            validation_data=SETS,
            **settings,
        )

    assert_close(run(strategy=strategy), run(comm=ALONE))


def test_a_resume_inside_an_epoch_on_another_number_of_ranks(shared_folder):
    def run(**settings):
        return train(dn.Objective(network(), two_sets), SETS, batch_size=SIZES, micro_batch_size=4, **settings)

    run(checkpoint=shared_folder, max_steps=1)
    if RANK == 0:
        run(checkpoint=shared_folder, max_steps=2, comm=ALONE)
    dn.world().barrier()
    assert_close(run(checkpoint=shared_folder), run(comm=ALONE))


@pytest.mark.parametrize("is_eager", ["0", "1"])
def test_a_set_may_be_a_shard(is_eager, monkeypatch):
    def run(data, **settings):
        cost = dn.Objective(network(), two_sets)
        with dn.Trainer(cost, dn.SGD(0.1), **settings) as trainer:
            trainer.step(data)
        return train(cost, data, batch_size=20, validation_data=data, **settings)

    monkeypatch.setenv("DISTNET_EAGER", is_eager)
    assert_close(run(SETS | {"edge": dn.LocalShard(own(EDGE), own(KNOWN))}), run(SETS, comm=ALONE))


def test_several_outputs_where_one_rank_alone_has_a_mask():
    def run(*data, **settings):
        cost = dn.Cost(TwoHeads(), (Noisy(), dn.CrossEntropy()))
        return train(cost, *data, batch_size=20, validation_data=data, metrics=(["r2"], []), **settings)

    masked = np.ma.MaskedArray(VALUES, np.arange(20) == 1)
    shard = dn.LocalShard(own(POINTS), (own(VALUES if RANK else masked), own(LABELS)))
    assert_close(run(shard), run(POINTS, (masked, LABELS), comm=ALONE))


class Fourier(dn.ParametricFunction):
    def __init__(self, seed):
        self.matrix, self.scale, self.rank = np.random.default_rng(seed).normal(size=(2, 2)), 1.5 + seed, seed

    def compute(self, x):
        return np.sin(x @ self.matrix * self.scale)


def test_a_layers_unseeded_attributes_are_the_first_ranks():
    first, model = (dn.Sequential(Fourier(seed), network()) for seed in (0, RANK))
    x = np.tile(POINTS, (60, 1))
    np.testing.assert_allclose(dn.predict(model, x), first.output(x), atol=1e-13)
    np.testing.assert_allclose(dn.predict(model, dn.LocalShard(x[: 3 + RANK])), first.output(x[: 3 + RANK]), atol=1e-13)
    cost, expected = dn.Cost(model, dn.MSE()), dn.Cost(first, dn.MSE())
    assert dn.evaluate(cost, POINTS, VALUES)["loss"] == pytest.approx(expected.value(POINTS, VALUES))
    assert_close(train(cost, POINTS, VALUES), train(expected, POINTS, VALUES, comm=ALONE))
    np.testing.assert_allclose(model.output(POINTS), first.output(POINTS), atol=1e-13)
    assert model[0].rank == RANK


def test_the_rank_and_a_shard_are_read_on_the_first_rank_and_stay_as_they_are():
    def run(rank, y, *data, **settings):
        class Shifted(dn.ParametricFunction):
            def compute(self, x):
                return x + rank + y[:2, 0]

        cost = dn.Cost(
            dn.Sequential(Shifted(), network()), lambda estimate, target: (estimate - target - y.mean()) ** 2
        )
        with dn.Trainer(cost, dn.SGD(0.1), **settings) as trainer:
            losses = [trainer.step(*data) for _ in range(2)]
        return train(cost, *data, batch_size=20, **settings) | {
            "losses": np.array(losses),
            "rank": np.array(rank * 1.0),
        }

    y = own(VALUES).copy()
    expected = run(0, np.array_split(VALUES, SIZE)[0], POINTS, VALUES, comm=ALONE) | {"rank": np.array(RANK * 1.0)}
    assert_close(run(RANK, y, dn.LocalShard(own(POINTS), y)), expected)
    assert np.array_equal(y, own(VALUES))


def test_the_first_ranks_values_reach_a_rank_whose_rows_gain_a_mask_later():
    def run(shift, **settings):
        cost = dn.Cost(network(), lambda estimate, y: (estimate - y - shift) ** 2)
        with dn.Trainer(cost, dn.SGD(0.1), micro_batch_size=4, **settings) as trainer:
            return [trainer.step(POINTS, np.ma.MaskedArray(VALUES, np.arange(20) == 11)) for _ in range(2)]

    assert run(0.5 + RANK) == pytest.approx(run(0.5, comm=ALONE), rel=1e-12)


@pytest.mark.parametrize("call", [train, dn.evaluate])
def test_ranks_that_run_other_operations_are_refused(call):
    cost = dn.Objective(network(), lambda m, x: (m(x) - m(x).mean(0)) ** 2 if RANK else m(x) ** 2)
    with pytest.raises(dn.MismatchError, match="other operations"):
        call(cost, POINTS)


def test_drawn_points_and_windows():
    def run(**settings):
        data = {"inside": dn.RandomPoints([-1, 0], [1, 1], 16), "edge": dn.Windows(POINTS, 1)}
        cost = dn.Objective(network(2), two_sets)
        with dn.Trainer(cost, dn.SGD(0.1), **settings) as trainer:
            trainer.step(data)
        return train(cost, data, validation_data=data, **settings)

    assert_close(run(), run(comm=ALONE))


def test_dropout_at_prediction_time():
    model, x = dn.Sequential(dn.Dropout(0.5)), np.ones((1030, 2), np.float32)
    expected = dn.predict(model, x, dropout=True, seed=3, comm=ALONE)
    assert np.array_equal(dn.predict(model, x, dropout=True, seed=3), expected)
    assert np.array_equal(dn.predict(model, dn.LocalShard(own(x)), dropout=True, seed=3), own(expected))
    assert dn.evaluate(dn.Cost(model, dn.MSE()), x, expected, dropout=True, seed=3)["loss"] == 0
