"""L-BFGS, rate factors, averages and step hooks on several ranks."""

import numpy as np
import pytest
from mpi4py import MPI
from support.optimizing import RUNS, one_step
from support.problems import arrays_of, assert_close, assert_same_on_every_rank, perceptron, table

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
WORLD = MPI.COMM_WORLD


@pytest.mark.parametrize("strategy", ["auto", "allreduce"])
@pytest.mark.parametrize("run", RUNS)
def test_ranks_give_the_result_of_one(run, strategy):
    found = run(strategy=strategy)
    assert_same_on_every_rank(found)
    assert_close(found, run(comm=MPI.COMM_SELF))


@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_on_other_rank_counts(run, shared_folder):
    for ranks in (WORLD.size, 1, 2, WORLD.size, 1):
        comm = WORLD.Split(WORLD.rank < ranks)
        if WORLD.rank < ranks:
            one_step(run, shared_folder, comm=comm)
        comm.Free()
        WORLD.Barrier()
    assert_close(run(checkpoint=shared_folder), run(comm=MPI.COMM_SELF))


@pytest.mark.parametrize("build", [dn.LBFGS, lambda: dn.Adam(0.05, average=0.7)])
def test_a_trainer_gives_the_result_of_one_rank(build):
    def trained(comm):
        cost, (x, y), losses = dn.Cost(perceptron(), dn.CrossEntropy()), table(), []
        with dn.Trainer(cost, build(), comm=comm) as trainer:
            for rows in (103, 103, 1, 50, 50):
                losses.append(trainer.step(x[:rows], y[:rows]))
                with trainer.averaged():
                    losses.append(dn.evaluate(cost, x, y, comm=comm)["loss"])
        return arrays_of(cost.estimator) | {"losses": np.array(losses)}

    assert_close(trained(None), trained(MPI.COMM_SELF))


def test_lbfgs_backs_off_where_one_ranks_rows_give_nan():
    def trained(comm):
        model = dn.Dense(1, 1, bias=False).astype(np.float64)
        model.parameters["weight"] = np.zeros((1, 1))
        cost = dn.Objective(model, lambda model, x: -np.log(1 - model(x)) - 3 * model(x))
        x = np.array([[0.1], [0.2], [0.3], [4.0]])
        dn.fit(cost, x, optimizer=dn.LBFGS(), batch_size=4, epochs=10, progress=False, comm=comm)
        return arrays_of(model)

    assert_close(trained(None), trained(MPI.COMM_SELF))
