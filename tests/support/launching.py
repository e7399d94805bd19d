"""Run a script as a real job, with a time limit."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHONPATH = os.pathsep.join([str(ROOT), str(ROOT / "tests")])  # so that scripts can import `support`
# Open MPI refuses root and more ranks than cores unless told; other launchers ignore these.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def mpiexec():
    """The launcher of the library that mpi4py loads: the one beside Python, or else the system's."""
    found = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    assert found, "no mpiexec was found; install the mpich extra"
    return found


@dataclass
class Result:
    status: int
    output: str  # stdout and stderr together
    seconds: float


class Job:
    """`ranks=None` is plain `python`. `prefix` wraps the whole command."""

    def __init__(self, script, ranks, folder, *arguments, env=None, prefix=()):
        if not isinstance(script, Path):
            script, text = folder / f"job_{time.monotonic_ns()}.py", script
            script.write_text(textwrap.dedent(text))
        launcher = [] if ranks is None else [mpiexec(), "-n", str(ranks)]
        self._log, self._started = folder / f"job_{time.monotonic_ns()}.log", time.monotonic()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, prefix), *launcher, sys.executable, str(script), *map(str, arguments)],
                cwd=folder,
                env=os.environ | _OPEN_MPI | {"PYTHONPATH": PYTHONPATH} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, count=1, timeout=120):
        """Return once the job has printed `text` that often."""
        deadline = time.monotonic() + timeout
        while self.output.count(text) < count:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.end()
                assert self.output.count(text) >= count, f"the job never printed {text!r}:\n{self.output}"
            time.sleep(0.005)

    def wait(self, timeout=120):
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job still ran after {timeout} s:\n{self.output}") from None
        finally:
            self.end()
        return Result(status, self.output, time.monotonic() - self._started)

    def end(self):
        for number in (signal.SIGTERM, signal.SIGKILL):  # a launcher passes the first on to its ranks
            if self.process.poll() is None:
                os.killpg(self.process.pid, number)
                time.sleep(1)


def run(script, ranks, folder, *arguments, timeout=120, check=True, **settings):
    """Run a file, or a script given as text, to its end."""
    result = Job(script, ranks, folder, *arguments, **settings).wait(timeout)
    assert not check or result.status == 0, result.output
    return result


def run_side_by_side(request, work):
    """For a module's fixture: a future of `work(name)` for each selected test with a `name`. Such jobs mostly wait."""
    items = (item for item in request.session.items if item.module is request.module and hasattr(item, "callspec"))
    names = dict.fromkeys(item.callspec.params["name"] for item in items if "name" in item.callspec.params)
    with ThreadPoolExecutor(4) as pool:
        yield {name: pool.submit(work, name) for name in names}
