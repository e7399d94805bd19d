"""A step of seeded random programs, whose 1 to 5 rows are mixed in every way, and equal other sizes by chance."""

import numpy as np
import pytest
from support.compiled import check_step, chosen_programs
from support.users_code import MERGED_AXES, WEIGHT, Formula, train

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
