"""Fashion-MNIST accuracy of 16-bit gradients and local SGD beside exact training, on test hosts. Needs root."""

import argparse
import os

import numpy as np

import distnet as dn
from examples.fashion_mnist import load

from .contenders.with_distnet import build
from .ranks import hosts, on_ranks
from .running import print_table
from .workloads import STANDARD

SETTINGS = [{}, {"compression": "bfloat16"}, {"sync_every": 4}, {"sync_every": 16}, {"sync_every": 64}]


def _accuracy(folder: str, settings: dict[str, object], epochs: int, seed: int) -> float:
    (x, y), (x_test, y_test) = dn.shared(lambda: load(folder))
    cost, batch = build(STANDARD["mlp"]), STANDARD["mlp"].batch
    cost.estimator.initialize(seed)
    optimizer = dn.Adam(dn.CosineDecay(1e-3, epochs * -(-len(x) // batch)))
    x, x_test = x.reshape(len(x), -1), x_test.reshape(len(x_test), -1)
    dn.fit(cost, x, y, optimizer=optimizer, batch_size=batch, epochs=epochs, seed=seed, progress=False, **settings)
    return dn.evaluate(cost, x_test, y_test)["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with the four IDX files")
    parser.add_argument("--hosts", type=int, default=2, help="with one rank on each")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    rows = [["settings", "test accuracy, %", "lowest", "highest"]]
    for settings in SETTINGS:
        job = {"ranks": given.hosts, "prefix": hosts(given.hosts, "200gbit")}
        found = [
            100 * on_ranks(_accuracy, os.path.abspath(given.folder), settings, given.epochs, seed, **job)
            for seed in given.seeds
        ]
        title = ", ".join(f"{name}={value!r}" for name, value in settings.items()) or "exact"
        rows.append([title, *(f"{summary(found):.2f}" for summary in (np.mean, min, max))])
    print_table(rows)
