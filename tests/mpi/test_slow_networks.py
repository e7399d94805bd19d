"""Sliced sums, 16-bit gradients and local SGD. tests/hosts runs these across a network too."""

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import arrays_of, assert_close, assert_same_on_every_rank, fit, network, perceptron, table

import distnet as dn
from distnet.distributed.transfer import BFLOAT16, FOUR_BITS, Transfer

pytestmark = pytest.mark.mpi(min_size=2)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def summed(array, compressed, steps=1, rounding=BFLOAT16):
    buffer, total = np.empty_like(array), np.zeros(array.shape)
    with dn.world().operation("sum"):
        transfer = Transfer(dn.world(), buffer, compressed, rounding=rounding)
        for _ in range(steps):
            buffer[...] = array
            transfer.start()
            transfer.finish()
            total += buffer
    assert_same_on_every_rank({"sum": total})
    return total / steps


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 33, 100_003])
def test_sums(size, dtype):
    terms = np.random.default_rng(0).normal(size=(SIZE, size)).astype(dtype)
    exact = terms.sum(0, np.float64)
    np.testing.assert_allclose(summed(terms[RANK], False), exact, rtol=0, atol=30 * np.finfo(dtype).eps)
    once, often = (abs(summed(terms[RANK], True, steps) - exact) for steps in (1, 20))
    assert (once <= 2**-7 * abs(terms).sum(0)).all()
    assert (often <= 2**-7 * abs(terms).sum(0) / 19).all()  # what one sum rounds away, the next one carries
    assert size == 0 or once.max() > 1e-5


@pytest.mark.parametrize("size", [0, 5, 1024, 100_003])
def test_sums_in_four_bits(size):
    terms = np.random.default_rng(0).uniform(-1, 1, (SIZE, size)).astype(np.float32)
    terms[:, 2048:4096] *= 1e-6
    terms[:, 4096:5120], terms[:, 5120:6144], terms[:, ::7] = 1e-42, 0, 0
    exact, bound = terms.sum(0, np.float64), np.full(size, 2.2 * SIZE / 14)
    bound[2048:6144] *= 1e-6
    for steps in (1, 20):
        found = summed(terms[RANK], True, steps, FOUR_BITS)
        assert (abs(found - exact) <= bound / steps).all()
        assert not found[::7].any()


def test_16_bit_gradients_stay_close_to_exact_training(strategy):
    exact, rounded = perceptron(), perceptron()
    fit(exact, optimizer=dn.SGD(0.1), epochs=4, comm=MPI.COMM_SELF)
    fit(rounded, optimizer=dn.SGD(0.1), epochs=4, compression="bfloat16", strategy=strategy)
    assert_same_on_every_rank(arrays_of(rounded))
    assert_close(arrays_of(rounded), arrays_of(exact), tolerance=2e-3)
    assert abs(rounded.parameters["0.weight"] - exact.parameters["0.weight"]).max() > 1e-7


@pytest.mark.parametrize("settings", [{"compression": "bfloat16"}, {"sync_every": 2}, {}], ids=str)
@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_a_refused_step_leaves_no_trace(settings, value, strategy):
    (x, y), results = table(12), []
    for spoils in (False, True):
        model, bad = network(dn.Dense(6, 3)).astype(np.float32), x.copy()
        bad[-2:] = value
        with dn.Trainer(dn.Cost(model, dn.CrossEntropy()), dn.SGD(0.1), strategy=strategy, **settings) as trainer:
            if spoils:
                with pytest.raises(dn.NonFiniteError):
                    trainer.step(bad, np.arange(12) % 3)
            for _ in range(3):
                trainer.step(x, y)
        results.append(arrays_of(model))
    assert_close(*results, tolerance=0)


def local_sgd_by_hand(period, rows, batch_size, epochs):
    """One model and one optimizer for each rank, averaged by the rows that each has seen."""
    x, y = table(rows)
    costs = [dn.Cost(perceptron(), dn.CrossEntropy()) for _ in range(SIZE)]
    optimizers = [dn.SGD(0.1, momentum=0.5) for _ in costs]
    for _ in range(epochs):
        for round_rows in np.split(np.arange(rows), range(period * batch_size, rows, period * batch_size)):
            seen = np.zeros(SIZE)
            for batch in np.split(round_rows, range(batch_size, len(round_rows), batch_size)):
                for rank, own in enumerate(np.array_split(batch, SIZE)):
                    seen[rank] += len(own)
                    if len(own):
                        costs[rank].update(costs[rank].gradients(x[own], y[own]), optimizers[rank])
            for replicas in zip(*(cost.estimator.parameters.values() for cost in costs), strict=True):
                mean = np.average(replicas, 0, seen)
                for replica in replicas:
                    replica[...] = mean
    return arrays_of(costs[0].estimator)


@pytest.mark.parametrize("period", [1, 3, 100])
def test_local_sgd_averages_every_few_steps_and_at_each_epochs_end(period, strategy):
    model = perceptron()
    fit(model, optimizer=dn.SGD(0.1, momentum=0.5), shuffle=False, sync_every=period, strategy=strategy)
    assert_same_on_every_rank(arrays_of(model))
    assert_close(arrays_of(model), local_sgd_by_hand(period, 103, 17, 2))


@pytest.mark.parametrize(
    ("period", "settings", "tolerance"),
    [(3, {}, 1e-5), (8, {}, 0.03), (8, {"compression": "bfloat16"}, 2e-3), (8, {"strategy": "allreduce"}, 1e-5)],
)
def test_local_sgd_in_float32_rounds_only_the_changes_of_long_periods(period, settings, tolerance):
    model = perceptron().astype(np.float32)
    fit(model, optimizer=dn.SGD(0.1, momentum=0.5), shuffle=False, sync_every=period, **settings)
    assert_same_on_every_rank(arrays_of(model))
    assert_close(arrays_of(model.astype(np.float64)), local_sgd_by_hand(period, 103, 17, 2), tolerance)


def test_local_sgd_resumes_and_follows_a_callbacks_weights(shared_folder):
    def shrink(state):
        state.model.parameters["0.weight"][...] *= 0.5

    def run(**settings):
        model = perceptron()
        fit(model, optimizer=dn.SGD(0.1), validation_callback=shrink, epochs=3, **settings)
        assert_same_on_every_rank(arrays_of(model))
        return arrays_of(model)

    assert_close(run(sync_every=1), run(comm=MPI.COMM_SELF))
    run(sync_every=3, max_steps=10, checkpoint=shared_folder)
    assert_close(run(sync_every=3, checkpoint=shared_folder), run(sync_every=3))


def test_local_sgd_that_ends_between_averages_saves_and_returns_the_average(shared_folder):
    model, optimizer = perceptron(), dn.Adam(0.01)
    fit(model, optimizer=optimizer, sync_every=4, max_steps=6, checkpoint=shared_folder)
    assert_same_on_every_rank(arrays_of(model))
    assert_close(arrays_of(dn.load(shared_folder)), arrays_of(model), tolerance=0)
