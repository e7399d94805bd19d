"""What default checkpoints cost a run: `mpiexec -n 2 python -m benchmarks.checkpoints [WORKLOAD...]`.

The time is taken inside the saves, since two whole runs differ by more than that through noise alone.
"""

import argparse
import tempfile
from dataclasses import replace
from time import perf_counter

import distnet as dn
from distnet.training.resuming.checkpoints import Checkpoints

from .contenders.with_distnet import prepare
from .running import print_table
from .workloads import STANDARD, Workload

WORKLOADS = STANDARD | {
    "mlp-short-epochs": replace(STANDARD["mlp"], rows=512),
    "tiny-short-epochs": Workload((10,), (16, 3), 32, 64),
}


def measure(workload: Workload, seconds: float, folder: str) -> list[str]:
    saves, save = [], Checkpoints.save

    def timed(*arguments: object) -> None:
        start = perf_counter()
        save(*arguments)
        saves.append(perf_counter() - start)

    prepare(workload, progress=False)(1)
    with tempfile.TemporaryDirectory(dir=folder) as checkpoint:
        train = prepare(
            workload,
            checkpoint=checkpoint,
            progress=False,
            validation_callback=lambda _state: perf_counter() - start > seconds,
        )
        Checkpoints.save, start = timed, perf_counter()
        epochs, total = len(train(None)["loss"]), perf_counter() - start
        Checkpoints.save = save
    return [f"{total:.1f}", f"{total / epochs * 1e3:.3g}", str(len(saves)), f"{sum(saves) / total:.2%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=20, help="the length of each run")
    parser.add_argument("--folder", default=".", help="on the disk to be measured")
    given = parser.parse_args()
    rows = [[name, *measure(WORKLOADS[name], given.seconds, given.folder)] for name in given.names or WORKLOADS]
    if dn.world().rank == 0:
        print_table([["Workload", "Run, s", "Epoch, ms", "Saves", "Share of the run"], *rows])
