"""Saving, resuming and signals in one process. With `time_limit=0` a call takes one step, saves and exits."""

import ctypes
import errno
import fcntl
import os
import re
import resource
import signal
import sys
import threading
import time

import numpy as np
import pytest
import safetensors.numpy
from support.problems import (
    STEPS_PER_EPOCH,
    arrays_of,
    assert_identical,
    fit,
    full_recipe,
    network,
    noisy_perceptron,
    perceptron,
    table,
)

import distnet as dn

SIGNALS = signal.SIGUSR1, signal.SIGTERM, signal.SIGINT


def files(folder):
    return sorted(folder.glob("*.safetensors"))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def trained(model=None, **settings):
    history = fit(model := model or noisy_perceptron(), **settings)
    return arrays_of(model) | {name: np.array(values) for name, values in history.items()}


def step_by_step(train, **settings):
    """The result, and how many calls it took."""
    for calls in range(1, 1000):
        try:
            return train(time_limit=0, **settings), calls
        except SystemExit as stop:
            assert stop.code == 75
    raise AssertionError("the run never ended")


@pytest.mark.parametrize("settings", [{}, {"validate_every": 3}, {"max_steps": 17}], ids=str)
def test_a_run_resumed_after_every_step_is_bit_identical(settings, tmp_path):
    result, calls = step_by_step(full_recipe, checkpoint=tmp_path, **settings)
    assert_identical(result, full_recipe(**settings))
    assert len(files(tmp_path)) == 2
    if not settings:  # early stopping ended it, after the plateau had lowered the rate
        epochs = len(result["history of loss"])
        assert calls - 1 == epochs * STEPS_PER_EPOCH < 30 * STEPS_PER_EPOCH
        assert np.argmin(result["history of val_loss"]) == epochs - 4


def test_what_callbacks_remember_and_change_is_kept_and_no_validation_is_repeated(tmp_path):
    seen = []

    def train(**settings):
        penalty = dn.L2(0.01)

        def meddle(state):
            seen.append(state.step)
            state.memory["losses"] = [*state.memory.get("losses", []), np.float32(state.metrics["loss"])]
            if len(state.memory["losses"]) == 1:
                state.model.freeze("0.*")
                state.model[3].rate, state.optimizer.beta_1, penalty.strength = 0.4, 0.5, 0.2
            return len(state.memory["losses"]) == 3

        return trained(epochs=None, validation_callback=meddle, regularizers={"*": penalty}, **settings)

    assert_identical(step_by_step(train, checkpoint=tmp_path)[0], train())
    assert seen == [7, 14, 21] * 2


def test_a_long_history_is_kept_exactly(tmp_path):
    settings = {"data": table(5), "epochs": 150, "validation_data": table(5, seed=1), "metrics": ["confusion_matrix"]}
    first, again = (fit(perceptron(), checkpoint=tmp_path, **settings) for _ in range(2))
    assert len(first["loss"]) == 150
    assert repr((again, again.profile, again.validations)) == repr((first, first.profile, first.validations))


def test_memory_that_cannot_be_saved_fails_at_once(tmp_path):
    with pytest.raises(TypeError, match=r"state\.memory must hold JSON"):
        trained(checkpoint=tmp_path, checkpoint_every=1e6, validation_callback=lambda s: s.memory.update(seen={1}))


def test_a_finished_run_returns_its_result_at_once(tmp_path, capsys):
    first, saved = full_recipe(checkpoint=tmp_path), contents(tmp_path)
    assert_identical(full_recipe(checkpoint=tmp_path, progress=True, time_limit=0), first)
    assert contents(tmp_path) == saved
    assert "a callback ended this run" in capsys.readouterr().err


@pytest.mark.parametrize(("short", "long"), [({"epochs": 2}, {"epochs": 5}), ({"max_steps": 10}, {"max_steps": 19})])
def test_raising_the_limit_continues_from_the_last_weights_and_not_the_best(short, long, tmp_path):
    full_recipe(checkpoint=tmp_path, **short)
    assert_identical(full_recipe(checkpoint=tmp_path, **long), full_recipe(**long))


def test_a_notebook_cell_can_be_run_again_with_the_same_objects(tmp_path):
    def objects():
        slow_down = dn.ReduceOnPlateau("loss", patience=1, min_delta=9)
        return {"model": noisy_perceptron(), "optimizer": dn.Adam(0.01), "callbacks": [slow_down], "epochs": 4}

    assert_identical(step_by_step(trained, checkpoint=tmp_path, **objects())[0], trained(**objects()))


def test_a_script_of_two_stages_resumes_in_either(tmp_path):
    def train(folder=None, **settings):
        model, optimizer = noisy_perceptron(), dn.Adam(0.01)
        fit(model, optimizer=optimizer, max_steps=10, checkpoint=folder and folder / "first", **settings)
        model.freeze("0.*")
        optimizer.learning_rate = 0.003
        return trained(model, optimizer=optimizer, checkpoint=folder and folder / "second", **settings)

    assert_identical(step_by_step(train, folder=tmp_path)[0], train())


def test_saves_follow_checkpoint_every_and_by_default_are_rare_among_short_epochs(tmp_path):
    def saves(name, **settings):
        fit(perceptron(), checkpoint=tmp_path / name, **settings)
        return int(re.search(r"\d+", files(tmp_path / name)[-1].name)[0])

    assert saves("always", checkpoint_every=0) == 2 * STEPS_PER_EPOCH
    assert 2 <= saves("default", epochs=200) < 100


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model": network(dn.Dense(6, 3))}, "model layer 0"),
        ({"model": noisy_perceptron().astype(np.float32)}, "dtype is float64 in the checkpoint, but float32 now"),
        ({"data": table(seed=1)}, "values of x"),
        ({"data": (table()[0], table()[1][::-1])}, "values of y"),
        ({"data": table(102)}, "shape of x"),
        ({"validation_data": table(21)}, "validation x"),
        ({"loss": dn.CrossEntropy(label_smoothing=0.1)}, "loss is .*0.1"),
        ({"regularizers": {"*": dn.L2(0.1)}}, "regularizers"),
        ({"optimizer": dn.SGD(0.01)}, "optimizer is Adam in the checkpoint, but SGD now"),
        ({"optimizer": dn.Adam(0.02)}, "learning_rate is 0.01 in the checkpoint, but 0.02 now"),
        ({"optimizer": dn.Adam(0.01, clip_norm=1)}, "clip_norm"),
        ({"batch_size": 16}, "batch_size is 17 in the checkpoint, but 16 now"),
        ({"seed": 1}, "seed is 0 in the checkpoint, but 1 now"),
        ({"shuffle": False}, "shuffle"),
    ],
)
def test_another_runs_folder_is_refused_by_name_and_left_alone(change, complaint, tmp_path):
    trained(checkpoint=tmp_path)
    settings, saved = {"model": noisy_perceptron()} | change, contents(tmp_path)
    before = arrays_of(settings["model"])
    with pytest.raises(dn.MismatchError, match=rf"{complaint}.*start afresh.*dn\.load"):
        trained(checkpoint=tmp_path, **settings)
    assert contents(tmp_path) == saved
    assert_identical(arrays_of(settings["model"]), before)


def test_the_way_to_go_on_from_the_weights_works(tmp_path):
    fit(model := noisy_perceptron(), checkpoint=tmp_path)
    assert_identical(arrays_of(dn.load(tmp_path, noisy_perceptron(seed=1))), arrays_of(model))
    assert_identical(arrays_of(dn.load(tmp_path)), arrays_of(model))


def test_a_live_jobs_folder_is_refused(tmp_path):
    def intrude(_state):
        saved = contents(tmp_path)
        with pytest.raises(RuntimeError, match="another running job is using the checkpoint folder"):
            trained(checkpoint=tmp_path)
        assert contents(tmp_path) == saved

    assert_identical(trained(checkpoint=tmp_path, epochs=1, validation_callback=intrude), trained(epochs=1))


def test_without_locks_the_job_that_saves_second_stops(tmp_path, monkeypatch, capsys):
    def unsupported(*_arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    expected = trained(seed=1)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(RuntimeError, match="another running job"):
        trained(checkpoint=tmp_path, validation_callback=lambda _state: not trained(checkpoint=tmp_path, seed=1))
    assert "cannot be locked" in capsys.readouterr().err
    assert_identical(trained(checkpoint=tmp_path, seed=1, time_limit=0), expected)


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-9],
    "one bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "edited": lambda content: content.replace(b"first_step", b"first_stop"),
    "absurd size": lambda content: (1 << 62).to_bytes(8, "little") + content[8:],
    "absurd nesting": lambda content: safetensors.numpy.save({}, {"distnet": "[" * 100_000}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_it(damage, tmp_path, capsys):
    trained(checkpoint=tmp_path, checkpoint_every=0, epochs=1)
    older, newest = files(tmp_path)
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    with pytest.raises(SystemExit):
        trained(checkpoint=tmp_path, time_limit=0)
    assert re.search(rf"{newest.name} .*using the checkpoint before it, {older.name}", capsys.readouterr().err)
    assert older.exists()
    assert_identical(trained(checkpoint=tmp_path), trained())


def test_with_no_sound_checkpoint_training_does_not_start_over(tmp_path):
    trained(checkpoint=tmp_path, checkpoint_every=0)
    for file in files(tmp_path):
        file.write_bytes(b"damaged")
    with pytest.raises(dn.FormatError, match=r"no checkpoint in .* can be read.*start afresh"):
        trained(checkpoint=tmp_path)
    assert [file.read_bytes() for file in files(tmp_path)] == [b"damaged"] * 2


def test_a_write_that_finds_no_room_leaves_the_earlier_checkpoints(tmp_path):
    expected, _ = trained(epochs=3), trained(checkpoint=tmp_path)
    saved, usual = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))
    try:
        with pytest.raises(OSError, match="any earlier checkpoint there is intact"):
            trained(checkpoint=tmp_path, epochs=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert contents(tmp_path) == saved
    assert_identical(trained(checkpoint=tmp_path, epochs=3), expected)


def test_a_checkpoint_is_durable_before_it_replaces_anything(tmp_path, monkeypatch):
    trained(checkpoint=tmp_path, checkpoint_every=0)
    events = []
    for name in ("fsync", "replace", "unlink"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *given, name=name, call=call: (call(*given), events.append(name)))
    trained(checkpoint=tmp_path, epochs=3, max_steps=2 * STEPS_PER_EPOCH + 1)
    assert events == ["fsync", "replace", "fsync", "unlink"]


def test_other_files_in_the_folder_are_kept(tmp_path):
    (folder := tmp_path / "my runs" / "[1] é*").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    trained(checkpoint=str(folder), checkpoint_every=0, callbacks=[dn.SaveBest(folder / "best.safetensors", "loss")])
    assert {"notes.txt", "best.safetensors"} < contents(folder).keys()


@pytest.mark.parametrize(
    ("settings", "kind", "complaint"),
    [
        ({"checkpoint": True}, TypeError, "checkpoint must be a path"),
        ({"checkpoint": ""}, TypeError, "checkpoint must be a path"),
        ({"checkpoint": __file__}, NotADirectoryError, "takes a folder"),
        ({"timeline": os.path.dirname(__file__)}, IsADirectoryError, "is a folder"),
        ({"time_limit": 60}, ValueError, "time_limit needs a folder"),
        ({"checkpoint_every": 60}, ValueError, "checkpoint_every needs a folder"),
        ({"time_limit": "1:00:00", "checkpoint": "unused"}, TypeError, "time_limit must be a finite number"),
        ({"stall_timeout": 0}, ValueError, "stall_timeout must be a finite number above 0"),
    ],
)
def test_settings_that_make_no_sense_are_refused_before_training(settings, kind, complaint):
    with pytest.raises(kind, match=complaint):
        fit(perceptron(), optimizer=(optimizer := dn.SGD()), **settings)
    assert optimizer.step == 0


def signal_in_callback(number, times=1):
    return lambda state: state.epoch == 1 and [signal.raise_signal(number) for _ in range(times)] and None


def native_handler(number):
    action = ctypes.create_string_buffer(512)
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[: ctypes.sizeof(ctypes.c_void_p)]


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_saves_and_exits_and_the_earlier_handlers_come_back(number, tmp_path):
    def own(*_details):
        raise AssertionError("fit must have the signal while it runs")

    usual = signal.signal(number, own)
    try:
        before = [(signal.getsignal(each), native_handler(each)) for each in SIGNALS]
        with pytest.raises(SystemExit, match="75"):
            trained(checkpoint=tmp_path, validation_callback=signal_in_callback(number))
        assert_identical(trained(checkpoint=tmp_path), trained())
        assert [(signal.getsignal(each), native_handler(each)) for each in SIGNALS] == before
    finally:
        signal.signal(number, usual)


def test_in_a_notebook_ctrl_c_saves_and_raises_keyboard_interrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    model, optimizer = noisy_perceptron(), dn.Adam(0.01)
    with pytest.raises(KeyboardInterrupt):
        fit(model, optimizer=optimizer, checkpoint=tmp_path, validation_callback=signal_in_callback(signal.SIGINT))
    assert optimizer.step == STEPS_PER_EPOCH + 1
    assert_identical(arrays_of(dn.load(tmp_path)), arrays_of(model))
    assert_identical(trained(model, optimizer=optimizer, checkpoint=tmp_path), trained())


@pytest.mark.parametrize(("times", "epochs"), [(2, 2), (1, 1)], ids=["twice", "after the last step"])
def test_ctrl_c_that_does_not_stop_a_step_interrupts_the_script(times, epochs, tmp_path):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trained(checkpoint=tmp_path, epochs=epochs, validation_callback=signal_in_callback(signal.SIGINT, times))
    finally:
        signal.signal(signal.SIGINT, usual)
    assert_identical(trained(checkpoint=tmp_path), trained())


def test_the_end_of_a_slurm_job_acts_as_a_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 2))
    with pytest.raises(SystemExit, match="75"):
        trained(checkpoint=tmp_path, epochs=None, validation_callback=lambda _state: time.sleep(0.1))


def test_a_run_on_another_thread_still_saves(tmp_path):
    thread = threading.Thread(target=trained, kwargs={"checkpoint": tmp_path})
    thread.start()
    thread.join()
    assert_identical(trained(checkpoint=tmp_path, time_limit=0), trained())
