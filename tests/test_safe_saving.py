"""Saving and refitting lose nothing that the user has."""

import errno
import multiprocessing
import os
import shutil
import stat
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from support.problems import arrays_of, assert_identical, fit, perceptron, table

import distnet as dn
from distnet.formats import container
from distnet.formats.folder import CheckpointFolder

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_users_files_with_names_like_a_checkpoints_are_neither_used_nor_removed(tmp_path):
    fit(perceptron(), epochs=1, checkpoint=tmp_path, checkpoint_every=0)
    for name in ("checkpoint-3.safetensors", "checkpoint-000001.safetensors", "checkpoint-000500.safetensors"):
        shutil.copy(tmp_path / "checkpoint-000006.safetensors", tmp_path / name)
    for number in ("1", "000008", "100000"):
        dn.save(perceptron(5), tmp_path / f"checkpoint-{number}.safetensors")
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "checkpoint-000009.safetensors")
    for name in (".checkpoint-notes.partial", "checkpoint-77.safetensors", "checkpoint-000002.safetensors"):
        (tmp_path / name).write_text("mine")
    own = {file: file.read_bytes() for file in tmp_path.iterdir() if file.name[-18:-12] not in ("000006", "000007")}
    (tmp_path / "checkpoint-000010.safetensors").mkdir()

    steps, model, whole = [], perceptron(), perceptron()
    fit(model, epochs=3, checkpoint=tmp_path, checkpoint_every=0, callbacks=[lambda state: steps.append(state.step)])
    fit(whole, epochs=3)
    assert steps == [14, 21]
    assert_identical(arrays_of(dn.load(tmp_path)), arrays_of(whole))
    assert {file: file.read_bytes() for file in own} == own
    assert len(list(tmp_path.iterdir())) == len(own) + 3


def test_a_renamed_checkpoint_alone_in_a_folder_resumes_and_stays(tmp_path):
    first = fit(perceptron(), checkpoint=tmp_path / "old")
    (folder := tmp_path / "new").mkdir()
    copy = max((tmp_path / "old").glob("*.safetensors")).move(folder / "checkpoint-000099.safetensors")
    assert fit(perceptron(), checkpoint=folder, time_limit=0) == first
    fit(perceptron(), epochs=3, checkpoint=folder, checkpoint_every=0)
    assert copy.exists()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    fit(model := perceptron(), checkpoint="~/run", timeline="~/traces/steps.json")
    dn.save(model, "~/model")
    assert_identical(arrays_of(dn.load("~/run")), arrays_of(dn.load("~/model")))
    assert os.listdir() == ["home"]
    assert sorted(os.listdir("home")) == ["model", "run", "traces"]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES, errno.EIO])
def test_a_file_system_may_refuse_to_flush_a_folder_but_a_failing_disk_is_reported(code, tmp_path, monkeypatch):
    def flush(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", flush)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            dn.save(perceptron(), tmp_path / "model")
    else:
        fit(model := perceptron(), checkpoint=tmp_path)
        assert_identical(arrays_of(dn.load(tmp_path)), arrays_of(model))


class Wrapper(dn.ParametricFunction):
    def __init__(self, inner):
        self.inner = inner


@pytest.mark.parametrize("wrap", [dn.Sequential, Wrapper])
@pytest.mark.parametrize("change", [{"bias": False}, {"inputs": 7}, {"inputs": 10**6}, {"outputs": "many"}], ids=str)
def test_a_good_file_is_never_replaced_by_one_that_would_not_load(change, wrap, tmp_path):
    dn.save(model := wrap(dense := dn.Dense(3, 2)), path := tmp_path / "model")
    good = path.read_bytes()
    vars(dense).update(change)
    with pytest.raises(ValueError, match="would not load"):
        dn.save(model, path)
    assert path.read_bytes() == good


def test_saving_does_not_change_what_later_layers_draw(tmp_path):
    dn.save(before := dn.Dense(2, 2), tmp_path / "model")
    assert dn.Dense(2, 2)._serial == before._serial + 1


def test_arrays_of_any_layout_and_type_are_stored_as_safetensors_reads_them(tmp_path):
    grid = np.arange(600_000.0).reshape(600, -1)
    tensors = {"turned": grid.T, "swapped": grid.astype(">f4"), "none": grid[:0], "één": np.array(True)}
    tensors |= {"odd": np.arange(3, dtype=np.int8), "complex": np.complex64([1j]), "spaced": grid[::3, ::-2]}
    container.write(tmp_path / "file", {}, tensors)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "file"), tensors)
    np.testing.assert_equal(container.read(tmp_path / "file")[1], tensors)
    with pytest.raises(ValueError, match="cannot hold an array of object"):
        container.write(tmp_path / "file", {}, {"words": np.array([None])})


def test_saving_takes_little_memory_beyond_the_models(tmp_path):
    size = (model := dn.Dense(2000, 3000)).parameters["weight"].nbytes
    tracemalloc.start()
    try:
        for _ in range(2):  # the second compares with the first
            dn.save(model, tmp_path / "model")
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


def state_of(estimator, x):
    weights = [array.tolist() for array in arrays_of(estimator.model_).values()]
    return weights, estimator.predict(x).tolist(), estimator.feature_names_in_.tolist(), estimator.loss_curve_


FRAME, LABELS = pd.DataFrame(table()[0], columns=list("abcdef")), np.array(["x", "y", "z"])[table()[1]]


def test_a_failed_refit_leaves_the_classes_and_the_columns():
    classifier = dn.DistnetClassifier(4, max_iter=2).fit(FRAME, LABELS)
    before = state_of(classifier, FRAME)
    with pytest.raises(ValueError, match="solver"):
        classifier.set_params(solver="lbfgs").fit(FRAME[["b", "a"]], table()[1])
    assert state_of(classifier, FRAME) == before
    with pytest.raises(ValueError, match="feature names"):
        classifier.predict(FRAME[list("bacdef")])


def test_after_a_warm_start_that_diverges_training_goes_on_as_if_it_had_not_been():
    settings = {"solver": "sgd", "batch_size": 10, "max_iter": 2, "warm_start": True, "random_state": 0}
    tried, plain = (dn.DistnetRegressor(4, **settings).fit(FRAME, FRAME["a"]) for _ in range(2))
    with pytest.raises(dn.NonFiniteError):
        tried.set_params(learning_rate_init=1e20).fit(FRAME, FRAME["a"])
    tried.set_params(learning_rate_init=1e-3)
    assert state_of(tried.fit(FRAME, FRAME["a"]), FRAME) == state_of(plain.fit(FRAME, FRAME["a"]), FRAME)


@pytest.mark.parametrize(("patience", "epochs"), [(np.inf, 30), (3, 5)])
def test_infinite_patience_runs_every_epoch(patience, epochs):
    assert dn.DistnetClassifier(4, max_iter=30, tol=9, n_iter_no_change=patience).fit(FRAME, LABELS).n_iter_ == epochs


@pytest.mark.parametrize("source", ["model", "run", "estimator"])
@pytest.mark.parametrize("is_built_by_script", [False, True])
def test_a_file_keeps_the_names_of_the_columns(source, is_built_by_script, tmp_path):
    if source == "estimator":
        model = dn.DistnetClassifier((13, 11), max_iter=1).fit(FRAME, LABELS).model_
    else:
        fit(model := perceptron(), (FRAME, table()[1]), checkpoint=tmp_path / "run")
    dn.save(model, tmp_path / "model")
    loaded = dn.load(tmp_path / ("run" if source == "run" else "model"), perceptron(3) if is_built_by_script else None)
    np.testing.assert_array_equal(dn.predict(loaded, FRAME[list("fedcba")]), dn.predict(loaded, FRAME.to_numpy()))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_a_dead_jobs_folder_locked(tmp_path):
    (folder := CheckpointFolder(tmp_path)).claim()
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
    try:
        folder._lock.close()  # as the job's death does
        assert len(fit(perceptron(), checkpoint=tmp_path)["loss"]) == 2
    finally:
        child.kill()
        child.join()
