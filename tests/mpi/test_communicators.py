"""`dn.world()`, and training on communicators of the user's own."""

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import arrays_of, assert_close, fit, noisy_perceptron, perceptron, table

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def test_sum():
    world, triangle = dn.world(), SIZE * (SIZE + 1) // 2
    assert (world.rank, world.size) == (RANK, SIZE)
    assert (world.sum(RANK + 1), world.sum(RANK == 0), world.sum(0.5 if RANK else 1)) == (triangle, 1, (SIZE + 1) / 2)
    for dtype in (np.uint8, np.float16, np.float32, ">f8", np.complex128):
        given = (np.full((4, 3), 80, dtype) * (RANK + 1)).astype(dtype).T[::2]
        np.testing.assert_array_equal(world.sum(given), np.full((2, 4), 80 * triangle))
        assert (given == 80 * (RANK + 1)).all()
    assert world.sum(np.zeros((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("value", [np.zeros(RANK + 1), "text", 1 if RANK else None], ids=["shapes", "text", "None"])
def test_sum_refuses_what_cannot_be_added(value):
    with pytest.raises(dn.MismatchError, match="numbers of one shape"):
        dn.world().sum(value)


@pytest.mark.parametrize("size", [0, 1000, 1024, 3_000_000])
def test_broadcast(size):
    own = {"from": RANK, "content": np.random.default_rng(RANK).bytes(size)}
    assert dn.world().broadcast(own, root=SIZE - 1) == WORLD.bcast(own, root=SIZE - 1)


def test_barrier(shared_folder):
    (shared_folder / str(RANK)).touch()
    dn.world().barrier()
    assert len(list(shared_folder.iterdir())) == SIZE


GROUPINGS = {"copy": (0, RANK), "reversed": (0, -RANK), "odd and even": (RANK % 2, RANK), "alone": (RANK, 0)}


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_groups_train_different_models_at_once(grouping, strategy):
    group, key = GROUPINGS[grouping]

    def train(comm):
        model, (x, y) = noisy_perceptron(), table(40 + group, seed=group)
        fit(model, (x, y), optimizer=dn.Adam(0.01 * (1 + group)), epochs=1 + group, strategy=strategy, comm=comm)
        loss = dn.evaluate(dn.Cost(model, dn.CrossEntropy()), x, y, comm=comm)["loss"]
        return arrays_of(model) | {"loss": np.array(loss), "output": dn.predict(model, x, comm=comm)}

    comm = WORLD.Split(group, key)
    assert_close(train(comm), train(MPI.COMM_SELF))
    comm.Free()


def test_a_scripts_own_messages_are_left_alone():
    request = WORLD.irecv()
    fit(perceptron(), comm=WORLD)
    WORLD.send(RANK, (RANK + 1) % SIZE)
    assert request.wait() == (RANK - 1) % SIZE


@pytest.mark.large
def test_freeing_a_communicator_frees_what_distnet_made_for_it():
    model, x = perceptron(), table(3)[0]
    for _ in range(530):  # four for each would use up MPICH's 2048
        comm = WORLD.Dup()
        assert len(dn.predict(model, x, comm=comm)) == 3
        comm.Free()


@pytest.mark.parametrize("comm", [MPI.COMM_NULL, "world"], ids=["null", "text"])
def test_what_is_no_communicator_is_refused(comm):
    with pytest.raises(TypeError, match="comm must be an mpi4py communicator"):
        fit(perceptron(), comm=comm)
