"""Threads, the doctor, and the scripts in launch/. tests/slurm has Slurm and the wrong launchers."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import resumable
from support.launching import PYTHONPATH, ROOT, mpiexec, run
from support.problems import assert_close

from distnet.distributed import cores
from distnet.doctor import advice
from distnet.doctor.findings import Exchange, Rank

DOCTOR = "import runpy; runpy.run_module('distnet', run_name='__main__')"
TRAIN = "from support.problems import fit, perceptron; fit(perceptron(), checkpoint='run')"
NO_LIBRARY = {"MPI4PY_LIBMPI": "libmissing.so"}


def shell(*command, folder, **variables):
    path = os.pathsep.join([str(folder), str(Path(mpiexec()).parent), os.environ["PATH"]])
    env = os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHON": sys.executable, "PATH": path} | variables
    settings = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=folder, env=env, timeout=120, check=False, **settings)


@pytest.mark.parametrize(("ranks", "variables"), [(None, {}), (2, {}), (3, {}), (2, {"OMP_NUM_THREADS": "256"})])
def test_ranks_times_threads_fits_the_cores(ranks, variables, tmp_path, monkeypatch):
    for name in ("DISTNET_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    script = """
    import json, pathlib, threadpoolctl
    import distnet as dn
    from distnet.kernels.runtime.threads import thread_count

    dn.world().barrier()
    blas = max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)
    pathlib.Path(f"{dn.world().rank}.json").write_text(json.dumps([thread_count(), blas]))
    """
    run(script, ranks, tmp_path, env=variables)
    own, blas = np.sum([json.loads(file.read_text()) for file in tmp_path.glob("*.json")], axis=0)
    count = ranks or 1
    assert own == count * max(1, int(min(len(cores.allowed_cores()), cores.quota()) // count))
    assert blas <= max(count, len(cores.allowed_processors()))


def test_cores_are_divided_among_the_ranks_that_may_use_them(monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: 12)
    sockets = set("abcdefgh"), set("ijklmnop")
    assert int(cores.fair_share(sockets[0], [sockets[0]] * 2 + [sockets[1]])) == 4
    assert int(cores.fair_share({"a"}, [{"a"}, {"b"}])) == 1
    assert int(cores.fair_share(sockets[0], list(sockets))) == 6  # the container's quota


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 16),
        ({"OMP_NUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "3,1"}, 3),
        ({"OMP_NUM_THREADS": "64"}, 16),
        ({"OMP_NUM_THREADS": "64", "PBS_JOBID": "1"}, 16),  # a chunk that is the whole node
        ({"OMP_NUM_THREADS": "32", "PBS_JOBID": "1"}, 8),  # and one that is half of it
        ({"OMP_NUM_THREADS": "8", "PBS_JOBID": "1"}, 8),  # ompthreads=8
        ({"OMP_NUM_THREADS": "1", "DISTNET_THREADS": "20"}, 20),
    ],
)
def test_the_threads_of_four_ranks_on_64_cores(variables, expected, monkeypatch):
    counts = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(cores, "allowed_processors", lambda: set(range(64)))
    monkeypatch.setattr(cores, "allowed_cores", lambda: set(map(str, range(64))))
    monkeypatch.setattr(cores, "set_thread_count", counts.append)
    cores.use_cores(16, 4, limit_blas=False)
    monkeypatch.undo()
    assert counts == [expected]


def test_one_process_needs_no_mpi_library_and_a_job_says_how_to_get_one(tmp_path):
    result = run(TRAIN, 2, tmp_path, env=NO_LIBRARY, check=False)
    assert result.status != 0
    assert re.search(r"no MPI library was found.*\[mpich\]", result.output)
    assert not (tmp_path / "run").exists()
    run(TRAIN, None, tmp_path, env=NO_LIBRARY)
    assert re.search(
        r"(?s)MPI library +none.*not measured.*\[mpich\]", run(DOCTOR, None, tmp_path, "doctor", env=NO_LIBRARY).output
    )


def test_a_notebook_in_a_slurm_step_is_one_process_but_a_script_there_is_refused(tmp_path):
    step = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
    script = run(f"import ipykernel.zmqshell; {TRAIN}", None, tmp_path, env=step, check=False)
    assert "each of the 4 processes would train alone" in script.output
    kernel = "from ipykernel.inprocess import InProcessKernelManager as M; M().start_kernel()"
    run(f"{kernel}; {TRAIN}", None, tmp_path, env=step)


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_doctor_reports_once(ranks, tmp_path):
    report = run(DOCTOR, ranks, tmp_path, "doctor").output
    for line in (
        r"MPI library +(MPICH|Open MPI) \d",
        rf"Hosts +\S+ \(ranks: {ranks or 1}, cores: \d+\)",
        r"Binding +processors \d",
        r"Threads +\d",
        r"Vector instructions +\w",
        r"Shared memory +works",
        r"Allreduce +latency [\d.]+ us, bandwidth [\d.]+ GB/s",
        "What to change:|Nothing needs to change",
    ):
        assert len(re.findall(line, report)) == 1, report


def host(count=2, **changes):
    """Ranks that are bound to four of eight cores each."""
    usual = {"host": "node", "launchers_processors": set(range(8)), "core_quota": np.inf, "memory_domains": 2}
    usual |= {"threads": 4, "instructions": "AVX2", "free_in_dev_shm": 10**10, "can_write_cache": True}
    bound = (set(range(rank % 2 * 4, rank % 2 * 4 + 4)) for rank in range(count))
    return [
        Rank(rank, **usual | {"processors": own, "cores": set(map(str, own))} | changes)
        for rank, own in enumerate(bound)
    ]


@pytest.mark.parametrize(
    ("hosts", "exchange", "expected"),
    [
        ([host(), host()], Exchange(True, 3e-6, 9e9), None),
        ([host(9, threads=1)], None, "9 ranks share 8 cores"),
        ([host(threads=8)], None, "16 threads share 8 cores"),
        ([host(core_quota=4)], None, "8 threads share 4 cores"),
        ([host(threads=1)], None, "Only 2 of 8 cores"),
        ([host(1)], None, "off processors 4-7"),
        ([host(processors=set(range(8)))], None, "2 memory domains"),
        ([host(free_in_dev_shm=64 << 20)], None, "--shm-size"),
        ([host(can_write_cache=False)], None, "DISTNET_CACHE"),
        ([host(), host(4, threads=2)], None, "unequal numbers of ranks"),
        ([host(), host(instructions="AVX-512")], None, "processors differ"),
        ([host()], Exchange(False, 3e-6, 9e9), "cannot share memory"),
        ([host(), host()], Exchange(True, 3e-6, 1e8), "network is slow"),
    ],
)
def test_the_doctors_advice(hosts, exchange, expected):
    given = [*(line for ranks in hosts for line in advice.for_host(ranks)), *advice.for_job(hosts, exchange)]
    assert [expected in line for line in given] == [True] if expected else given == []


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    shutil.copytree(ROOT / "launch", folder / "launch scripts")
    return folder


def test_the_local_launcher_passes_on_paths_with_spaces_and_the_exit_status(project):
    launcher, script = project / "launch scripts/local", shutil.copy(resumable.__file__, project / "my script.py")
    stopped = shell(launcher, "3", script, "my $run; 1", "0", "0", folder=project)
    assert stopped.returncode == 75, stopped.stdout
    assert len(list(project.glob("my $run; 1/*.safetensors"))) == 1
    assert "usage:" in shell(launcher, script, "2", folder=project).stdout


def test_the_pbs_script_submits_itself_again_until_training_ends(project):
    """PBS is not run: this sets the variables that its manual lists, and stands in for qsub."""
    (project / "train.py").write_text(
        "import os, numpy, distnet as dn\n"
        "from support.resumable import train\n"
        "result = train(float(os.environ['PAUSE']), checkpoint='run')\n"
        "assert dn.world().size == 2\n"
        "numpy.savez(f'result {dn.world().rank}', **result)\n"
    )
    (project / "nodes").write_text("localhost\n" * 2)
    (project / "qsub").write_text("#!/bin/sh\ncat >submitted && chmod +x submitted\n")
    (project / "qsub").chmod(0o755)
    pbs = {"folder": project, "PBS_O_WORKDIR": str(project), "PBS_NODEFILE": str(project / "nodes")}

    first = shell(project / "launch scripts/pbs.sh", SECONDS_TO_TRAIN="1", PAUSE="0.5", **pbs)
    assert first.returncode == 75, first.stdout
    second = shell((project / "submitted").rename(project / "second"), PAUSE="0", **pbs)
    assert second.returncode == 0, second.stdout
    assert not (project / "submitted").exists()
    assert_close(np.load(project / "result 1.npz"), resumable.train())


def test_a_test_that_fails_on_one_rank_ends_the_run_and_shows_its_traceback(project):
    shutil.copy(ROOT / "tests/conftest.py", project)
    (project / "test_one_rank.py").write_text(
        "import distnet as dn\ndef test_it():\n    assert dn.world().rank == 0, 'only here'\n    dn.world().barrier()\n"
    )
    result = shell(ROOT / "launch/local", "2", "-m", "pytest", "--with-mpi", folder=project)
    assert result.returncode != 0
    assert re.search(r"(?s)test_it failed on rank 1.*AssertionError: only here", result.stdout), result.stdout
