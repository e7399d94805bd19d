"""Signals and time limits, delivered to real jobs."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from support import resumable
from support.launching import Job, run, run_side_by_side
from support.problems import assert_close

SCRIPT = Path(resumable.__file__)
# The number of ranks, who gets the signal, and which.
CASES = {
    "SIGUSR1 to one rank": (3, "rank", signal.SIGUSR1),
    "SIGUSR1 to the launcher": (2, "launcher", signal.SIGUSR1),
    "SIGTERM to one rank": (2, "rank", signal.SIGTERM),
    "SIGTERM without a launcher": (None, "launcher", signal.SIGTERM),
    "Ctrl-C without a launcher": (None, "group", signal.SIGINT),
    "time limit": (2, None, None),
    "SIGTERM to the launcher": (2, "launcher", signal.SIGTERM),
    "Ctrl-C to the launcher": (2, "group", signal.SIGINT),
}
UP_TO_THE_LAUNCHER = ["SIGTERM to the launcher", "Ctrl-C to the launcher"]


@pytest.fixture(scope="module")
def uninterrupted():
    return resumable.train()


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory, uninterrupted):
    base = tmp_path_factory.mktemp("preempted")

    def work(name):
        (ranks, target, number), folder = CASES[name], base / name
        folder.mkdir()
        job = Job(SCRIPT, ranks, folder, "run", 0.3, *[] if target else [4])
        if target:
            job.wait_for(last_rank := f"rank {(ranks or 1) - 1} of {ranks or 1} is process ", count=3)
            process = int(re.search(last_rank + r"(\d+);", job.output)[1]) if target == "rank" else job.process.pid
            (os.killpg if target == "group" else os.kill)(process, number)
        stopped, saves = job.wait(), len(list(folder.glob("run/*.safetensors")))
        return stopped, saves, run(SCRIPT, ranks, folder, "run", 0), np.load(folder / "run/result.npz")

    yield from run_side_by_side(request, work)


@pytest.mark.parametrize("name", [name for name in CASES if name not in UP_TO_THE_LAUNCHER])
def test_the_job_saves_exits_with_75_and_resumes(name, jobs, uninterrupted):
    stopped, saves, resumed, result = jobs[name].result()
    assert stopped.status == 75, stopped.output
    assert "the script went on" not in stopped.output
    assert "Traceback" not in stopped.output
    (step,) = re.findall(r"saved step (\d+) to .*; exiting with status 75", stopped.output)
    assert saves == 1 + (int(step) > 7)  # the first epoch's end is saved too
    assert f"resuming from step {step} " in resumed.output
    assert_close(result, uninterrupted)


@pytest.mark.parametrize("name", UP_TO_THE_LAUNCHER)
def test_a_launcher_that_may_leave_no_time_does_no_harm(name, jobs, uninterrupted):
    stopped, _, _, result = jobs[name].result()
    assert stopped.status != 0, stopped.output
    assert "the script went on" not in stopped.output
    assert_close(result, uninterrupted)
