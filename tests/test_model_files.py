"""Model files: what they keep, how they are written, and what is refused."""

import errno
import json
import os
import pickle
import shutil
import struct
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import version_1

import distnet as dn
from distnet.core.tree import walk
from distnet.formats import container

X = np.random.default_rng(0).standard_normal((9, 4))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def small(seed=0):
    return dn.Sequential(dn.Dense(4, 3), dn.BatchNorm(3), dn.ReLU()).initialize(seed)


class Gain(dn.ParametricFunction):
    def __init__(self, value):
        self.parameters = {"gain": np.full((2, 3), value, np.float32).T[::-1]}
        self.buffers = {"seen": np.array([value], ">i8"), "flags": np.zeros(0, bool)}


def test_a_loaded_graph_keeps_sharing_and_freezing_and_trains_as_the_original(path):
    shared, x = dn.Residual(dn.Dense(4, 4), dn.Dropout(0.3)), dn.Input()
    model = dn.Graph(x, dn.Sequential(shared, dn.BatchNorm(4))(dn.Add()(shared(x), x))).freeze("*.bias")
    dn.save(model, path)
    loaded = dn.load(str(path))
    assert (list(loaded.parameters), loaded.frozen) == (list(model.parameters), model.frozen)
    for each in (model, loaded):
        dn.fit(dn.Cost(each, dn.MSE()), X, X, optimizer=dn.Adam(), batch_size=4, epochs=2, progress=False)
    assert np.array_equal(loaded.output(X), model.output(X))
    assert np.array_equal(loaded.initialize(1).output(X), model.initialize(1).output(X))


def test_any_safetensors_reader_finds_the_arrays_by_name(path):
    dn.save(model := small(), path)
    np.testing.assert_equal(safetensors.numpy.load_file(path), {**model.parameters, **model.buffers})


def test_a_model_with_an_own_layer_loads_into_one_that_the_script_builds(path):
    saved, built = dn.Sequential(small(1), Gain(1)), dn.Sequential(small(2), Gain(2))
    saved.parameters["1.gain"] = np.arange(6).reshape(3, 2)
    dn.save(saved, path)
    with pytest.raises(dn.FormatError, match=r"layer of your own, Gain.*dn.load\(path, model\)"):
        dn.load(path)
    gain = built.parameters["1.gain"]
    assert dn.load(path, built) is built
    np.testing.assert_equal({**built.parameters, **built.buffers}, {**saved.parameters, **saved.buffers})
    assert gain is built.parameters["1.gain"]


def test_a_subclass_never_loads_as_the_built_in_layer_of_its_name(path):
    dn.save(type("Dense", (dn.Dense,), {"__module__": "script"})(2, 2), path)
    with pytest.raises(dn.FormatError, match="layer of your own"):
        dn.load(path)


def test_a_file_that_does_not_fit_lists_the_differences_and_changes_nothing(path):
    dn.save(small(), path)
    other = dn.Sequential(dn.Dense(4, 3), dn.LayerNorm(2), dn.Dense(2, 2))
    before = other[0].output(X)
    with pytest.raises(dn.ShapeError, match=r"lacks '2.weight'.*has no '1.running_mean'.*'1.weight' has shape \(3,\)"):
        dn.load(path, other)
    assert np.array_equal(other[0].output(X), before)


def test_saving_makes_folders_follows_links_and_keeps_permissions(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    dn.save(small(), "~/my models/é.safetensors")
    (link := tmp_path / "latest").symlink_to(target := tmp_path / "my models" / "é.safetensors")
    target.chmod(0o600)
    dn.save(small(1), link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert np.array_equal(dn.load("~/my models/é.safetensors").output(X), small(1).output(X))


def test_saving_never_replaces_a_folder_or_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match="give the name of a file"):
            dn.save(small(), target)


def test_a_file_with_the_same_content_is_left_alone(path):
    dn.save(small(), path)
    before = path.stat()
    dn.save(dn.load(path), path)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_the_whole_file_is_on_disk_before_it_replaces_anything(path, monkeypatch):
    events, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: events.append((os.fstat(file), path.exists())) or fsync(file))
    dn.save(small(), path)
    (file, existed), (folder, exists) = events
    assert (file.st_ino, file.st_size, existed) == (path.stat().st_ino, path.stat().st_size, False)
    assert (folder.st_ino, exists) == (path.parent.stat().st_ino, True)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_keeps_the_earlier_file_and_leaves_nothing_else(path, monkeypatch, error):
    def fail(_file):
        raise error

    dn.save(small(), path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        dn.save(small(1), path)
    assert list(path.parent.iterdir()) == [path]
    assert np.array_equal(dn.load(path).output(X), small().output(X))


def test_readers_see_a_whole_file_while_others_save(path):
    models = [dn.Dense(300, 300).initialize(seed) for seed in range(3)]

    def save_and_load(index):
        dn.save(models[index % 3], path)
        weight = dn.load(path).parameters["weight"]
        return any(np.array_equal(weight, model.parameters["weight"]) for model in models)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_and_load, range(40)))


def test_a_missing_file_is_not_called_damaged(path):
    for missing in (path, path.parent):
        with pytest.raises(FileNotFoundError):
            dn.load(missing)


def test_every_truncation_and_every_changed_byte_is_refused(path):
    dn.save(small(), path)
    content = path.read_bytes()
    changed = (content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(len(content)))
    for damaged in (*(content[:length] for length in range(len(content))), *changed, content + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(dn.FormatError, match=path.name):
            dn.load(path)


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def with_description(text, **tensors):
    return with_header({"__metadata__": {"distnet": text}, **tensors}, b"\0\0" * len(tensors))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


FOREIGN = {
    "text": b"epoch,loss\n1,0.5\n" * 9,
    "zip": b"PK\x03\x04" + bytes(99),
    "pickle": pickle.dumps(Payload()),
    "another program's": safetensors.numpy.save({"weight": np.ones(3)}, {"format": "pt"}),
    "a header of exabytes": struct.pack("<Q", 1 << 62) + b"{}",
    "a tensor of terabytes": with_header({"w": {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4 << 40]}}),
    "a nested header": struct.pack("<Q", 100_000) + b"[" * 100_000,
    "a nested description": with_description("[" * 100_000),
    "a list": with_description("[]"),
    "no version": with_description("{}"),
    "a version in words": with_description('{"format_version": "one"}'),
    "a type that NumPy lacks": with_description(
        '{"format_version": 1}', w={"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}
    ),
}


@pytest.mark.parametrize("content", FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_file_is_refused_and_runs_no_code(content, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.write_bytes(content)
    for into in (None, small()):
        with pytest.raises(dn.FormatError, match=path.name):
            dn.load(path, into)
    assert list(path.parent.iterdir()) == [path]


def test_a_newer_format_asks_for_an_upgrade(path):
    container.write(path, {"format_version": container.FORMAT_VERSION + 1}, {})
    with pytest.raises(dn.FormatError, match="upgrade"):
        dn.load(path)


def layer(kind, parts=(), **settings):
    return {"type": kind, "settings": settings, "parts": list(parts)}


def network(parts, name=str, **changes):
    steps = [[name(index), [index]] for index in range(len(parts))]
    return layer("Sequential", parts, **{"input_count": 1, "steps": steps, "results": [len(parts)]} | changes)


RELU, DENSE = layer("ReLU"), layer("Dense", inputs=2, outputs=2, bias=False)
ABSURD = {
    "no layers": [],
    "a function's name": [layer("os.system", command="true")],
    "an abstract layer": [DENSE, layer("Activation"), network([0, 1])],
    "an unknown setting": [layer("Dense", inputs=2, outputs=2, colour=1)],
    "a negative size": [layer("Dense", inputs=-2, outputs=-2)],
    "a size of 10**30": [layer("Dense", inputs=10**30, outputs=2)],
    "gigabytes of weights": [layer("Dense", inputs=60_000, outputs=60_000)],
    "gigabytes of statistics": [layer("Standardize", channels=60_000)] * 5000 + [DENSE],
    "a huge padding": [layer("Conv1D", in_channels=2, out_channels=2, kernel_size=[1], padding=[10**9])],
    "another shape": [layer("Dense", inputs=1, outputs=4, bias=False)],
    "no place for the weights": [RELU],
    "a layer inside itself": [network([0])],
    "a step that uses its own result": [DENSE, network([0], steps=[["0", [1]]])],
    "a result that is not there": [DENSE, network([0], results=[5])],
    "a billion inputs": [DENSE, network([0], input_count=10**9)],
    "deep nesting": [DENSE, *(network([index]) for index in range(5000))],
    "a billion uses": [DENSE, *(network([index] * 10) for index in range(9))],
    "a long name on many layers": [*[RELU] * 2000, network(range(2000)), network([2000], lambda _: "x" * 10**6)],
}


@pytest.mark.parametrize("layers", ABSURD.values(), ids=ABSURD)
def test_a_file_with_a_right_checksum_and_an_absurd_model_is_refused_cheaply(layers, path):
    def forge(layers, name):
        architecture = {"dtype": "float32", "layers": layers, "frozen": []}
        container.write(path, {"kind": "model", "architecture": architecture}, {name: np.eye(2, dtype=np.float32)})

    forge([DENSE, RELU, network([0, 1])], "0.weight")
    assert dn.load(path).output([[-1, 2]]).tolist() == [[0, 2]]
    forge(layers, "0.weight" if len(layers) > 1 else "weight")
    tracemalloc.start()
    started = time.process_time()
    with pytest.raises(dn.FormatError, match="does not describe a model"):
        dn.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert time.process_time() - started < 10


def test_a_model_past_the_limits_still_gives_its_weights(path):
    def nested(seed):
        model = dn.Dense(4, 4).initialize(seed)
        for _ in range(70):
            model = dn.Sequential(model)
        return model

    dn.save(nested(0), path)
    with pytest.raises(dn.FormatError, match=r"nests deeper than 64.*dn.load\(path, model\)"):
        dn.load(path)
    assert np.array_equal(dn.load(path, nested(1)).output(X), nested(0).output(X))


STORED = Path(__file__).with_name("stored") / "version-1"


def test_a_stored_model_of_version_1_opens_whole():
    model, built = dn.load(STORED / "model.safetensors"), version_1.every_layer()
    expected = safetensors.numpy.load_file(STORED / "expected.safetensors")
    assert [(name, repr(layer)) for name, layer in walk(model)] == [(name, repr(layer)) for name, layer in walk(built)]
    assert (model.dtype, model.frozen) == (np.float64, built.frozen)
    np.testing.assert_equal(
        {**model.parameters, **model.buffers}, safetensors.numpy.load_file(STORED / "model.safetensors")
    )
    np.testing.assert_allclose(model.output((expected["images"], expected["ids"])), expected["output"], rtol=1e-10)


def test_a_stored_checkpoint_of_version_1_resumes_to_the_same_end(tmp_path):
    expected = safetensors.numpy.load_file(STORED / "expected.safetensors")
    folder, steps = shutil.copytree(STORED / "checkpoint", tmp_path / "checkpoint"), []
    assert dn.load(folder).output(expected["x"]).shape == expected["y"].shape
    model, history = version_1.train(expected["x"], expected["y"], folder, lambda state: steps.append(state.step))
    assert steps[0] > version_1.STORED_STEP
    for name, values in version_1.outcome(model, history).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-9, err_msg=name)


def resume(folder):
    data = safetensors.numpy.load_file(STORED / "expected.safetensors")
    version_1.train(data["x"], data["y"], folder)


UNREADABLE = {name: content for name, content in FOREIGN.items() if name != "another program's"}


@pytest.mark.parametrize("content", UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_checkpoint_is_refused_and_kept(content, tmp_path):
    (file := tmp_path / "checkpoint-000001.safetensors").write_bytes(content)
    for call in (resume, dn.load):
        with pytest.raises(dn.FormatError, match=file.name):
            call(tmp_path)
    assert file.read_bytes() == content


FORGERIES = {  # each changes the description, the run in it, or the tensors
    "no settings": lambda description, run, tensors: description.pop("settings"),
    "settings in a list": lambda description, run, tensors: description.update(settings=[1]),
    "a step in words": lambda description, run, tensors: run["optimizer"].update(step="nine"),
    "a step of 10**30": lambda description, run, tensors: run["optimizer"].update(step=10**30),
    "a place past the data": lambda description, run, tensors: run["optimizer"]["position"].update(rows=10**9),
    "state of another shape": lambda description, run, tensors: tensors.update({"run/optimizer/4.bias/mean": X[0]}),
    "an array of gigabytes": lambda description, run, tensors: run.update(
        memory={"a": {"__array__": [1], "dtype": "U400000000"}}
    ),
}


@pytest.mark.timeout(30)
@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
def test_a_checkpoint_with_a_right_checksum_and_an_absurd_run_is_refused(forge, tmp_path):
    (stored,) = (STORED / "checkpoint").iterdir()
    description, tensors = container.read(stored)
    forge(description, run := json.loads(description["run"]), tensors)
    container.write(tmp_path / stored.name, description | {"run": json.dumps(run)}, tensors)
    with pytest.raises(dn.FormatError, match="checkpoint in"):
        resume(tmp_path)
