"""Seeded random programs through the whole compiler. DISTNET_PROGRAMS=1000 tries that many, and all of the table."""

import numpy as np
import pytest
from support.compiled import check_derivatives, check_step, check_values, chosen_programs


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
