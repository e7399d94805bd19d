"""On a real Slurm, and with real wrong launchers: `tests/support/with-slurm python -m pytest -n 2 tests/slurm`."""

import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support import resumable
from support.launching import PYTHONPATH, ROOT, mpiexec, run
from support.problems import assert_identical

ENVIRONMENT = os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHON": sys.executable}
OPEN_MPI_LIBRARY = {"MPI4PY_LIBMPI": "libmpi.so.40"}
TRAIN = """
import distnet as dn
from support.problems import fit, perceptron

fit(perceptron(), checkpoint="run")
print(f"trained on {dn.world().size};")
"""


def slurm(*command, folder=None):
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class BatchJob:
    def __init__(self, folder, number):
        self._log, self.number = folder / "job.log", number

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", self.number))[1]

    def wait_until(self, has_happened):
        deadline = time.monotonic() + 120
        while not has_happened():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.1)

    def wait(self):
        self.wait_until(lambda: self.field("JobState") in ("COMPLETED", "FAILED"))
        return self.field("JobState"), int(self.field("Restarts"))


def submit(folder, *arguments):
    return BatchJob(folder, slurm("sbatch", "--parsable", "--output=job.log", *arguments, folder=folder).strip())


def test_a_job_that_is_warned_requeues_itself_and_ends_with_the_uninterrupted_weights(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    script = shutil.copy(resumable.__file__, folder / "my script.py")
    run(script, 2, folder, "uninterrupted", 0)
    job = submit(folder, "--ntasks=2", "--time=10", ROOT / "launch/slurm.sbatch", script, "my run", 0.05)

    job.wait_until(lambda: job.output.count("rank 1 of 2") > 9)
    slurm("scancel", "--batch", "--signal=USR1", job.number)  # as Slurm does before the time limit

    assert job.wait() == ("COMPLETED", 1), job.output
    (step,) = re.findall(r"saved step (\d+) to", job.output)
    assert f"resuming from step {step} in {folder}/my run" in job.output
    assert job.output.count("the script went on") == 2
    assert_identical(*(np.load(folder / name / "result.npz") for name in ("my run", "uninterrupted")))


def test_a_warning_that_comes_before_fit_is_not_lost(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import runpy, time\n"
        "print('loading', flush=True)\n"
        "time.sleep(2)\n"
        "runpy.run_module('support.resumable', run_name='__main__')\n"
    )
    job = submit(tmp_path, "--ntasks=2", ROOT / "launch/slurm.sbatch", script, "run", 0.3)
    job.wait_until(lambda: job.output.count("loading") == 2)
    slurm("scancel", "--batch", "--signal=USR1", job.number)
    job.wait_until(lambda: "requeueing" in job.output)
    slurm("scancel", job.number)
    assert "exiting with status 75" in job.output


def test_a_rank_that_srun_ends_on_its_way_out_does_not_prevent_the_requeue(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import os, signal, sys\n"
        "signal.signal(signal.SIGUSR1, lambda *_: os.environ['SLURM_PROCID'] == '0' and sys.exit(75))\n"
        "print('ready', flush=True)\n"
        "while True: signal.pause()\n"
    )
    job = submit(tmp_path, "--ntasks=2", ROOT / "launch/slurm.sbatch", script)
    job.wait_until(lambda: job.output.count("ready") == 2)
    slurm("scancel", "--batch", "--signal=USR1", job.number)
    job.wait_until(lambda: "requeueing" in job.output)
    slurm("scancel", job.number)
    assert re.search("task 1: (Terminated|Killed)", job.output)


def test_a_job_that_fails_is_not_requeued(tmp_path):
    (script := tmp_path / "train.py").write_text("import distnet as dn\n1 / dn.world().rank\ndn.world().barrier()\n")
    job = submit(tmp_path, "--ntasks=2", ROOT / "launch/slurm.sbatch", script)
    assert job.wait() == ("FAILED", 0)
    assert re.search(r"(?s)ZeroDivisionError.*rank 0 on \S+ failed", job.output)


def test_plain_python_in_a_batch_script_is_one_process(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    job = submit(tmp_path, "--ntasks=4", '--wrap="$PYTHON" train.py')
    assert job.wait() == ("COMPLETED", 0), job.output
    assert "trained on 1;" in job.output


def test_a_job_that_meets_its_time_limit_is_requeued_although_one_rank_exits_late(tmp_path):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\n"{sys.executable}" "$@"\nstatus=$?\n[ "$SLURM_PROCID" = 1 ] && exec sleep 60\nexit $status\n'
    )
    python.chmod(0o755)
    options = "--ntasks=2", f"--export=ALL,PYTHON={python}"
    job = submit(tmp_path, *options, ROOT / "launch/slurm.sbatch", resumable.__file__, "run", 0, 0)
    job.wait_until(lambda: "requeueing" in job.output or job.field("JobState") == "FAILED")
    slurm("scancel", job.number)
    assert re.search("(?s)exiting with status 75.*task 1: (Terminated|Killed).*requeueing", job.output), job.output


def test_a_job_with_a_killed_rank_is_not_requeued(tmp_path):
    (script := tmp_path / "train.py").write_text("import signal\nsignal.raise_signal(signal.SIGKILL)\n")
    assert submit(tmp_path, "--ntasks=2", ROOT / "launch/slurm.sbatch", script).wait() == ("FAILED", 0)


def on_a_terminal(folder, *command, typed=""):
    terminal, users_end = os.openpty()
    os.write(terminal, typed.encode())
    try:
        srun = ["srun", "--ntasks=2", "--pty", *command]
        subprocess.run(srun, cwd=folder, env=ENVIRONMENT, stdin=users_end, stdout=users_end, timeout=60, check=False)
    finally:
        os.close(terminal), os.close(users_end)


def write_counting_script(folder):
    (folder / "count.py").write_text(
        "import sys, distnet as dn\nprint(dn.world().sum(1), file=open(sys.argv[1], 'a'), flush=True)\n"
    )


@pytest.mark.parametrize("protocol", ["none", "pmi2", "pmix"])
def test_plain_python_in_an_interactive_shell_is_one_process(protocol, tmp_path):
    write_counting_script(tmp_path)
    commands = {
        "plain": '"$PYTHON" count.py plain',
        "nohup": 'nohup "$PYTHON" count.py nohup </dev/null & wait',
        "script": """sh -c 'timeout 50 "$PYTHON" count.py script; true' </dev/null""",
        "detached": '(setsid "$PYTHON" count.py detached </dev/null &) | cat',
    }
    typed = "; ".join([*commands.values(), "exit\n"])
    on_a_terminal(tmp_path, f"--mpi={protocol}", "bash", "--norc", "-i", typed=typed)
    assert {name: (tmp_path / name).read_text() for name in commands} == dict.fromkeys(commands, "1\n")


def test_launchers_in_an_interactive_shell_give_one_job(tmp_path):
    write_counting_script(tmp_path)
    launchers = {"srun": "srun --overlap", "mpiexec": f"{mpiexec()} -launcher fork"}
    typed = "".join(f'{command} -n 2 "$PYTHON" count.py {name} </dev/null; ' for name, command in launchers.items())
    on_a_terminal(tmp_path, "--mpi=pmi2", "bash", "--norc", "-i", typed=f"{typed}exit\n")
    assert {name: (tmp_path / name).read_text() for name in launchers} == dict.fromkeys(launchers, "2\n2\n")


@pytest.mark.parametrize("wrapper", [[], ["bash", "-c", 'timeout 50 "$@"; true', "wrapper"]], ids=["plain", "wrapped"])
def test_a_script_that_srun_runs_on_a_terminal_is_one_job(wrapper, tmp_path):
    write_counting_script(tmp_path)
    on_a_terminal(tmp_path, "--mpi=pmi2", *wrapper, sys.executable, "count.py", "ranks")
    assert (tmp_path / "ranks").read_text() == "2\n2\n"


def test_pythons_prompt_on_a_terminal_is_one_process(tmp_path):
    write_counting_script(tmp_path)
    typed = "import sys; sys.argv.append('ranks'); import count; exit()\n"
    on_a_terminal(tmp_path, "--mpi=pmi2", "env", "PYTHON_BASIC_REPL=1", sys.executable, typed=typed)
    assert (tmp_path / "ranks").read_text() == "1\n"


@pytest.mark.parametrize("launcher", [["srun", "--mpi=pmi2"], ["salloc", "-n", 2, mpiexec()]], ids=["srun", "mpiexec"])
def test_a_job_that_a_rank_submits_starts_afresh(launcher, tmp_path):
    write_counting_script(tmp_path)
    (tmp_path / "next.sh").write_text(
        "#!/bin/sh\n"
        '"$PYTHON" count.py plain\n'
        'srun --mpi=pmi2 "$PYTHON" count.py srun\n'
        f'{mpiexec()} -n 2 "$PYTHON" count.py mpiexec\n'
        'exec "$PYTHON" count.py exec\n'
    )
    script = """
    import subprocess, distnet as dn
    if dn.world().rank == 0:
        subprocess.run(["sbatch", "--ntasks=2", "--output=job.log", "next.sh"], check=True)
    """
    output = run(script, None, tmp_path, prefix=[*launcher, "-n", 2], env={"PYTHON": sys.executable}).output
    job = BatchJob(tmp_path, re.search(r"Submitted batch job (\d+)", output)[1])
    assert job.wait() == ("COMPLETED", 0), job.output
    expected = {"plain": "1\n", "srun": "2\n2\n", "mpiexec": "2\n2\n", "exec": "1\n"}
    assert {name: (tmp_path / name).read_text() for name in expected} == expected


@pytest.mark.parametrize(
    ("launcher", "library"),
    [
        (["srun", "--mpi=pmi2", "-n", 3], {}),
        (["salloc", "-n", 3, mpiexec()], {}),
        (["srun", "--mpi=pmix", "-n", 3], OPEN_MPI_LIBRARY),
    ],
    ids=["srun and MPICH", "mpiexec in an allocation", "srun and Open MPI"],
)
def test_a_launcher_that_matches_gives_one_job(launcher, library, tmp_path):
    assert run(TRAIN, None, tmp_path, prefix=launcher, env=library).output.count("trained on 3;") == 3


@pytest.mark.parametrize(
    ("launcher", "library"),
    [
        (["srun", "--mpi=none"], {}),
        (["srun", "--mpi=pmix"], {}),
        (["/usr/bin/mpirun.openmpi"], {}),
        ([mpiexec()], OPEN_MPI_LIBRARY),
        (["srun", "--mpi=none"], OPEN_MPI_LIBRARY),
        (["srun", "--mpi=pmi2"], OPEN_MPI_LIBRARY),
    ],
    ids=lambda part: os.path.basename(part[-1]) if isinstance(part, list) else "Open MPI" if part else "MPICH",
)
def test_a_launcher_that_does_not_match_is_refused_before_anything_is_written(launcher, library, tmp_path):
    result = run(TRAIN, None, tmp_path, prefix=[*launcher, "-n", 2], env=library, check=False, timeout=60)
    assert result.status != 0
    assert re.search("the launcher and the MPI library do not match.*--mpi=.*pip uninstall mpich", result.output), (
        result.output
    )
    assert "trained on" not in result.output
    assert not (tmp_path / "run").exists()


def test_the_doctor_sees_a_wrong_launcher_on_the_path_and_a_wheel_that_hides_the_sites_library(tmp_path):
    (tmp_path / "mpiexec").symlink_to("/usr/bin/mpiexec.openmpi")
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    report = run(
        "import runpy; runpy.run_module('distnet', run_name='__main__')",
        None,
        tmp_path,
        "doctor",
        prefix=["salloc"],
        env=path,
    )
    report = " ".join(report.output.split())
    assert "mpiexec could not start two ranks: the launcher and the MPI library do not match" in report
    assert f"Start jobs with {mpiexec()}" in report
    assert "The mpich wheel hides any MPI module" in report
