"""Time contenders in turns, each with the settings that suit it best, and print tables of the results."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
# glibc otherwise returns large tensors to the system at every step, which costs the peers up to 75%.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
_SETTLE_SECONDS = 0.02  # for the last contender's threads to stop spinning
_SLOWS_BLAS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_FAR_BEHIND, _SECONDS_TO_START = 0.45, 120

type Timer = Callable[[str, int], float]  # (a workload, epochs) -> seconds


class Contender(NamedTuple):
    library: str  # "distnet", "torch" or "jax"
    ranks: int = 1
    arguments: Sequence[str] = ()
    prefix: Sequence[str] = ()


@contextmanager
def _started(contender: Contender, precision: str) -> Iterator[Timer]:
    library, ranks, arguments, prefix = contender
    environment = {name: value for name, value in os.environ.items() if name not in _SLOWS_BLAS}
    environment |= {} if library == "distnet" else PEER_ENVIRONMENT
    launcher = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks)] if ranks > 1 else []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address, log = str(folder / "requests"), stack.enter_context((folder / "log").open("w"))
        server = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        server.settimeout(_SECONDS_TO_START)
        program = [sys.executable, "-m", f"benchmarks.contenders.with_{library}", address, "--precision", precision]
        command = [*prefix, *launcher, *program, *arguments]
        stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))

        def seconds(name: str, epochs: int) -> float:
            time.sleep(_SETTLE_SECONDS)
            for line in lines:
                print(name, epochs, file=line, flush=True)
            return max(float(line.readline()) for line in lines)

        try:
            connections = [stack.enter_context(server.accept()[0]) for _ in range(ranks)]
            lines = [stack.enter_context(connection.makefile("rw")) for connection in connections]
            yield seconds
        except OSError, ValueError:
            print(f"{contender} wrote:\n{(folder / 'log').read_text()[-2000:]}", file=sys.stderr)
            raise


def _in_turns(timers: dict[str, Timer], peers: set[str], name: str, seconds: float, repeats: int) -> dict[str, float]:
    for timer in timers.values():
        timer(name, 1)
    pace = {title: 1 / timer(name, 1) for title, timer in timers.items()}  # epochs a second
    speeds = {title: list[float]() for title in timers}
    for _ in range(repeats):
        fastest = max((pace[title] for title in peers & timers.keys()), default=0)
        for title, timer in timers.items():
            if title not in peers or pace[title] > _FAR_BEHIND * fastest:
                epochs = max(1, round(seconds * pace[title]))
                pace[title] = epochs / timer(name, epochs)
                speeds[title].append(WORKLOADS[name].rows * pace[title])
    return {title: median(each or [WORKLOADS[name].rows * pace[title]]) for title, each in speeds.items()}


def race(
    contenders: dict[str, Contender],
    names: Sequence[str],
    seconds: float,
    repeats: int,
    precision: str = "float32",
    suits: Callable[[str, str], bool] = lambda _title, _name: True,
) -> list[dict[str, float]]:
    """For each workload, each contender's median of samples a second, after two epochs to warm up.

    A peer sits out the turns in which it is far behind the fastest.
    """
    peers = {title for title, contender in contenders.items() if contender.library != "distnet"}
    with ExitStack() as stack:
        timers = {title: stack.enter_context(_started(each, precision)) for title, each in contenders.items()}
        return [
            _in_turns({title: timers[title] for title in timers if suits(title, name)}, peers, name, seconds, repeats)
            for name in names
        ]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """As Markdown. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print(f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])} |")
