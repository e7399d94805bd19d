"""Where one rank's training step spends its time: the median time of each compiled step, on one thread."""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

import distnet as dn
from distnet.compile.fuse import FusedLoop
from distnet.compile.lowering import Machine
from distnet.kernels.runtime.launch import Kernel
from distnet.kernels.runtime.tape import launch
from distnet.kernels.runtime.threads import set_thread_count
from distnet.kernels.runtime.tracing import INDEX, Value, call, llvm_type

from . import peak
from .contenders.distnet_models import build
from .workloads import WORKLOADS

_NO_WORK = ("input", "argument", "literal", "table", "result", "transpose", "select", "broadcast")
_MOST_STEPS = 100_000


@Kernel
def _tick(_task: Any, ticks: Any, place: Value) -> None:
    """Add the time since the last tick, which `ticks[0]` holds, to a step's. It runs inside scans and blocks too."""
    now = Value(call("llvm.readcyclecounter", llvm_type(INDEX)), INDEX)
    ticks[place] += now - ticks[0]
    ticks[0] = now


def _ticks_a_microsecond() -> float:
    tick, start = _tick.bind(ticks := np.zeros(2, np.int64), 1), time.perf_counter()
    tick()
    ticks[1] = 0
    time.sleep(0.1)
    tick()
    return ticks[1] / (time.perf_counter() - start) / 1e6


def _title(step: Any) -> str:
    if isinstance(step, FusedLoop):
        names = (node.setting if node.op == "map" else node.setting[0] + str(node.setting[1]) for node in step.members)
        streams = (sum(node.shape == step.space for node in nodes) for nodes in (step.inputs, step.results))
        return "{} {}>{} {}".format(step.space, *streams, " ".join(names).replace("strong_multiply", "*"))
    if step.op in ("scan", "blocks"):
        return f"{step.op}, before and after the turns"
    method = getattr(step.setting, "name", ""), getattr(step.setting, "activation", None) or ""
    return f"{step.op} {' '.join(f'{x.op[0]}{list(x.shape)}' for x in step.inputs)} {' '.join(method)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--ranks", type=int, default=2, help="that would share the batch")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lines", type=int, default=25)
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    workload = replace(workload, batch=workload.batch // arguments.ranks)
    titles, ticks, launch_step = ["", ""], np.zeros(_MOST_STEPS, np.int64), Machine._launch

    def timed_launch(machine: Machine, step: Any, *rest: Any) -> Any:
        if getattr(step, "op", None) in _NO_WORK:
            return launch_step(machine, step, *rest)
        if len(titles) == 2:
            launch(_tick, ticks, 1)
        titles.append(_title(step) + " in a loop" * (machine.arguments is not None))
        place, results = len(titles) - 1, launch_step(machine, step, *rest)
        launch(_tick, ticks, place)
        return results

    def after_step(_state: Any) -> None:
        totals.append(ticks[2 : len(titles)].copy())
        peaks.append(peak.measure(20_000, 1))

    peaks, totals = list[float](), list[np.ndarray]()
    dn.world()
    set_thread_count(1)
    x, y = workload.data()
    with mock.patch.object(Machine, "_launch", timed_launch):
        dn.fit(
            build(workload),
            x,
            y,
            optimizer=dn.Adam(),
            batch_size=workload.batch,
            max_steps=arguments.steps,
            progress=False,
            validate_every=1,
            callbacks=[after_step],
        )
    by_title = defaultdict(list)
    for title, median in zip(titles[2:], np.median(np.diff(totals, axis=0), 0) / _ticks_a_microsecond(), strict=True):
        by_title[title].append(median)
    for title, times in sorted(by_title.items(), key=lambda item: -sum(item[1]))[: arguments.lines]:
        print(f"{sum(times):8.0f} µs {len(times):3}x {title[:170]}")
    total = sum(map(sum, by_title.values()))
    share = workload.flop * workload.batch / total / 1e3 / np.median(peaks)
    print(f"{total:8.0f} µs in {len(titles) - 2} steps: {share:.0%} of the peak, {np.median(peaks):.0f} GFLOP/s")


if __name__ == "__main__":
    main()
