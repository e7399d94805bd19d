"""Progress on a real terminal, in a log and in a real notebook kernel; and the files that a job leaves."""

import contextlib
import itertools
import json
import os
import pty
import re
import subprocess
import sys
import termios

import pyte
import pytest
from jupyter_client.manager import start_new_kernel
from support.launching import ROOT, mpiexec, run

SCRIPT = """
import time
import numpy as np
import distnet as dn

x = np.random.default_rng(0).normal(size=(400, 3))
y = x.argmax(1)

def report(state):
    time.sleep(0.12)
    if state.epoch == 2:
        print("from the", "callback")

def train(callbacks=(), **settings):
    cost = dn.Cost(dn.Dense(3, 3), dn.CrossEntropy())
    settings |= {"validation_data": (x, y), "callbacks": [report, *callbacks]}
    return dn.fit(cost, x, y, optimizer=dn.Adam(0.1), batch_size=20, epochs=4, **settings)
"""


def screen_lines(text, columns):
    screen = pyte.Screen(columns, 30)
    pyte.Stream(screen).feed(text)
    return [line.rstrip() for line in screen.display if line.strip()]


def assert_one_bar(text, columns):
    assert re.search(r"epoch 3/4.* loss [\d.]+, [\d.]+[kM]? samples/s, \d\d:\d\d left", text)
    lines = screen_lines(text, columns)
    assert lines[0] == "from the callback", lines
    assert re.fullmatch(r"epoch 4/4 \|(█+|#+)\| loss .* samples/s.*", lines[1]), lines
    assert re.match(r"loss .*val_accuracy", lines[2]), lines
    assert lines[3].startswith("time: ")


@pytest.mark.parametrize(("ranks", "columns"), [(None, 80), (2, 60)])
def test_a_terminal_gets_one_bar_that_fits_and_makes_way_for_print(ranks, columns, tmp_path):
    # A launcher forwards the two streams in no fixed order, so there the callback prints to the bar's.
    (tmp_path / "train.py").write_text(f"{SCRIPT}\nimport sys\n{'sys.stdout = sys.stderr' if ranks else ''}\ntrain()")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, columns))
    command = [*([mpiexec(), "-n", str(ranks)] if ranks else []), sys.executable, tmp_path / "train.py"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    subprocess.run(command, **streams, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=120, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # the end is an error here
        while chunk := terminal.read(4096):
            shown += chunk
    assert_one_bar(shown.decode(), columns)


def test_a_notebook_gets_one_bar_no_red_text_and_one_picture():
    manager, client = start_new_kernel(env=os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "inline"})
    messages = []
    try:
        reply = client.execute_interactive(f"{SCRIPT}\ntrain().plot()", output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    streams = [message["content"] for message in messages if message["msg_type"] == "stream"]
    assert {stream["name"] for stream in streams} == {"stdout"}
    assert_one_bar("".join(stream["text"] for stream in streams).replace("\n", "\r\n"), 100)
    assert sum("image/png" in message["content"].get("data", ()) for message in messages) == 1


def test_a_job_on_three_ranks_writes_everything_once(tmp_path):
    ending = """
history = train([dn.JSONLines("log.jsonl"), dn.TensorBoard("events")], timeline="timeline.json")
history.plot("run.png")
dn.export_onnx(dn.Dense(3, 3).initialize(0), "model.onnx", 3)
classifier = dn.DistnetClassifier(4, max_iter=30, tol=1, n_iter_no_change=1).fit(x, y)  # with no random_state
assert dn.world().broadcast(classifier.loss_curve_) == classifier.loss_curve_
if dn.world().rank == 1:
    dn.DistnetRegressor(4, tol=1, n_iter_no_change=1, distributed=False).fit(x, classifier.predict(x))
"""
    output = run(SCRIPT + ending, 3, tmp_path).output
    [log] = tmp_path.glob("job_*.log")
    assert b"\r" not in log.read_bytes()
    assert re.findall(r"epoch (\d)/4: loss .* val_accuracy .* samples/s", output) == list("1234")
    assert output.count("slowest rank") == 1
    assert [json.loads(line)["epoch"] for line in (tmp_path / "log.jsonl").read_text().splitlines()] == [1, 2, 3, 4]
    assert len(list((tmp_path / "events").iterdir())) == 1
    written = sorted(path.name for path in tmp_path.iterdir() if not path.name.startswith("job_"))
    assert written == ["events", "log.jsonl", "model.onnx", "run.png", "timeline.json"]

    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert [name[:6] for name in names.values()] == ["rank 0", "rank 1", "rank 2"]
    validations = []
    for track in names:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert sum(event["name"] == "backward" for event in slices) == 80
        # Perfetto drops slices that overlap.
        assert all(0 <= one["ts"] <= one["ts"] + one["dur"] <= other["ts"] for one, other in itertools.pairwise(slices))
        validations.append(
            max((e for e in slices if e["name"] == "validation"), key=lambda e: (e["dur"] > 1e5, e["ts"]))
        )
    # All ranks sit out the same callback, so their clocks must agree on when it was.
    assert max(event["ts"] for event in validations) < min(event["ts"] + event["dur"] for event in validations)
