"""`predict` and `evaluate` beside PyTorch's inference mode, in one process on all cores."""

import argparse
from dataclasses import replace

import torch

import distnet as dn

from .contenders import with_distnet, with_torch
from .running import print_table
from .timing import compare, restart_with_peer_environment
from .workloads import STANDARD, WORKLOADS, Workload


def _time(workload: Workload) -> list[str]:
    cost, (x, y) = with_distnet.build(workload), workload.data()
    model, loss = with_torch.build(workload).eval(), with_torch.loss_of(workload)
    inputs, targets = with_torch.channels_first(torch.from_numpy(x)), torch.from_numpy(y)
    block = 256 if workload.convolutions else 2048  # faster for PyTorch than all rows at once

    def predict() -> torch.Tensor:
        return model(inputs) if len(x) <= block else torch.cat([model(part) for part in inputs.split(block)])

    def evaluate() -> object:
        estimate = predict()
        accuracy = workload.loss == "mse" or (estimate.argmax(1) == targets).sum().item()
        return loss(estimate, targets).item(), accuracy

    with torch.inference_mode():
        return [
            compare(lambda: dn.predict(cost.estimator, x), predict),
            compare(lambda: dn.evaluate(cost, x, y), evaluate),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STANDARD))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 10, 100, 1000, 100_000])
    arguments = parser.parse_args()
    table = [["rows", *(f"{rows:,}" for rows in arguments.rows)]]
    for name in arguments.workloads:
        predicting, evaluating = zip(
            *(_time(replace(WORKLOADS[name], rows=rows)) for rows in arguments.rows), strict=True
        )
        table += [[f"{name}, predict", *predicting], [f"{name}, evaluate", *evaluating]]
    print_table(table)


if __name__ == "__main__":
    restart_with_peer_environment()
    main()
