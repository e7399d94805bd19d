import json
import os

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import distnet as dn

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X.argmax(1)


class Killed(Exception):
    pass


def new_run():
    return dn.Cost(dn.Dense(3, 3).initialize(0), dn.CrossEntropy()), dn.Adam(0.05)


def train(folder, run=None, then=lambda state: None, **settings):
    cost, optimizer = run or new_run()
    callbacks = [dn.JSONLines(folder / "log.jsonl"), dn.TensorBoard(folder / "events"), then]
    settings = {"batch_size": 10, "epochs": 4, "validation_data": (X, Y), "progress": False} | settings
    return dn.fit(cost, X, Y, optimizer=optimizer, callbacks=callbacks, **settings)


def lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def assert_logged_once(folder, validations):
    assert lines(folder / "log.jsonl") == validations
    files = [str(path) for path in (folder / "events").iterdir() if path.is_file()]
    steps = [each.step for file in files for each in LegacyEventFileLoader(file).Load() if each.HasField("summary")]
    assert len(files) <= 2
    assert steps == [row["step"] for row in validations]
    board = EventAccumulator(str(folder / "events")).Reload()
    for name in ("loss", "val_accuracy", "learning_rate"):
        assert [each.value for each in board.Scalars(name)] == pytest.approx([row[name] for row in validations])


def kill_at(step):
    def kill(state):
        if state.step == step:
            raise Killed

    return kill


def test_each_validation_is_logged(tmp_path):
    history = train(tmp_path / "new folder", validate_every=3)
    assert [row["step"] for row in history.validations] == [3, 4, 6, 8, 9, 12, 15, 16]
    assert_logged_once(tmp_path / "new folder", history.validations)


def test_a_resumed_run_forgets_what_was_logged_after_its_checkpoint(tmp_path):
    train(tmp_path, epochs=1, checkpoint=tmp_path / "run")
    saved = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    with pytest.raises(Killed):
        train(tmp_path, then=kill_at(12), checkpoint=tmp_path / "run")
    for path in (tmp_path / "run").iterdir():  # as if no later checkpoint had been due
        path.unlink()
    for path, content in saved.items():
        path.write_bytes(content)
    for path in (tmp_path / "log.jsonl", *(tmp_path / "events").iterdir()):  # killed in the middle of a record
        path.write_bytes(path.read_bytes()[:-9])
    expected = train(tmp_path / "uninterrupted").validations
    for _ in range(2):  # the second time the run is already finished
        train(tmp_path, checkpoint=tmp_path / "run")
        assert_logged_once(tmp_path, expected)


def test_a_running_tensorboard_follows_a_resume(tmp_path):
    train(tmp_path, max_steps=6, checkpoint=tmp_path / "run")
    board = plugin_event_accumulator.EventAccumulator(str(tmp_path / "events")).Reload()
    assert [each.step for each in board.Tensors("loss")] == [4, 6]
    train(tmp_path, checkpoint=tmp_path / "run")
    assert [each.step for each in board.Reload().Tensors("loss")] == [4, 8, 12, 16]


def test_a_second_call_with_the_same_optimizer_continues_the_log(tmp_path):
    run = new_run()
    first, second = (train(tmp_path, run, epochs=2).validations for _ in range(2))
    assert_logged_once(tmp_path, first + second)


def test_a_new_run_keeps_the_earlier_runs_log(tmp_path):
    first, second, third = (train(tmp_path, seed=seed).validations for seed in range(3))
    assert_logged_once(tmp_path, third)
    assert [lines(tmp_path / f"log.jsonl.{number}") for number in (1, 2)] == [first, second]
    earlier = EventAccumulator(str(tmp_path / "events" / "earlier-1")).Reload().Scalars("loss")
    assert earlier[-1].value == pytest.approx(first[-1]["loss"])


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", b'{"text": "mine"}\n', b"no newline", b"\xff\xfe\n"])
def test_a_file_that_is_no_log_is_left_alone(tmp_path, content):
    (tmp_path / "log.jsonl").write_bytes(content)
    with pytest.raises(dn.FormatError, match="other than a distnet log"):
        train(tmp_path)
    assert (tmp_path / "log.jsonl").read_bytes() == content


def test_a_pipe_is_refused_and_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "log.jsonl")
    with pytest.raises(ValueError, match="name of a file"):
        train(tmp_path)


def test_matrices_and_nan_are_valid_json(tmp_path):
    history = train(tmp_path, metrics={"matrix": "confusion_matrix", 'a "name"': lambda *_: np.nan})
    last = lines(tmp_path / "log.jsonl")[-1]
    assert last["val_matrix"] == history["val_matrix"][-1].tolist()
    assert last['val_a "name"'] is None
