"""However rows are stored, training, evaluation and prediction see the same ones."""

import mmap
import os
import resource
import socket
import threading
import time
import tracemalloc

import numpy as np
import pytest
import zarr
from support.rows import Counting, classes, classifier, flat, trained

import distnet as dn
from distnet.data import feed, prefetch, sources

X, Y = classes()


def saved(array, path):
    np.save(path.with_suffix(".npy"), array)
    return path.with_suffix(".npy")


def hdf5_file(*arguments):
    import h5py

    return h5py.File(*arguments)


def in_hdf5(array, path, **settings):
    with hdf5_file(path, "w") as file:
        file.create_dataset("rows", data=array, **settings)
    return hdf5_file(path)["rows"]


def in_zarr(array, path, **settings):
    zarr.create_array(path, data=array, **settings)
    return zarr.open_array(path, mode="r")


def misaligned(array, path):
    path.write_bytes(b"abc" + array.tobytes())
    return np.memmap(path, array.dtype, "r", 3, array.shape)


def in_parts(array, path):
    return dn.Concatenated(
        saved(array[:50].astype(np.uint8), path),
        saved(array[:0], path.with_name(path.name + "-empty")),
        array[50:51].tolist(),
        in_hdf5(array[51:120], path),
        dn.Concatenated([Counting(array[120:150]), array[150:]]),
    )


def chunks(array, rows=16):
    return (rows, *array.shape[1:])


IN_ANY_ORDER = {
    "path": saved,
    "path as text": lambda array, path: str(saved(array, path)),
    "memory map": lambda array, path: np.load(saved(array, path), mmap_mode="r"),
    "Fortran order": lambda array, path: saved(np.asfortranarray(array), path),
    "reversed view": lambda array, path: np.load(saved(array[::-1], path), mmap_mode="r")[::-1],
    "strided view": lambda array, path: np.load(saved(array.repeat(2, -1), path), mmap_mode="r")[..., ::2],
    "field of records": lambda array, _: np.array(
        [(0, row) for row in array], [("flag", "u1"), ("row", array.dtype, array.shape[1:])]
    )["row"],
    "misaligned": misaligned,
    "HDF5": in_hdf5,
    "big-endian HDF5": lambda array, path: in_hdf5(array.astype(">i2"), path),
    "own source": lambda array, _: Counting(array),
    "parts": in_parts,
}
CHUNKED = {
    "gzip HDF5": lambda array, path: in_hdf5(array, path, chunks=chunks(array), compression="gzip"),
    "Zarr": lambda array, path: in_zarr(array.astype(np.uint8), path, chunks=chunks(array)),
    "sharded Zarr": lambda array, path: in_zarr(array, path, chunks=chunks(array), shards=chunks(array, 64)),
    "Zarr 2": lambda array, path: in_zarr(array.astype(">f4"), path, chunks=chunks(array), zarr_format=2),
    "chunked parts": lambda array, path: dn.Concatenated(
        in_zarr(array[:96], path, chunks=chunks(array)), Counting(array[96:], 16)
    ),
}


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Large data is never converted whole, and takes many blocks."""
    if request.param == "large":
        monkeypatch.setattr(sources, "_MOST_BYTES_REORDERED", 0)
        monkeypatch.setattr(feed, "_MOST_BLOCK_STEPS", 2)


@pytest.mark.parametrize("kind", IN_ANY_ORDER)
def test_gives_the_batches_of_the_array_in_memory(kind, tmp_path, any_size):
    x, y = IN_ANY_ORDER[kind](X, tmp_path / "x"), IN_ANY_ORDER[kind](Y, tmp_path / "y")
    np.testing.assert_array_equal(trained(x, y), trained(X, Y))


@pytest.mark.parametrize("kind", CHUNKED)
def test_chunked_stores_train_alike(kind, tmp_path):
    x, y = CHUNKED[kind](X, tmp_path / "x"), CHUNKED[kind](Y, tmp_path / "y")
    np.testing.assert_array_equal(trained(x, y), trained(Counting(X, 16), Y))
    np.testing.assert_array_equal(trained(x, y, shuffle=False), trained(X, Y, shuffle=False))


@pytest.mark.parametrize("kind", IN_ANY_ORDER | CHUNKED)
def test_evaluate_and_predict_read_every_source(kind, tmp_path):
    store, cost = (IN_ANY_ORDER | CHUNKED)[kind], classifier()
    x, y = store(X, tmp_path / "x"), store(Y, tmp_path / "y")
    assert dn.evaluate(cost, x, y) == pytest.approx(dn.evaluate(cost, X, Y), rel=1e-12)
    np.testing.assert_allclose(dn.predict(cost.estimator, x), cost.estimator.output(X), atol=1e-13)


@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "<i4", ">i8", "f2", ">f2", "f4", ">f4", ">f8", "g", "?"])
def test_every_type_and_byte_order(dtype, tmp_path, any_size):
    x, y = X.astype(dtype), Y.astype(dtype)
    expected = trained(x.astype(np.float64), y.astype(np.int64))
    np.testing.assert_array_equal(trained(x, y), expected)
    np.testing.assert_array_equal(trained(saved(x, tmp_path / "x"), saved(y, tmp_path / "y")), expected)


def test_several_inputs_and_weights_may_each_be_stored_their_own_way(tmp_path):
    def run(x, y, weights):
        ids, values = dn.Input(), dn.Input()
        joined = dn.Concatenate()(dn.Embedding(3, 2)(ids), values)
        cost = dn.Cost(dn.Graph((ids, values), dn.Dense(8, 3)(joined)).initialize(0), dn.CrossEntropy())
        dn.fit(cost, x, y, sample_weight=weights, optimizer=dn.SGD(), batch_size=32, epochs=1, progress=False)
        return flat(cost)

    ids, weights = Y[::-1].astype(np.uint8), X[:, 0]
    stored = (saved(ids, tmp_path / "ids"), in_hdf5(X, tmp_path / "x")), Counting(Y), saved(weights, tmp_path / "w")
    np.testing.assert_array_equal(run(*stored), run((ids, X), Y, weights))


@pytest.mark.parametrize("dtype", ["u1", "f2", ">f4"])
def test_a_large_array_is_converted_a_batch_at_a_time(dtype):
    x, y, cost = np.ones((200_000, 500), dtype), np.zeros(200_000, np.uint8), classifier(500)
    dn.fit(cost, x[:100], y[:100], optimizer=dn.SGD(), batch_size=64, max_steps=1, progress=False)
    tracemalloc.start()
    dn.fit(cost, x, y, optimizer=dn.SGD(), batch_size=64, max_steps=600, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


def test_a_trillion_rows_need_no_index():
    class Endless(dn.Source):
        def __init__(self, *shape):
            self.shape, self.dtype, self.highest = (10**12, *shape), np.uint8, 0

        def read(self, rows):
            self.highest = max(self.highest, rows[-1])
            return np.zeros((len(rows), *self.shape[1:]), np.uint8)

    trained(x := Endless(6), Endless(), max_steps=3)
    assert 0.9e12 < x.highest < 1e12


def test_the_next_rows_are_read_while_a_step_runs(monkeypatch):
    monkeypatch.setattr(feed, "_MOST_BLOCK_STEPS", 1)
    x, rows_read = Counting(X), []

    def wait_for_the_next_batch(batch, y, random):
        deadline = time.monotonic() + 10
        while len(x.reads) > 1 and sum(map(len, x.reads[1:])) < 64 and time.monotonic() < deadline:
            time.sleep(0.001)
        rows_read.append(sum(map(len, x.reads[1:])))
        return batch, y

    trained(x, Y, transform=wait_for_the_next_batch, max_steps=1)
    assert rows_read[-1] == 64
    assert x.threads - {threading.get_ident()}


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_the_pages_of_coming_rows_are_fetched_from_a_mapped_file(fits_in_memory, tmp_path, monkeypatch):
    x, asked = np.load(saved(np.zeros((3000, 1100)), tmp_path / "x"), mmap_mode="r"), []
    madvise, rows = prefetch._madvise, np.array([2999, 7, 1500, 0, 8])
    monkeypatch.setattr(prefetch, "_madvise", lambda *call: asked.append((*call, madvise(*call))))
    if not fits_in_memory:
        monkeypatch.setattr(os, "sysconf", lambda _: 1000)
    advisor = prefetch.PageAdvisor([dn.Concatenated(np.zeros((5, 1100)), x[5:1000], x[1000:])])
    assert advisor.is_needed()
    advisor.announce(rows)
    advisor.close()
    assert {status for *_, status in asked} == {0}
    spans = [(start, start + size) for start, size, advice, _ in asked if advice == mmap.MADV_WILLNEED]
    for value in (x[row, column:].ctypes.data for row in rows[rows >= 5] for column in (0, 600, 1099)):
        assert any(start <= value < stop for start, stop in spans)
    fetched = sum(stop - start for start, stop in spans) / x[:4].nbytes
    assert 3 < fetched < 30 if fits_in_memory else fetched < 2
    assert asked[-1][2] == (mmap.MADV_WILLNEED if fits_in_memory else mmap.MADV_NORMAL)


def test_sources_that_share_a_file_position_and_a_buffer_are_read_one_at_a_time(monkeypatch):
    monkeypatch.setattr(feed, "_MOST_BLOCK_STEPS", 1)
    buffer = np.empty_like(X)

    class Unguarded(Counting):
        def read(self, rows):
            buffer[: len(rows)] = self.array[rows]
            time.sleep(0.002)
            return buffer[: len(rows)]

    def losses(x, validation):
        settings = {"batch_size": 64, "epochs": 3, "validate_every": 1, "progress": False}
        history = dn.fit(classifier(), x, Y, optimizer=dn.SGD(), validation_data=(validation, Y), **settings)
        return [validation["val_loss"] for validation in history.validations]

    assert losses(Unguarded(X, 50), Unguarded(-X)) == losses(Counting(X, 50), -X)


def test_more_files_than_the_usual_limit_on_open_ones(tmp_path):
    paths = [saved(X[row : row + 1], tmp_path / str(row)) for row in range(len(X))]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        np.testing.assert_array_equal(trained(dn.Concatenated(paths), Y), trained(X, Y))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("store", [saved, in_hdf5, CHUNKED["Zarr 2"]])
@pytest.mark.parametrize(
    ("spoiled", "value", "message"),
    [
        ("x", np.nan, "row 100 of x"),
        ("x", -np.inf, "row 100 of x"),
        ("y", 3, "3"),
        ("y", -1, "-1"),
        ("y", 0.5, "0.5"),
        ("sample_weight", -1, "weight"),
        ("sample_weight", np.nan, "row 100 of sample_weight"),
    ],
)
def test_a_bad_stored_row_is_refused_before_its_update(store, spoiled, value, message, tmp_path):
    data = {"x": X.copy(), "y": Y.astype(float), "sample_weight": np.ones(len(X))}
    data[spoiled][100] = value
    data[spoiled], cost = store(data[spoiled], tmp_path / "rows"), classifier()
    with pytest.raises(ValueError, match=f"step 4 was not taken: .*{message}"):
        dn.fit(cost, **data, optimizer=dn.Adam(0.01), batch_size=32, epochs=1, shuffle=False, progress=False)
    np.testing.assert_allclose(flat(cost), trained(X, Y, shuffle=False, max_steps=3), atol=1e-14)


def test_a_missing_or_damaged_file_names_itself_and_the_host(tmp_path):
    whole = saved(X, tmp_path / "whole").read_bytes()
    np.savez(tmp_path / "archive.npz", X)
    np.save(tmp_path / "objects.npy", np.array([print], object))
    for name, content in {"cut.npy": whole[:-9], "empty.npy": b"", "text.csv": b"1,2,3\n" * 9}.items():
        (tmp_path / name).write_bytes(content)
    for name in ("missing.npy", "cut.npy", "empty.npy", "text.csv", "archive.npz", "objects.npy", ""):
        with pytest.raises((OSError, ValueError), match=f"could not read {tmp_path / name} on host") as caught:
            trained(tmp_path / name, Y)
        assert caught.value.__notes__[-1].endswith(socket.gethostname())


def test_a_chunk_that_cannot_be_unpacked_stops_training_and_names_the_host(tmp_path):
    x = in_zarr(X, tmp_path / "x", chunks=chunks(X))
    (tmp_path / "x/c/5/0").write_bytes(b"damaged")
    with pytest.raises(Exception, match=f"could not read x on host {socket.gethostname()}"):
        trained(x, Y)


def declaring(**attributes):
    source = Counting(X + 0.5)
    vars(source).update(attributes)
    return source


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dn.Source(), "must set shape"),
        (lambda: declaring(shape=(203, 5)), r"returned shape \(1, 6\), not \(1, 5\)"),
        (lambda: declaring(dtype=np.uint8), "uint8, cannot hold"),
        (lambda: declaring(dtype="U3"), "real numbers"),
        (lambda: declaring(shape=(202, 6)), "202 rows, but y has 203"),
        (lambda: ["a.npy", "b.npy"], "dn.Concatenated"),
        (lambda: dn.Concatenated([]), "no parts"),
        (lambda: dn.Concatenated(iter([X])), "sorted"),
        (lambda: dn.Concatenated(X, X[:, :2]), r"\(6,\) in part 0, but \(2,\) in part 1"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        trained(make(), Y)


@pytest.mark.parametrize("kind", ["memory map", "HDF5", "Zarr"])
def test_predict_fills_a_file(kind, tmp_path):
    model, shape = classifier().estimator, (len(X), 3)
    out = {
        "memory map": lambda: np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, shape),
        "HDF5": lambda: hdf5_file(tmp_path / "out.h5", "w").create_dataset("out", shape, np.float32),
        "Zarr": lambda: zarr.create_array(tmp_path / "out", shape=shape, dtype=np.float32),
    }[kind]()
    assert dn.predict(model, saved(X, tmp_path / "x"), out=out) is out
    stored = np.load(tmp_path / "out.npy") if kind == "memory map" else out[:]
    np.testing.assert_allclose(stored, model.output(X), rtol=1e-6)


def test_predict_refuses_an_out_that_cannot_hold_the_result(tmp_path):
    read_only = np.load(saved(np.zeros((203, 3)), tmp_path / "out"), mmap_mode="r")
    for out, message in ((np.zeros((202, 3)), "shape"), (np.zeros((203, 3), int), "floats"), (read_only, "writable")):
        with pytest.raises(ValueError, match=message):
            dn.predict(classifier().estimator, X, out=out)


def test_nothing_is_read_while_a_callback_runs(monkeypatch):
    monkeypatch.setattr(feed, "_MOST_BLOCK_STEPS", 1)
    library, seen = threading.Lock(), []

    class Slow(Counting):
        def read(self, rows):
            with library:
                time.sleep(0.02)
                return super().read(rows)

    def look(state):
        time.sleep(0.005)
        seen.append(library.locked())

    trained(Slow(X), Y, epochs=1, validate_every=1, callbacks=[look])
    assert seen == [False] * 7


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save(tmp_path / "x.npy", X)
    np.testing.assert_array_equal(trained("~/x.npy", Y), trained(dn.Concatenated(["~/x.npy"]), Y))
