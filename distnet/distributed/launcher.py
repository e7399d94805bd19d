"""What the environment says about how this process was started, before MPI is."""

import multiprocessing
import os
import sys
from dataclasses import dataclass

from . import slurm

# Children inherit a launcher's variables. These marks tell them that they are not the rank.
_IMPORTED, _STARTED = "DISTNET_IMPORTED_BY", "DISTNET_MPI_STARTED_BY"
_SRUN = "Slurm's srun"


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int | None  # PMIx does not say
    ranks_on_node: int | None


def _number(name: str) -> int | None:
    # Slurm writes lists such as "4(x2),3", whose first entry is the largest.
    digits = os.environ.get(name, "").replace("(", ",").partition(",")[0]
    return int(digits) if digits.isdigit() else None


def _from_variables() -> Launch | None:
    """`mpirun` inside a Slurm job also sees Slurm's variables, so its own come first.

    `SLURM_NTASKS` is ignored: a batch script, which is no rank, has it too.
    """
    slurm_local = _number("SLURM_STEP_TASKS_PER_NODE")
    for launcher, rank, size, local in (
        ("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", _number("OMPI_COMM_WORLD_LOCAL_SIZE")),
        ("MVAPICH's mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", _number("MV2_COMM_WORLD_LOCAL_SIZE")),
        (
            "a PMI launcher (MPICH's mpiexec, or srun --mpi=pmi2)",
            "PMI_RANK",
            "PMI_SIZE",
            _number("MPI_LOCALNRANKS") or slurm_local,
        ),
        (_SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", slurm_local),
    ):
        if count := _number(size):
            return Launch(launcher, _number(rank) or 0, count, local)
    for launcher, rank in (
        ("a PMIx launcher", "PMIX_RANK"),
        ("Cray's launcher", "PALS_RANKID"),
        ("Cray's aprun", "ALPS_APP_PE"),
    ):
        if (number := _number(rank)) is not None:
            return Launch(launcher, number, None, _number("PALS_LOCAL_SIZE"))
    return None


def _described(launch: Launch) -> str:
    """With Slurm's numbers, because a job that a rank submits inherits its marks."""
    return f"{launch!r} {os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"


def _marked_by_parent(mark: str, launch: Launch) -> bool:
    process, _, described = os.environ.get(mark, "").partition(" ")
    return described == _described(launch) and process != str(os.getpid())


def is_notebook() -> bool:
    """A running kernel, since a script may import ipykernel too."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _is_attended(launch: Launch) -> bool:
    """Of a step's tasks only the first gets what is typed, be it in a notebook or at Python's prompt."""
    if is_notebook():
        return launch.launcher == _SRUN and launch.rank == 0 and "PMIX_RANK" not in os.environ
    return "SLURM_PTY_PORT" in os.environ and hasattr(sys, "ps1")


def detect() -> Launch | None:
    """The launch that this process is one of several ranks of, if any."""
    launch = _from_variables()
    if launch is None or launch.size == 1 or multiprocessing.parent_process() or _marked_by_parent(_STARTED, launch):
        return None
    return None if _is_attended(launch) or slurm.has_inherited_launch() else launch


def is_first_to_import(launch: Launch) -> bool:
    """False in a helper program that a rank runs, which must leave the rank's MPI connection alone."""
    if _marked_by_parent(_IMPORTED, launch):
        return False
    os.environ[_IMPORTED] = f"{os.getpid()} {_described(launch)}"
    return True


def mark_started(launch: Launch) -> None:
    os.environ[_STARTED] = f"{os.getpid()} {_described(launch)}"
