"""Kill a random rank at random moments, saves included, and resume on a random number of ranks.

The long form: DISTNET_CHAOS_KILLS=100 python -m pytest tests/jobs/test_chaos.py --timeout=0 -s
"""

import os
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
from support.launching import Job, run
from support.problems import assert_close

import distnet as dn

SCRIPT = """
import os, sys
import numpy as np
import distnet as dn
from support.problems import fit, arrays_of, noisy_perceptron, table

os.write(1, f"process {os.getpid()};".encode())

class Announce(dn.Callback):
    def on_start(self, state):
        os.write(1, f"training from step {state.step};".encode())

    def on_validation(self, state):
        os.write(1, b"validated;")

steps, strategy, *folder = sys.argv[1:]
saving = dict(checkpoint=folder[0], checkpoint_every=0) if folder else {}
callbacks = [Announce(), dn.ReduceOnPlateau(patience=5, factor=0.8), dn.EarlyStopping(patience=10**9)]
history = fit(
    model := noisy_perceptron(), optimizer=dn.Adam(dn.Warmup(0.003, 20)), epochs=None, max_steps=int(steps),
    validation_data=table(21, seed=1), callbacks=callbacks, strategy=strategy, **saving,
)
if dn.world().rank == 0:
    np.savez("result.npz", **arrays_of(model), **history)
"""


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def named_shared_memory(processes):
    """What these processes have mapped and the system would not free by itself when they die."""
    maps = "".join(Path(f"/proc/{process}/maps").read_text() for process in processes)
    return re.findall(r" rw-s .* (/\S+)$", maps, re.MULTILINE)


def kill_once(folder, chance):
    """Returns the step that the job resumed from, and whether it died in the middle of a save."""
    ranks = chance.randint(1, 4)
    job = Job(SCRIPT, ranks, folder, 10**9, chance.choice(["auto", "allreduce"]), "run")
    job.wait_for("validated;")
    processes = [int(number) for number in re.findall(r"process (\d+);", job.output)]
    mapped = named_shared_memory(processes)
    time.sleep(chance.uniform(0, 0.2))
    os.kill(chance.choice(sorted(processes)), signal.SIGKILL)

    result = job.wait(timeout=10)
    assert result.status != 0
    assert "using the checkpoint before it" not in result.output
    deadline = time.monotonic() + 5
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline, "a rank outlived its job"
        time.sleep(0.01)
    assert not [path for path in mapped if os.path.exists(path)]
    for file in folder.glob("run/*.safetensors"):
        dn.load(file)
    return int(re.search(r"training from step (\d+);", result.output)[1]), any(folder.glob("run/.checkpoint-*"))


def finish_and_compare(folder, last_step):
    steps, results = last_step + 100, []
    for ranks, saving in ((None, []), (2, ["run"])):
        run(SCRIPT, ranks, folder, steps, "auto", *saving)
        results.append(dict(np.load(folder / "result.npz")))
    assert_close(*results)
    assert not any(folder.glob("run/.checkpoint-*"))


def test_kills_lose_nothing(tmp_path):
    chance = random.Random(0)
    kills = int(os.environ.get("DISTNET_CHAOS_KILLS", 5))
    steps, in_saves = zip(*(kill_once(tmp_path, chance) for _ in range(kills)), strict=True)
    print(f"{kills} kills over {steps[-1]} steps; {sum(in_saves)} left a half-written file")
    assert sorted(steps) == list(steps)
    assert steps[-1] > steps[0]
    finish_and_compare(tmp_path, steps[-1])


def test_a_kill_in_the_middle_of_a_write_leaves_the_checkpoint_before_it(tmp_path):
    dies_writing = """
import resource, signal
import distnet as dn
def limit_files(self, state):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
dn.EarlyStopping.on_validation = limit_files
"""
    assert run(dies_writing + SCRIPT, 2, tmp_path, 20, "auto", "run", check=False).status != 0
    assert [file.stat().st_size for file in tmp_path.glob("run/.checkpoint-*")] == [3000]
    assert "training from step 6;" in run(SCRIPT, 2, tmp_path, 20, "auto", "run").output
    finish_and_compare(tmp_path, 0)
