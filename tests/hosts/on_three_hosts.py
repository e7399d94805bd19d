"""Checks that need several hosts. test_hosts.py runs them on seven ranks: three, two and two on a host."""

import socket
import time
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import (
    arrays_of,
    assert_close,
    assert_same_on_every_rank,
    fit,
    full_recipe,
    images,
    network,
    residual_network,
    table,
)

import distnet as dn

WORLD, HOST = MPI.COMM_WORLD, socket.gethostname()


def bytes_sent():
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def large(*first):
    """Two buckets of the real size."""
    return network(*first, dn.Dense(6, 300), dn.Tanh(), dn.Dense(300, 300), dn.Tanh(), dn.Dense(300, 3))


def bytes_a_step(model, **settings):
    with dn.Trainer(dn.Cost(model, dn.CrossEntropy()), dn.Adam(), **settings) as trainer:
        trainer.step(*table(14))
        dn.world().barrier()
        before = bytes_sent()
        for _ in range(8):
            trainer.step(*table(14))
        dn.world().barrier()
        return (bytes_sent() - before) / 8


def test_the_hosts_hold_unequal_numbers_of_ranks(capsys):
    assert sorted(np.unique(WORLD.allgather(HOST), return_counts=True)[1]) == [2, 2, 3]
    fit(large(), max_steps=1, progress=True)
    assert WORLD.rank or "(two-level)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "settings", "share"),
    [
        (np.float64, {"micro_batch_size": 7}, 1),
        (np.float32, {"compression": "bfloat16"}, 1 / 2),
        (np.float32, {"sync_every": 4}, 1 / 4),
        (np.float32, {"sync_every": 8}, 4.5 / 32 / 8),
    ],
)
def test_a_gradient_crosses_the_network_once_for_each_host(dtype, settings, share):
    model = large().astype(dtype)
    each_step = bytes_a_step(model, **settings)
    least = 2 * (3 - 1) / 3 * share * sum(array.nbytes for array in model.parameters.values())
    assert 0.95 * least < each_step < 1.1 * least + 5000


def test_a_small_batch_sends_its_rows_in_place_of_a_large_gradient():
    rows = 2 * WORLD.allgather(HOST).count(HOST)
    factors, small_layers = (3 - 1) * rows * (300 + 300) * 8, 3303 * 8
    assert factors < bytes_a_step(large().astype(np.float64)) < 1.1 * factors + 3 * small_layers


def test_buckets_travel_while_backward_is_still_running():
    class Waiting(dn.ParametricFunction):
        """The last in backward. It makes no call to MPI, and goes on once its host has sent its share."""

        def __init__(self):
            self.parameters, self.sent = {"shift": np.zeros(6)}, []

        def output(self, x):
            self.before = bytes_sent()
            return x + self.parameters["shift"]

        def gradients(self, x, output_gradient):
            deadline = time.monotonic() + (20 if self.sent else 0)  # the first step may only record
            while bytes_sent() - self.before < 800_000 and time.monotonic() < deadline:
                time.sleep(0.002)
            self.sent.append(bytes_sent() - self.before)
            return output_gradient, {"shift": output_gradient.sum(0)}

    fit(large(waiting := Waiting()), table(900), batch_size=900, epochs=3)  # too many rows to send in its place
    assert min(waiting.sent[1:]) >= 800_000  # more than the first half of the sum, which the main thread starts


def test_shards_whose_ranks_record_at_different_steps_do_not_wait_for_each_other():
    """Batch norm's sums come between the buckets, and some ranks have no rows."""

    def run(data, **settings):
        model = large(dn.Dense(6, 6), dn.BatchNorm(6))
        with dn.Trainer(dn.Cost(model, dn.CrossEntropy()), dn.SGD(0.1), **settings) as trainer:
            for step in range(4):
                trainer.step(*data(step))
        return arrays_of(model)

    def shard(step):
        edges = [0, 3, 3, 5 + step, 9, 9 + step % 2, 12, 14]
        return [dn.LocalShard(*(array[edges[WORLD.rank] : edges[WORLD.rank + 1]] for array in table(14)))]

    assert_close(run(shard), run(lambda _: table(14), comm=MPI.COMM_SELF))


def test_float32_at_the_real_bucket_size_is_identical_on_all_hosts_and_from_run_to_run():
    def run():
        model = network(residual_network(), dn.Dense(3, 400), dn.Tanh(), dn.Dense(400, 400), dn.Dense(400, 3))
        fit(model.astype(np.float32), images(), optimizer=dn.LAMB(0.01, clip_norm=0.5), max_steps=5)
        return arrays_of(model)

    assert_same_on_every_rank(first := run())
    assert_close(run(), first, tolerance=0)


def test_a_checkpoint_moves_between_strategies(shared_folder):
    one_host = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    full_recipe(checkpoint=shared_folder, max_steps=4)
    if 0 in one_host.allgather(WORLD.rank):
        full_recipe(checkpoint=shared_folder, max_steps=9, comm=one_host)
    full_recipe(checkpoint=shared_folder, max_steps=12, strategy="allreduce")
    assert_close(full_recipe(checkpoint=shared_folder, epochs=3), full_recipe(epochs=3, comm=MPI.COMM_SELF))


def test_shared_loads_once_on_each_host():
    calls = []
    x = dn.shared(lambda: calls.append(HOST) or np.full(3, int(HOST[-1])))
    assert sorted(WORLD.allreduce(calls)) == sorted(set(WORLD.allgather(HOST)))
    assert x.tolist() == [int(HOST[-1])] * 3


def test_predict_fills_each_hosts_own_file(shared_folder):
    (x, _), model, path = table(), large(), shared_folder / f"{HOST}.npy"
    dn.shared(lambda: np.save(path, np.zeros((len(x), 3))))
    dn.predict(model, x, out=np.load(path, mmap_mode="r+"))
    np.testing.assert_allclose(np.load(path), model.output(x), atol=1e-12)
