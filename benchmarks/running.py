"""Start a contender with the settings that suit it best, and print tables of the results."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
# glibc otherwise returns large tensors to the system at every step, which costs the peers up to 75%.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
_SLOWS_BLAS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def run(library: str, arguments: Sequence[str], ranks: int = 1, prefix: Sequence[str] = ()) -> dict[str, float]:
    """Samples a second for each workload. `library` is "distnet", "torch" or "jax"."""
    environment = {name: value for name, value in os.environ.items() if name not in _SLOWS_BLAS}
    launcher = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        store = ["--store", f"{folder}/store"] if library == "torch" else []
        done = subprocess.run(
            [*prefix, *launcher, sys.executable, "-m", f"benchmarks.contenders.with_{library}", *arguments, *store],
            cwd=ROOT,
            env=environment if library == "distnet" else environment | PEER_ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=1800,
        )
    if done.returncode:
        sys.exit(f"{library} failed:\n{done.stdout}{done.stderr}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """As Markdown. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print(f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])} |")
