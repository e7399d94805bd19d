"""Seeded random programs through the whole compiler. DISTNET_PROGRAMS=1000 tries that many, and all of the table."""

import numpy as np
import pytest
from support.compiled import check_derivatives, check_step, check_values, chosen_programs
from support.users_code import WEIGHT, Formula


@pytest.mark.parametrize(("program", "rows"), chosen_programs(12))
def test_values(program, rows):
    check_values(program, rows)


@pytest.mark.parametrize(("program", "rows"), chosen_programs(4, first=100))
def test_two_derivatives(program, rows):
    check_derivatives(program, rows)


@pytest.mark.parametrize(("program", "rows"), chosen_programs(3, first=200))
def test_float32(program, rows):
    check_values(program, rows, dtype=np.float32)
    check_step(program, rows, dtype=np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * w + np.arange(len(x))[:, None] / len(x),
        lambda x, w: x * w - x.mean(0),
        lambda x, w: np.roll(x * w, 1, 0),
        lambda x, w: (x * w).T,
    ],
)
def test_a_large_output_is_that_of_the_whole_batch_though_it_may_run_in_blocks(function):
    x = np.random.default_rng(0).normal(size=(2500, 3))
    np.testing.assert_allclose(Formula(function).output(x), function(x, WEIGHT), atol=1e-12)
