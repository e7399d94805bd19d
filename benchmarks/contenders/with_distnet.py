"""Whole calls of `dn.fit`, with their checks and set-up, and default settings."""

import json
from typing import Any

import distnet as dn

from ..workloads import Workload
from . import Train, parser, serve
from .distnet_models import InNumPy, build


def prepare(workload: Workload, in_numpy: bool = False, **settings: Any) -> Train:
    cost, optimizer, (x, y) = build(workload), dn.Adam(1e-3), workload.data()
    cost = dn.Cost(InNumPy(workload), cost.loss) if in_numpy else cost
    return lambda epochs: dn.fit(cost, x, y, optimizer=optimizer, batch_size=workload.batch, epochs=epochs, **settings)


if __name__ == "__main__":
    command = parser()
    command.add_argument("--settings", type=json.loads, default={}, help="further settings of fit, as JSON")
    command.add_argument("--in-numpy", action="store_true", help="write a dense network without built-in layers")
    arguments = command.parse_args()
    settings = {"precision": arguments.precision} | arguments.settings
    serve(arguments, lambda workload: prepare(workload, arguments.in_numpy, **settings))
