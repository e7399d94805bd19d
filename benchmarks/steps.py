"""Where one rank's training step spends its time: the best time of each compiled step, on one thread."""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any
from unittest import mock

import distnet as dn
from distnet.compile.fuse import FusedLoop
from distnet.compile.lowering import Machine
from distnet.kernels.runtime.tape import host
from distnet.kernels.runtime.threads import set_thread_count

from . import peak
from .contenders.distnet_models import build
from .workloads import WORKLOADS

_NO_WORK = ("input", "argument", "literal", "table", "result", "transpose", "select", "broadcast", "by_rows", "scan")


def _title(step: Any) -> str:
    if isinstance(step, FusedLoop):
        names = (node.setting if node.op == "map" else node.setting[0] + str(node.setting[1]) for node in step.members)
        streams = (sum(node.shape == step.space for node in nodes) for nodes in (step.inputs, step.results))
        return "{} {}>{} {}".format(step.space, *streams, " ".join(names).replace("strong_multiply", "*"))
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
    timed: list[tuple[str, list[float]]] = []
    launch, clock = Machine._launch, [0.0]

    def timed_launch(machine: Machine, step: Any, *rest: Any) -> Any:
        if getattr(step, "op", None) in _NO_WORK:
            return launch(machine, step, *rest)
        timed.append((_title(step), times := []))
        host(lambda: clock.__setitem__(0, time.perf_counter()))
        results = launch(machine, step, *rest)
        host(lambda: times.append(time.perf_counter() - clock[0]))
        return results

    peaks: list[float] = []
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
            callbacks=[lambda _: peaks.append(peak.measure(200_000, 1))],
        )
    by_title = defaultdict(list)
    for title, times in timed:
        by_title[title].append(1e6 * min(times) * len(times) / arguments.steps if times else 0)
    for title, times in sorted(by_title.items(), key=lambda item: -sum(item[1]))[: arguments.lines]:
        print(f"{sum(times):8.0f} µs {len(times):3}x {title[:170]}")
    total = sum(map(sum, by_title.values()))
    share = workload.flop * workload.batch / total / 1e3 / max(peaks)
    print(f"{total:8.0f} µs in {len(timed)} steps: {share:.0%} of the peak, {max(peaks):.0f} GFLOP/s")


if __name__ == "__main__":
    main()
