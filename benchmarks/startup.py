"""Seconds from launch to the end of the first step, with an empty and a full kernel cache, and memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from .running import ROOT, print_table
from .workloads import STANDARD, WORKLOADS


def _first_step(name: str) -> None:
    import distnet as dn

    from .contenders.with_distnet import build

    workload = WORKLOADS[name]
    cost, x = build(workload), np.random.default_rng(0).random((workload.batch, *workload.input_shape), np.float32)
    y = np.zeros((len(x), workload.widths[-1]) if workload.loss == "mse" else len(x), np.float32)
    dn.fit(cost, x, y, optimizer=dn.Adam(), batch_size=workload.batch, max_steps=1)
    # Not getrusage, whose peak outlives exec and may be the launcher's.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    if dn.world().rank == 0:
        print(json.dumps([time.time(), int(status["VmHWM"].split()[0]) / 1024]))


def _launch(name: str, cache: str) -> list[str]:
    command = [
        Path(sys.executable).with_name("mpiexec"),
        "-n",
        "2",
        sys.executable,
        "-m",
        __spec__.name,
        name,
        "--rank",
    ]
    start = time.time()
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"DISTNET_CACHE": cache}, capture_output=True, check=True)
    end, megabytes = json.loads(done.stdout)
    return [f"{end - start:.2f} s", f"{megabytes:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STANDARD))
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        return _first_step(*arguments.workloads)
    table = [["on 2 ranks", "first run", "its peak memory", "later runs", "their peak memory"]]
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as cache:
            table.append([name, *_launch(name, cache), *_launch(name, cache)])
    print_table(table)


if __name__ == "__main__":
    main()
