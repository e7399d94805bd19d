"""Training across two test hosts with one rank on each, over TCP. Needs root, iproute2 and two cores."""

import argparse
import contextlib
import os
import time
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import numpy as np

import distnet as dn
from distnet.distributed.strategies.two_level import TwoLevel

from .contenders.with_distnet import prepare
from .ranks import hosts, on_ranks
from .running import Contender, print_table, race
from .workloads import STANDARD, WORKLOADS, Workload

ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
ACROSS_HOSTS = {name: WORKLOADS[name] for name in (*STANDARD, "transformer", "fno")}
_DDP_SECONDS = 3  # since across hosts each call of `fit` records its step anew
EVEN_LAYERS = Workload((512,), (512,) * 8 + (10,), 4096, 5 * 4096, "tanh")


def ddp(repeats: int) -> None:
    names = list(ACROSS_HOSTS)
    contenders = {library: Contender(library, 2, (), hosts(2, "10gbit")) for library in ("distnet", "torch")}
    own, peer = np.array([list(speeds.values()) for speeds in race(contenders, names, _DDP_SECONDS, repeats)]).T
    lines = {"distnet": (own, "{:,.0f}"), "DDP": (peer, "{:,.0f}"), "ratio": (own / peer, "{:.1f}x")}
    rows = ([title, *map(form.format, (*values, geometric_mean(values)))] for title, (values, form) in lines.items())
    print_table([["10 Gbit/s, samples a second", *names, "geometric mean"], *rows])


def _speed(workload: Workload, epochs: int, **settings: Any) -> float:
    train = prepare(workload, progress=False, **settings)
    train(1)
    dn.world().barrier()
    start = time.perf_counter()
    train(epochs)
    return epochs * workload.rows / (time.perf_counter() - start)


def _wide_speed(steps: int, settings: dict[str, Any]) -> float:
    wide = STANDARD["wide"]
    is_slow = dn.world().size > 1 and "sync_every" not in settings
    return _speed(replace(wide, rows=steps * wide.batch), 1 if is_slow else max(1, 60 // steps), **settings)


def slow(repeats: int, steps: int = 20) -> None:
    """Local SGD also averages at the end of each epoch, so the epoch's length matters to it."""
    cases: dict[str, tuple[dict[str, Any], str | None]] = {
        "one rank alone": ({}, None),
        "sync_every=16": ({"sync_every": 16}, "1gbit"),
        "sync_every=16, no cap on the link": ({"sync_every": 16}, "200gbit"),
    }
    if steps == 20:
        cases |= {"exact": ({}, "1gbit"), 'compression="bfloat16"': ({"compression": "bfloat16"}, "1gbit")}

    def time_case(settings: dict[str, Any], rate: str | None) -> float:
        return on_ranks(
            _wide_speed, steps, settings, ranks=2 if rate else 1, prefix=hosts(2, rate) if rate else ONE_CORE
        )

    speeds = np.median([[time_case(*case) for case in cases.values()] for _ in range(repeats)], 0)
    rows = (
        [title, f"{each / 1000:.1f}", f"{each / speeds[0]:.2f}x"] for title, each in zip(cases, speeds, strict=True)
    )
    print_table([[f"wide at 1 Gbit/s, {steps} steps an epoch", "thousand samples a second", "over one rank"], *rows])


def long_epochs(repeats: int) -> None:
    slow(repeats, steps=120)


def _step_seconds(overlaps: bool) -> float:
    if not overlaps:
        TwoLevel.overlapping = lambda _: contextlib.nullcontext()
    return EVEN_LAYERS.batch / _speed(EVEN_LAYERS, 3)


def overlap(repeats: int) -> None:
    cases = {
        "no cap on the link": (True, "200gbit"),
        "1 Gbit/s, sent after backward": (False, "1gbit"),
        "1 Gbit/s, sent during backward": (True, "1gbit"),
    }
    turns = [
        [on_ranks(_step_seconds, overlaps, ranks=2, prefix=hosts(2, rate)) for overlaps, rate in cases.values()]
        for _ in range(repeats)
    ]
    rows = ([title, f"{1000 * each:.0f}"] for title, each in zip(cases, np.median(turns, 0), strict=True))
    print_table([["8 layers of 512, batch 4,096", "ms a step"], *rows])


PARTS = {part.__name__: part for part in (ddp, slow, long_epochs, overlap)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.repeats)
