"""A step of seeded random programs, whose 1 to 5 rows are mixed in every way, and equal other sizes by chance."""

import pytest
from support.compiled import check_step, chosen_programs

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.mark.parametrize(("program", "rows"), chosen_programs(5, first=300))
def test_a_step(program, rows):
    check_step(program, rows)
