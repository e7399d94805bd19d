"""A latency and bandwidth model of one step: checked on two test hosts, then applied to more. Needs root."""

import argparse
import functools
import math
import time
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

import distnet as dn
from distnet.core.flat import Layout
from distnet.distributed.strategies.buckets import bucket_spans
from distnet.distributed.strategies.two_level import TwoLevel
from distnet.distributed.transfer import Transfer

from .contenders.with_distnet import build, prepare
from .network import ACROSS_HOSTS, ONE_CORE
from .ranks import hosts, on_ranks
from .running import print_table
from .scientific import Fno
from .workloads import Workload

PAYLOAD = 1448 / 1514  # of an Ethernet frame


@dataclass(frozen=True)
class Cluster:
    latency: float  # seconds for one message
    bandwidth: float  # bytes a second, each way, for one host
    copying: float  # a core's seconds for each byte that it sends and receives
    ranks_on_host: int = 1
    memory_bandwidth: float = math.inf  # bytes a second, for one host
    message: float = 2e-6  # a core's seconds to post a send and a receive


@dataclass(frozen=True)
class Alone:
    """The seconds of one rank's step on its own rows, with no other rank."""

    forward: float
    backward: float
    update: float

    @property
    def step(self) -> float:
        return self.forward + self.backward + self.update


def _uses(workload: Workload, weights: list[np.ndarray]) -> list[float]:
    """In proportion to how often a sample multiplies by each of the weights."""
    if isinstance(workload, Fno):  # a mode's weights once, and the dense layers' at every point
        return [math.prod(workload.grid) if weight.ndim == 2 else 1 for weight in weights]
    convolutions = range(len(getattr(workload, "convolutions", ())))
    pixels = [math.prod(side >> depth for side in workload.input_shape[:-1]) for depth in convolutions]
    return [*pixels, *[1] * (len(weights) - len(pixels))]


@functools.cache
def buckets(workload: Workload, ranks: int) -> list[tuple[int, float]]:
    """Each bucket's bytes, and the share of backward's arithmetic that is done when it is complete."""
    layout = Layout(build(workload).estimator)
    weights = [slot for slot in layout.slots if slot.array.ndim > 1]
    work = np.array([slot.array.size for slot in weights]) * _uses(workload, [slot.array for slot in weights])
    # A layer's weight gradient comes before its input gradient, and the first layer has none of the latter.
    done = {
        slot.start: (2 * work[at:].sum() - work[at]) / (2 * work.sum() - work[0]) for at, slot in enumerate(weights)
    }
    spans = bucket_spans(layout, ranks)
    return [(4 * (stop - start), max(share for at, share in done.items() if at >= start)) for start, stop in spans]


def step_seconds(workload: Workload, alone: Alone, cluster: Cluster, ranks: int) -> float:
    on_host = min(ranks, cluster.ranks_on_host)
    host_count, (sizes, ready) = ranks // on_host, np.array(buckets(workload, ranks)).T
    sent = 2 * (host_count - 1) / host_count * sizes
    inside = on_host * sizes.sum() / cluster.memory_bandwidth
    posting = 2 * (host_count - 1) * len(sizes) * cluster.message
    cores_done = alone.backward + inside + cluster.copying * sent.sum() / on_host + posting
    link_done = inside + max(ready * alone.backward + sent[::-1].cumsum()[::-1] / cluster.bandwidth)
    rounds = max(2, math.log2(ranks)) if host_count > 1 else 0
    return alone.forward + max(cores_done, link_done) + rounds * cluster.latency + alone.update / on_host


def _phases(share_of_rows: float) -> dict[str, list[float]]:
    """For each workload, the seconds of a step's forward pass, backward pass and the rest. A rank has half a batch."""
    TwoLevel.factors_for = lambda *_: None  # the model is of summed gradients
    groups, found = (("data", "forward"), ("backward",), ("waiting", "communication", "update")), {}
    for name, workload in ACROSS_HOSTS.items():
        steps, batch = math.ceil(share_of_rows * workload.rows / workload.batch), workload.batch // 2 * dn.world().size
        seconds = prepare(replace(workload, batch=batch, rows=steps * batch), progress=False)(4).profile
        found[name] = [sum(median(seconds[phase][1:]) for phase in group) / steps for group in groups]
    return found


def _sum_seconds(sizes: list[int]) -> list[float]:
    def timed(transfer: Transfer) -> float:
        dn.world().sync()
        start = time.perf_counter()
        transfer.start()
        transfer.finish()
        return time.perf_counter() - start

    transfers = [Transfer(dn.world(), np.zeros(size // 4, np.float32), compressed=False) for size in sizes]
    return [median(timed(transfer) for _ in range(30)) for transfer in transfers]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    latency, large = on_ranks(_sum_seconds, [64, 1 << 24], ranks=2, prefix=hosts(2, "200gbit"))
    copying = large / (1 << 24)
    print(f"TCP between the test hosts: latency {latency * 1e6:.0f} µs, copying {copying * 1e9:.2f} ns a byte\n")
    alone = {name: Alone(*seconds) for name, seconds in on_ranks(_phases, 1, prefix=ONE_CORE).items()}

    rows = [["ms a step", *ACROSS_HOSTS]]
    for phase in ("forward", "backward", "update"):
        rows.append([f"one rank: {phase}", *(f"{1000 * getattr(each, phase):.3g}" for each in alone.values())])
    for gigabits in (10, 1):
        cluster = Cluster(latency, gigabits * 1e9 / 8 * PAYLOAD, copying)
        phases = on_ranks(_phases, 1 if gigabits == 10 else 0.25, ranks=2, prefix=hosts(2, f"{gigabits}gbit"))
        model = np.array([step_seconds(ACROSS_HOSTS[name], alone[name], cluster, 2) for name in ACROSS_HOSTS])
        measured = np.array([sum(phases[name]) for name in ACROSS_HOSTS])
        rows += [
            [f"{gigabits} Gbit/s: model", *(f"{1000 * each:.3g}" for each in model)],
            [f"{gigabits} Gbit/s: measured", *(f"{1000 * each:.3g}" for each in measured)],
            [f"{gigabits} Gbit/s: error", *(f"{each:+.0%}" for each in model / measured - 1)],
        ]
    print_table(rows)

    clusters = {
        "10 Gbit/s TCP": Cluster(25e-6, 10e9 / 8 * PAYLOAD, copying, 32, 200e9),
        "100 Gbit/s RDMA": Cluster(2e-6, 100e9 / 8 * PAYLOAD, 0, 32, 200e9),
    }
    rows = [["predicted efficiency", "ranks", *ACROSS_HOSTS]]
    for title, cluster in clusters.items():
        for ranks in (32, 64, 256, 1024):
            shares = (
                alone[name].step / step_seconds(ACROSS_HOSTS[name], alone[name], cluster, ranks)
                for name in ACROSS_HOSTS
            )
            rows.append([title, f"{ranks:,}", *(f"{share:.0%}" for share in shares)])
    print()
    print_table(rows)


if __name__ == "__main__":
    main()
