"""Tell a rank from a program that has merely inherited a rank's variables under Slurm.

A shell in `srun --pty` is itself the rank, and what is typed into it is not. A batch script is no rank, but
`sbatch` hands it every variable of the step that submitted it. A launcher run from either sets its own.
"""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

_LAUNCH_VARIABLES = ("PMI_", "PMIX_", "OMPI_COMM_", "MV2_COMM_", "MPI_LOCAL", "SLURM_STEP_", "SLURM_PROCID")
_JOB_CONTROL = 1 << signal.SIGTSTP - 1 | 1 << signal.SIGTTOU - 1


def _read(process: int, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{process}/{name}").read_bytes())
    except OSError:  # it has ended, or is another user's
        return ""


def _status(process: int, field: str, base: int = 10) -> int:
    found = re.search(rf"^{field}:\s*(\w+)", _read(process, "status"), re.MULTILINE)
    return int(found[1], base) if found else 0


def _ancestors() -> Iterator[int]:
    process = os.getpid()
    while process := _status(process, "PPid"):
        yield process


def _launch_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(_LAUNCH_VARIABLES)}


def _has_same_launch(process: int) -> bool:
    started_with = dict(entry.partition("=")[::2] for entry in _read(process, "environ").split("\0"))
    return _launch_variables(started_with) == _launch_variables(os.environ)


def _is_interactive_shell(process: int) -> bool:
    """Shells ignore the terminal's stop signals exactly when they take commands from it."""
    return _status(process, "SigIgn", 16) & _JOB_CONTROL == _JOB_CONTROL


def _is_batch_script(task: int) -> bool:
    """Its own command line is lost in an `exec`, and some sites hide that of its parent."""
    return "/slurm_script\0" in _read(task, "cmdline") or ".batch]" in _read(_status(task, "PPid"), "cmdline")


def has_inherited_launch() -> bool:
    if "SLURM_TASK_PID" not in os.environ:
        return False
    task = int(os.environ["SLURM_TASK_PID"])
    if _is_batch_script(task) and _has_same_launch(task):
        return True
    # A program that was detached from its shell has lost it as an ancestor.
    shells = filter(_is_interactive_shell, (task, *_ancestors()))
    return "SLURM_PTY_PORT" in os.environ and any(map(_has_same_launch, shells))
