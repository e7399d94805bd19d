"""Sources, shared arrays and shards on real ranks."""

import itertools
import socket
import types
from typing import NamedTuple

import numpy as np
import pytest
from mpi4py import MPI
from support.rows import Counting, batches_of, classes, classifier, flat, numbered, trained

import distnet as dn
from distnet.distributed import memory
from distnet.training.evaluation import evaluation

pytestmark = pytest.mark.mpi
WORLD, ALONE = MPI.COMM_WORLD, MPI.COMM_SELF
X, Y = classes()
SPLITS = {"uneven": [0, 150, 190], "first empty": [0, 0, 100], "last empty": [0, 203, 203], "one row": [0, 1, 2]}


def own_rows(split):
    return slice(*[*SPLITS[split][: WORLD.size], len(X)][WORLD.rank : WORLD.rank + 2])


def shard(split, *arrays):
    rows = own_rows(split)
    return dn.LocalShard(*(array[rows] if rows.stop > rows.start else [] for array in arrays))


def saved_once(array, path):
    if WORLD.rank == 0:
        np.save(path, array)
    dn.world().barrier()
    return path


@pytest.mark.parametrize("kind", ["path", "parts", "own", "chunked"])
def test_a_source_gives_the_result_of_one_process(kind, shared_folder):
    path = saved_once(X.astype(np.uint8), shared_folder / "x.npy")
    parts = dn.Concatenated(X[:7], np.load(path, mmap_mode="r")[7:])
    x = {"path": path, "parts": parts, "own": Counting(X), "chunked": Counting(X, 16)}[kind]
    np.testing.assert_allclose(trained(x, Y), trained(x, Y, comm=ALONE), atol=1e-12)
    cost = classifier()
    assert dn.evaluate(cost, x, Y) == pytest.approx(dn.evaluate(cost, X, Y, comm=ALONE), rel=1e-12)
    np.testing.assert_allclose(dn.predict(cost.estimator, x), cost.estimator.output(X), atol=1e-13)


def test_ranks_must_agree_on_the_chunks_and_on_the_order_of_files():
    with pytest.raises(dn.MismatchError, match="chunks"):
        trained(Counting(X, 16 + WORLD.rank), Y)
    parts = [Counting(part, 10) for part in np.split(X[:200], 4)]
    with pytest.raises(dn.MismatchError, match="values of x"):
        trained(dn.Concatenated(parts[0], *parts[1:][:: -1 if WORLD.rank else 1]), Y[:200])


def test_a_file_that_one_rank_lacks_is_refused_on_all(shared_folder):
    path = saved_once(X, shared_folder / "x.npy")
    with pytest.raises(FileNotFoundError, match=f"absent.npy on host {socket.gethostname()}"):
        trained(shared_folder / "absent.npy" if WORLD.rank == 1 else path, Y)


def test_a_bad_mapped_row_is_refused_on_all_ranks_before_its_update(shared_folder):
    x, cost = X.copy(), classifier()
    x[127] = np.nan
    with pytest.raises(dn.NonFiniteError, match=rf"step 4 .* row 127 of x .*rank {WORLD.size - 1}"):
        path = saved_once(x, shared_folder / "x.npy")
        dn.fit(cost, path, Y, optimizer=dn.Adam(0.01), batch_size=32, epochs=1, shuffle=False)
    np.testing.assert_allclose(flat(cost), trained(X, Y, shuffle=False, max_steps=3, comm=ALONE), atol=1e-12)


@pytest.mark.parametrize("is_one_file", [True, False])
def test_predict_fills_memory_maps_in_rounds(is_one_file, shared_folder, monkeypatch):
    monkeypatch.setattr(evaluation, "_ROUND_BYTES", 1)
    x, model = classes(30_001)[0], classifier().estimator
    path = saved_once(np.zeros((len(x), 3)), shared_folder / "out.npy")
    if not is_one_file:
        np.save(path := shared_folder / f"{WORLD.rank}.npy", np.zeros((len(x), 3)))
    out = np.load(path, mmap_mode="r+")
    assert dn.predict(model, x, out=out) is out
    np.testing.assert_allclose(np.load(path), model.output(x), atol=1e-13)


class Pair(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def test_shared_loads_once_and_keeps_the_structure():
    calls, kept = [], X.copy()

    def load():
        calls.append(WORLD.rank)
        odd = [np.asfortranarray(X), X[::-3, 1], X[:0], np.array(2.5), np.array(["a", "bc"]), X.astype(">f2")]
        return {"train": Pair(kept, Y.copy()), "odd": odd, "about": types.SimpleNamespace(name="rows", mean=X.mean(0))}

    data = dn.shared(load)
    assert WORLD.allreduce(calls) == [0]
    np.testing.assert_array_equal(kept, X)
    expected = load()
    pairs = [(data["train"].x, X), (data["about"].mean, X.mean(0)), *zip(data["odd"], expected["odd"], strict=True)]
    for given, wanted in pairs:
        np.testing.assert_array_equal(given, wanted, strict=True)
        assert not given.flags.writeable
    assert data["about"].name == "rows"
    np.testing.assert_allclose(trained(*data["train"]), trained(X, Y, comm=ALONE), atol=1e-12)


def test_shared_slices_and_windows_of_one_array_take_no_more_room():
    def load():
        series = np.arange(1000.0)
        return series[:800], series[800:], series[::-1], np.lib.stride_tricks.sliding_window_view(series, 50)

    shared = dn.shared(load)
    for given, wanted in zip(shared, load(), strict=True):
        np.testing.assert_array_equal(given, wanted)
        assert np.shares_memory(given, shared[2])


def test_shared_passes_on_an_error_in_load():
    with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
        dn.shared(lambda: np.load("absent.npy"))


def test_ranks_that_cannot_share_memory_get_copies_and_the_same_result(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(memory, "_open", refuse)
    data = dn.shared(lambda: (X.copy(), Y.copy()))
    np.testing.assert_allclose(trained(*data), trained(X, Y, comm=ALONE), atol=1e-12)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("micro_batch_size", [None, 7])
def test_every_row_of_every_shard_has_equal_weight(split, micro_batch_size):
    """Whatever the batches, a cost that is linear in the weight moves it by the sum of the rows."""

    class Mean(dn.Loss):
        def value(self, estimate, target):
            return 1e6 + estimate

        def gradient(self, estimate, target):
            return np.ones_like(estimate)

    model, rows = dn.Dense(len(X), 1).initialize(0).astype(np.float64), shard(split, np.eye(len(X)), np.zeros(len(X)))
    before = model.parameters["weight"].copy()
    settings = {"batch_size": 29, "epochs": 2, "micro_batch_size": micro_batch_size}
    dn.fit(dn.Cost(model, Mean()), rows, optimizer=dn.SGD(29.0), **settings)
    np.testing.assert_allclose(before - model.parameters["weight"], 2, atol=1e-12)


@pytest.mark.parametrize("split", SPLITS)
def test_shards_in_one_batch_equal_the_whole(split):
    weights = X[:, 0] + 1

    def run(*data, **settings):
        model = dn.Sequential(dn.Dense(6, 8), dn.BatchNorm(8), dn.Dropout(0.3), dn.Dense(8, 3))
        cost = dn.Cost(model.initialize(0).astype(np.float64), dn.CrossEntropy())
        history = dn.fit(cost, *data, optimizer=dn.SGD(0.1), batch_size=999, epochs=3, shuffle=False, **settings)
        return np.concatenate([flat(cost), history["loss"], history["val_loss"], history["val_accuracy"]])

    np.testing.assert_allclose(
        run(shard(split, X, Y, weights), validation_data=shard(split, X, Y)),
        run(X, Y, sample_weight=weights, validation_data=(X, Y), comm=ALONE),
        atol=1e-12,
    )


@pytest.mark.parametrize("split", SPLITS)
def test_evaluate_predict_and_step_take_shards(split):
    cost, alone = classifier(), classifier()
    assert dn.evaluate(cost, shard(split, X, Y)) == pytest.approx(dn.evaluate(cost, X, Y, comm=ALONE), rel=1e-12)
    own = dn.predict(cost.estimator, shard(split, X))
    np.testing.assert_allclose(own, cost.estimator.output(X)[own_rows(split)], atol=1e-13, strict=True)
    with dn.Trainer(cost, dn.Adam()) as trainer, dn.Trainer(alone, dn.Adam(), comm=ALONE) as reference:
        for _ in range(3):
            assert trainer.step(shard(split, X, Y)) == pytest.approx(reference.step(X, Y), rel=1e-12)
    np.testing.assert_allclose(flat(cost), flat(alone), atol=1e-12)


def test_an_empty_shard_need_not_know_that_there_are_several_inputs():
    def run(*data, **settings):
        first, second = dn.Input(), dn.Input()
        model = dn.Graph((first, second), dn.Dense(6, 3)(dn.Add()(first, second))).initialize(0).astype(np.float64)
        return dn.fit(
            dn.Cost(model, dn.CrossEntropy()), *data, optimizer=dn.SGD(), batch_size=999, epochs=2, **settings
        )

    rows = dn.LocalShard((X, X), Y) if WORLD.rank == 1 else dn.LocalShard([], [])
    assert run(rows)["loss"] == pytest.approx(run((X, X), Y, comm=ALONE)["loss"], rel=1e-12)


def test_unfit_shards_are_refused_on_every_rank():
    with pytest.raises(ValueError, match="empty"):
        trained(dn.LocalShard([], []))
    with pytest.raises(dn.MismatchError, match=r"rank 1 has .*\(5,\)"):
        trained(dn.LocalShard(X[:, : 6 - WORLD.rank], Y))
    with pytest.raises(dn.MismatchError, match="LocalShard"):
        trained(*([dn.LocalShard(X, Y)] if WORLD.rank else [X, Y]))
    with pytest.raises(ValueError, match="7"):
        trained(dn.LocalShard(X, Y + 7 * (WORLD.rank == 1) * (Y == 0)))


def test_the_same_shards_resume_exactly_and_other_data_is_refused(shared_folder):
    rows = shard("uneven", X, Y)
    trained(rows, max_steps=10, checkpoint=shared_folder)
    with pytest.raises(dn.MismatchError, match="values of x"):
        trained(shard("uneven", X[::-1], Y), checkpoint=shared_folder)
    np.testing.assert_allclose(trained(rows, checkpoint=shared_folder), trained(rows), atol=1e-12)


def test_another_split_resumes_from_the_start_of_the_unfinished_epoch(shared_folder):
    x, y = numbered(0, len(X))
    settings = {"batch_size": 32, "epochs": 2, "checkpoint": shared_folder}
    batches_of(shard("uneven", x, y), max_steps=10, **settings)
    if WORLD.rank == 0:
        resumed = batches_of(dn.LocalShard(x, y), comm=ALONE, **settings)
        assert sorted(itertools.chain(*resumed)) == list(range(len(X)))
