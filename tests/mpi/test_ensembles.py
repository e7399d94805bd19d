"""Ensembles on groups of ranks."""

import time

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import fit, perceptron, table

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)


def prediction_of(member, comm):
    fit(model := perceptron(member), seed=member, comm=comm)
    return dn.predict(model, table()[0], comm=comm)


@pytest.mark.parametrize("members", [1, 2, 5])
def test_an_ensemble_is_that_of_one_process(members):
    group = dn.world().split(members)
    found = group.gather(prediction_of(member, group) for member in group.members)
    expected = [prediction_of(member, MPI.COMM_SELF) for member in range(members)]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


def test_every_rank_works_and_groups_differ_by_one_rank_at_most():
    group = dn.world().split(2)
    sizes = group.gather([group.sum(1)])
    assert sum(sizes) == dn.world().size
    assert max(sizes) - min(sizes) <= 1
    assert dn.world().split(2).communicator is group.communicator


def test_gather_outwaits_the_stall_timeout(monkeypatch):
    group = dn.world().split(2)
    monkeypatch.setattr(dn.world().activity, "timeout", 0.1)
    time.sleep(2.6 * group.members[0])
    assert group.gather(group.members) == [0, 1]


def test_a_wrong_count_of_results_is_refused_on_every_rank():
    group = dn.world().split(2)
    with pytest.raises(ValueError, match=r"a result for each of members \[1\], not 0"):
        group.gather([] if 1 in group.members else ["first"])
    with pytest.raises(ValueError, match="members must be at least 1"):
        dn.world().split(0)
