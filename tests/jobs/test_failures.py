"""A rank that fails, exits, freezes or goes its own way ends the job, and one that is only slow does not."""

import re
import textwrap
import time

import pytest
from support.launching import run, run_side_by_side

PRELUDE = """
import ctypes, os, signal, sys, time

rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])  # without starting MPI

def now(action, *arguments):
    os.write(2, f"fault at {time.time()};".encode())
    action(*arguments)

def fail():
    raise ZeroDivisionError("the cause")

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

def sleep_with_the_interpreter_lock(seconds):
    ctypes.PyDLL(None).sleep(seconds)

if rank == 1:
    exec(sys.argv[1])

import distnet as dn
from support.problems import fit, network, perceptron, table

def fit_with_fault(*fault, **settings):
    class Faulty(dn.ParametricFunction):
        _steps = 0

        def forward(self, x, context):
            self._steps += context.training
            if (rank, self._steps) == (1, 3):
                now(*fault)
            return x, lambda gradient: gradient

    fit(network(dn.Dense(6, 3), Faulty()), **settings)

def fit_with_callback(*action):
    fit(perceptron(), epochs=1, validation_callback=lambda state: now(*action), stall_timeout=2)
"""
TRACEBACK = r"(?s)in fail\n.*ZeroDivisionError: the cause.*rank {} on \S+ failed"
# The launcher kills the others at once. Open MPI's names the rank, and MPICH's only a process.
LAUNCHERS_REPORT = r"rank 1\b|BAD TERMINATION"
BEFORE_IMPORT = {"error before the import": "now(fail)", "exit before the import": "now(sys.exit)"}
FATAL = {
    "error before the import": (
        "fit(perceptron())",
        r"(?s)the cause.*(rank 1 on \S+ exited before|Process name: \S+,1\])",
    ),
    "exit before the import": ("fit(perceptron())", r"rank 1 on \S+ exited before it imported distnet"),
    "error before fit": ("rank == 1 and now(fail); fit(perceptron())", TRACEBACK.format(1)),
    "error while the others are busy": ("rank == 1 and now(fail); time.sleep(100)", TRACEBACK.format(1)),
    "error in a layer": ("fit_with_fault(fail)", TRACEBACK.format(1)),
    "error in the callback": ("fit_with_callback(fail)", TRACEBACK.format(0)),
    "error that one rank catches": (
        """
        try:
            fit_with_fault(fail, strategy="allreduce")
        except ZeroDivisionError:
            time.sleep(100)
        """,
        r"(?s)waiting in step 3 of fit, but rank 1 on \S+ left it with this error.*the cause",
    ),
    "exit before fit": (
        "rank == 1 and now(sys.exit); fit(perceptron())",
        r"waiting in fit, but rank 1 on \S+ has exited",
    ),
    "exit in a step": ("fit_with_fault(sys.exit, 0)", r"waiting in step 3 of fit, but rank 1 on \S+ left it"),
    "exit without cleaning up": ("fit_with_fault(os._exit, 3)", None),  # MPICH's launcher at times says nothing
    "killed": ("fit_with_fault(signal.raise_signal, signal.SIGKILL)", LAUNCHERS_REPORT),
    "predict under a rank check": (
        "fit(perceptron()); rank == 0 and now(dn.predict, perceptron(), table()[0])",
        r"Rank 0 is waiting in predict, but rank 1 on \S+ has exited",
    ),
    "different calls": (
        "dn.world(); now(dn.predict, perceptron(), table()[0]) if rank == 1 else fit(perceptron())",
        r"waiting in fit, but rank 1 on \S+ is in predict|Rank 1 is waiting in predict, but rank 2 on \S+ is in fit",
    ),
    "a skipped step": (
        """
        trainer = dn.Trainer(dn.Cost(perceptron(), dn.CrossEntropy()), dn.SGD())
        for _ in range(2 if rank == 1 else 3):
            trainer.step(*table(10))
        now(dn.world().barrier)
        """,
        r"step 3 of Trainer.step, but rank 1 on \S+ is in world\(\).barrier|Rank 1 is waiting in world\(\).barrier",
    ),
    "frozen in a step": (
        "fit_with_fault(freeze, stall_timeout=2)",
        r"waiting in step 3 of fit, but after \d+ s rank 1 did not answer",
    ),
    "frozen in the callback": ("fit_with_callback(freeze)", "validation after step 7 of fit, .* rank 0 did not answer"),
    "stuck in a step": (
        "fit_with_fault(time.sleep, 100, stall_timeout=2, strategy='allreduce')",
        r"waiting in step 3 of fit, but after \d+ s rank 1 on \S+ never arrived",
    ),
    "stuck before MPI starts": (
        "rank == 1 and now(time.sleep, 100); fit(perceptron(), stall_timeout=1)",
        r"to start MPI, but some rank has not done so after 6 s",
    ),
}
HARMLESS = {
    "long callback": "fit_with_callback(time.sleep, 5)",
    "long callback that holds the interpreter lock": "fit_with_callback(sleep_with_the_interpreter_lock, 5)",
    "long work on one rank after the others have finished": """
        os.environ["DISTNET_STALL_TIMEOUT"] = "2"
        dn.world().barrier()
        rank == 0 and sleep_with_the_interpreter_lock(5)
        """,
    "one rank compiles while the others have a cache": """
        if rank == 1:
            os.environ["DISTNET_CACHE"] = "empty"
        dn.world().barrier()
        fit(network(dn.Dense(6, 3)), stall_timeout=0.5)
        """,
    "helper processes": """
        import multiprocessing, subprocess
        def train_alone():
            assert dn.world().size == 1
            fit(perceptron())
        helper = [sys.executable, "-c", "import distnet as dn; assert dn.world().size == 1"]
        subprocess.run([sys.executable, "-c", "import distnet"], check=True)
        fit(perceptron())
        if rank == 0:
            subprocess.run(helper, check=True)
            (child := multiprocessing.get_context("fork").Process(target=train_alone)).start()
            child.join()
            assert child.exitcode == 0
        assert dn.world().sum(1) == 3
        """,
    "the script starts and ends MPI itself": """
        from mpi4py import MPI
        fit(perceptron())
        assert dn.world().size == MPI.COMM_WORLD.size == 3
        MPI.Finalize()
        """,
}


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    # Compiling is excused from every time limit, so it is done beforehand.
    warm_up = "fit(perceptron()); dn.predict(perceptron(), table()[0]); fit_with_fault(int)"
    run(PRELUDE + warm_up, 3, tmp_path_factory.mktemp("warm"), "")
    folder = tmp_path_factory.mktemp("jobs")

    def work(name):
        script = FATAL[name][0] if name in FATAL else HARMLESS[name]
        early = BEFORE_IMPORT.get(name, "")
        return run(PRELUDE + textwrap.dedent(script), 3, folder, early, timeout=90, check=False), time.time()

    yield from run_side_by_side(request, work)


@pytest.mark.parametrize("name", FATAL)
def test_the_job_ends_soon_and_names_the_rank(name, jobs):
    result, ended = jobs[name].result()
    assert result.status not in (0, 75), result.output
    if report := FATAL[name][1]:
        assert re.search(report, result.output), result.output
    allowance = 10 * ("before the import" in name or "before MPI" in name)  # other ranks are still starting up
    assert ended - float(re.search("fault at (.*?);", result.output)[1]) < 10 + allowance


@pytest.mark.parametrize("name", HARMLESS)
def test_the_job_is_left_to_finish(name, jobs):
    result, _ = jobs[name].result()
    assert result.status == 0, result.output
