"""A step of seeded random programs, whose 1 to 5 rows are mixed in every way, and equal other sizes by chance."""

import numpy as np
import pytest
from support.blocks import in_tiny_blocks
from support.compiled import check_step, chosen_programs
from support.users_code import MERGED_AXES, WEIGHT, Formula, train

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.mark.parametrize(("program", "rows"), chosen_programs(5, first=300))
def test_a_step(program, rows):
    check_step(program, rows)


@pytest.mark.parametrize("rows", [2, 4, 7])
@pytest.mark.parametrize("function", [function for function, _ in MERGED_AXES])
def test_rows_that_are_merged_with_an_earlier_axis(function, rows):
    x, y = np.random.default_rng(0).normal(size=(2, rows, 4, 3))
    train(model := Formula(function), x, y, batch_size=rows, epochs=1)
    up, down = ([np.mean((function(x, WEIGHT + move) - y) ** 2) for move in by * np.eye(3)] for by in (1e-6, -1e-6))
    np.testing.assert_allclose(model.parameters["weight"], WEIGHT - 0.1 * np.subtract(up, down) / 2e-6, atol=1e-7)


def test_ranks_whose_shares_make_other_blocks_sum_in_one_order():
    def function(x, w):
        y = np.tanh(np.tanh(x * w) @ np.tri(3))
        return (y - y.mean(0)) @ np.tri(3) + x.sum(0) * w

    rows = 2 * dn.world().size + 1  # only the first rank has enough for a region
    x, y = np.random.default_rng(0).normal(size=(2, rows, 3))
    with in_tiny_blocks() as regions:
        train(model := Formula(function), x, y, batch_size=rows, epochs=1)
    assert bool(regions) == (dn.world().rank == 0)
    up, down = ([np.mean((function(x, WEIGHT + move) - y) ** 2) for move in by * np.eye(3)] for by in (1e-6, -1e-6))
    np.testing.assert_allclose(model.parameters["weight"], WEIGHT - 0.1 * np.subtract(up, down) / 2e-6, atol=1e-6)


def test_ranks_use_their_last_runs_buffers_only_if_all_have_them():
    cost, alone = dn.Cost(Formula(np.multiply), dn.MSE()), dn.world().split(dn.world().size)
    expected = dn.Cost(Formula(np.multiply), dn.MSE())
    for run in range(4):
        train(cost)
        if run == 1 and dn.world().rank == 1:
            train(Formula(np.add), comm=alone)
    train(expected, epochs=8, comm=alone)
    np.testing.assert_allclose(cost.estimator.parameters["weight"], expected.estimator.parameters["weight"])
