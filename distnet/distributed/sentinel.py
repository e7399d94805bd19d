"""End a rank that would wait for ever for the others to start MPI.

Starting MPI holds the interpreter lock, so the watch is a process of its own: this file, run as a script.
MPICH's launcher, unlike others, lets a job hang if a rank fails that early, as it does on a missing module.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_LAUNCHERS = ("hydra_pmi_proxy", "mpiexec", "mpirun", "orted", "orterun", "prte")
_LOOKS_TO_BE_SURE = 3  # a second apart; at first the launcher may still be starting ranks


@contextlib.contextmanager
def watching(timeout: float, size: int) -> Iterator[None]:
    command = [sys.executable, "-I", "-S", __file__, str(timeout), str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as sentinel:
        try:
            yield
        finally:
            sentinel.kill()


def mpich_files(process: int) -> set[Path]:
    """MPICH 5 removes these only at a clean end. One that is left over crashes a Slurm job of the same number."""
    with contextlib.suppress(OSError):
        mapped = Path(f"/proc/{process}/maps").read_text("latin-1")
        return set(map(Path, re.findall(r" (/dev/shm/mpich_shm_\w+)\n", mapped)))
    return set()


def _ranks_alive(process: int) -> set[int] | None:
    """Those that the launcher on this node still has, where that can be seen."""
    with contextlib.suppress(OSError):
        while not Path(f"/proc/{process}/comm").read_text().startswith(_LAUNCHERS):
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
        children = " ".join(file.read_text() for file in Path(f"/proc/{process}/task").glob("*/children")).split()
        variables = b"\0".join(map(_variables, children))
        return {int(rank) for rank in re.findall(rb"(?:^|\0)(?:PMI|OMPI_COMM_WORLD)_RANK=(\d+)", variables)} or None
    return None


def _variables(process: str) -> bytes:
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        return Path(f"/proc/{process}/environ").read_bytes()
    return b""


def _find_fault(process: int, timeout: float, size: int, files: set[Path]) -> str | None:
    """Returns nothing once the rank has gone. `files` gains those that it would leave behind."""
    local_size = int(os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 0)
    deadline, looks = time.monotonic() + timeout, 0
    while not select.select([sys.stdin], [], [], 1)[0]:
        files |= mpich_files(process)
        alive = _ranks_alive(process)
        looks = looks + 1 if alive and len(alive) < local_size else 0
        if alive and looks == _LOOKS_TO_BE_SURE:
            gone = f"rank {min(set(range(size)) - alive)}" if local_size == size else "another rank"
            return f"{gone} on {os.uname().nodename} exited before it imported distnet"
        if time.monotonic() > deadline:
            return f"some rank has not done so after {timeout:.0f} s. If that was only slow, raise stall_timeout"
    return None


def _main(timeout: float, size: int) -> None:
    process, files = os.getppid(), set[Path]()
    fault = _find_fault(process, timeout, size, files)
    for file in files:
        file.unlink(missing_ok=True)
    if fault:
        os.write(2, f"distnet: ending the job. Ranks are waiting for each other to start MPI, but {fault}.\n".encode())
        time.sleep(0.2)  # a launcher drops output that it has not yet forwarded
        if os.getppid() == process:
            os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    _main(float(sys.argv[1]), int(sys.argv[2]))
