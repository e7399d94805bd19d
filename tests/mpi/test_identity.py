"""Ranks that were given different data are refused, however small the difference, and rounding is not one."""

from functools import partial

import numpy as np
import pytest
from mpi4py import MPI
from scipy import sparse
from support.problems import (
    arrays_of,
    assert_close,
    assert_identical,
    fit,
    network,
    noisy_perceptron,
    perceptron,
    table,
)

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
IS_LAST = RANK == SIZE - 1


def test_one_value_beside_a_column_of_times():
    x, y = table(5000)
    x[:, 0] = 1.7e9 + np.arange(5000)
    x[2222, 3] += 0.1 * IS_LAST
    with pytest.raises(dn.MismatchError, match=r"values of x .*column 3"):
        fit(perceptron(), (x, y))


def test_statistics_from_each_ranks_own_rows():
    own = table(seed=RANK)[0]
    with pytest.raises(dn.MismatchError, match="statistics of Standardize 0"):
        fit(network(dn.Standardize(own.mean(0), own.std(0)), dn.Dense(6, 3)))
    with pytest.raises(dn.MismatchError, match="transform's mean"):
        fit(perceptron(), transform=partial(lambda x, y, _random, mean: (x - mean, y), mean=own.mean(0)))


@pytest.mark.parametrize("change", ["a value", "a label", "the order", "the length"])
def test_a_trainers_batch_that_differs_at_any_step_is_refused_and_changes_nothing(change, strategy):
    model, (x, y) = noisy_perceptron(), table(300)
    with dn.Trainer(dn.Cost(model, dn.CrossEntropy()), dn.Adam(), strategy=strategy) as trainer:
        trainer.step(x, y)
        before, rows, own_x, own_y = arrays_of(model), np.arange(300), x.copy(), y.copy()
        if IS_LAST:
            own_x[201, 2] += change == "a value"
            own_y[201] = (y[201] + (change == "a label")) % 3
            rows = {"the order": rows[::-1], "the length": rows[:-1]}.get(change, rows)
        with pytest.raises(dn.MismatchError, match=r"(values|shape) of [xy]"):
            trainer.step(own_x[rows], own_y[rows])
        assert_identical(arrays_of(model), before)
        trainer.step(x.astype(np.float32) if IS_LAST else x, y)
        assert trainer.optimizer.step == 2


def test_shards_are_compared_whole_and_by_their_totals_when_cut_elsewhere(shared_folder):
    def train(cut, label):
        x, y = table(3000)
        y[1777] = label
        own = np.split(np.arange(3000), np.arange(1, SIZE) * cut)[RANK]
        return fit(perceptron(), (dn.LocalShard(x[own], y[own]),), batch_size=1000, checkpoint=shared_folder)

    assert train(500, label=0) == train(500, label=0) == train(600, label=0)
    for cut in (500, 600):
        with pytest.raises(dn.MismatchError, match="values of y"):
            train(cut, label=1)


def test_ranks_that_round_differently_agree_to_go_on_in_mid_epoch():
    model, whole, optimizer, (x, y) = perceptron(), perceptron(), dn.Adam(0.01), table()
    for limit in ({"max_steps": 3}, {"epochs": 2}):
        fit(model, (x * (1 + 1e-15 * RANK), y), optimizer=optimizer, **limit)
    fit(whole)
    assert_close(arrays_of(model), arrays_of(whole))


def test_an_estimators_sparse_rows_are_compared_whole():
    x, y = table(3000)
    x[1777, 2] += IS_LAST
    with pytest.raises(dn.MismatchError, match="values of x"):
        dn.DistnetClassifier(max_iter=1).fit(sparse.csr_array(x), y)


def test_a_large_batch_is_covered_within_a_few_steps_and_whole_at_every_hundredth():
    x, y = table(3000)
    other = x + (np.arange(3000) == 1777)[:, None] * IS_LAST
    with dn.Trainer(dn.Cost(perceptron(), dn.CrossEntropy()), dn.SGD()) as trainer:
        trainer.step(x, y)
        with pytest.raises(dn.MismatchError, match="values of x"):
            [trainer.step(other, y) for _ in range(5)]
        trainer.optimizer.step = 100
        with pytest.raises(dn.MismatchError, match="values of x"):
            trainer.step(other, y)
