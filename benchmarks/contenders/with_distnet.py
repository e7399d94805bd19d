"""Whole calls of `dn.fit`, with their checks and set-up, and default settings."""

import json
from typing import Any

import distnet as dn

from ..workloads import Workload
from . import Train, parser, report


def build(workload: Workload) -> dn.Cost:
    layers: list[dn.ParametricFunction] = []
    for inputs, outputs, kernel in workload.convolution_sizes():
        layers += [dn.Conv2D(inputs, outputs, kernel, padding="same"), dn.ReLU(), dn.MaxPool2D(2)]
    layers += [dn.Flatten()] if layers else []
    for inputs, outputs in workload.dense_sizes():
        layers += [dn.Dense(inputs, outputs), dn.ReLU() if workload.activation == "relu" else dn.Tanh()]
    return dn.Cost(dn.Sequential(*layers[:-1]).initialize(0), dn.MSE() if workload.loss == "mse" else dn.CrossEntropy())


def prepare(workload: Workload, **settings: Any) -> Train:
    cost, optimizer, (x, y) = build(workload), dn.Adam(1e-3), workload.data()
    return lambda epochs: dn.fit(cost, x, y, optimizer=optimizer, batch_size=workload.batch, epochs=epochs, **settings)


if __name__ == "__main__":
    command = parser()
    command.add_argument("--settings", type=json.loads, default={}, help="further settings of fit, as JSON")
    arguments, world = command.parse_args(), dn.world()
    settings = {"precision": arguments.precision} | arguments.settings
    report(arguments, lambda workload: prepare(workload, **settings), world.rank, world.broadcast)
