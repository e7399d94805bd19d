"""Call a benchmark's function in a fresh job, perhaps across test hosts, and get rank 0's result."""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .running import ROOT


def hosts(count: int, rate: str) -> list[str]:
    """A prefix for a command. Needs root and iproute2."""
    return [str(ROOT / "tests/support/with-hosts"), str(count), rate]


def on_ranks(function: Callable[..., Any], *arguments: Any, ranks: int = 1, prefix: Sequence[str] = ()) -> Any:
    """The arguments and the result travel as JSON."""
    launcher = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks)] if ranks > 1 else []
    call = json.dumps([Path(function.__code__.co_filename).stem, function.__name__, arguments], default=os.fspath)
    command = [*prefix, *launcher, sys.executable, "-m", __name__, call]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=3600).stdout)


if __name__ == "__main__":
    import distnet as dn

    module, name, given = json.loads(sys.argv[1])
    result = getattr(importlib.import_module(f"benchmarks.{module}"), name)(*given)
    if dn.world().rank == 0:
        print(json.dumps(result))
