"""Time the calls around training beside PyTorch's or scikit-learn's, small and large: python -m benchmarks.calls"""

import itertools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sklearn import metrics, preprocessing

import distnet as dn

from .timing import compare, restart_with_peer_environment

SIZES = {"small": ((16, 32, 10), 32), "large": ((784, 2048, 2048, 10), 2048)}  # widths and rows


def pairs(widths: tuple[int, ...], rows: int, folder: Path) -> dict[str, tuple[Callable, Callable]]:
    def chain(sequential, dense, relu):
        return sequential(*[layer for sizes in itertools.pairwise(widths) for layer in (dense(*sizes), relu())][:-1])

    def build_ours():
        return chain(dn.Sequential, dn.Dense, dn.ReLU).initialize(0)

    def build_theirs():
        return chain(torch.nn.Sequential, torch.nn.Linear, torch.nn.ReLU)

    x = np.random.default_rng(0).standard_normal((rows, widths[0]), np.float32)
    y, ours, theirs = np.arange(rows) % widths[-1], build_ours(), build_theirs()
    tensor, labels, loss = torch.from_numpy(x), torch.from_numpy(y), torch.nn.functional.cross_entropy
    cost, adam, their_adam = (
        dn.Cost(ours, dn.CrossEntropy()),
        dn.Adam(),
        torch.optim.Adam(theirs.parameters(), fused=True),
    )
    trainer, gradients, logits = (
        dn.Trainer(dn.Cost(build_ours(), dn.CrossEntropy()), dn.Adam()),
        cost.gradients(x, y),
        ours(x),
    )
    names = (folder / str(number) for number in itertools.count())
    dn.save(ours, folder / "ours")
    torch.save(theirs.state_dict(), folder / "theirs")

    def backward():
        theirs.zero_grad()
        loss(theirs(tensor), labels).backward()

    def save_durably():
        with next(names).open("wb") as file:
            torch.save(theirs.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    @torch.inference_mode()
    def score():
        output = theirs(tensor)
        return loss(output, labels), metrics.confusion_matrix(y, output.argmax(1).numpy())

    return {
        "build and initialize": (build_ours, build_theirs),
        "output": (lambda: ours.output(x), torch.inference_mode()(lambda: theirs(tensor))),
        "cost_for_estimate": (
            lambda: cost.cost_for_estimate(logits, y),
            lambda: loss(torch.from_numpy(logits), labels),
        ),
        "Cost.gradients": (lambda: cost.gradients(x, y), backward),
        "Cost.update": (lambda: cost.update(gradients, adam), their_adam.step),
        "Trainer.step": (lambda: trainer.step(x, y), lambda: (backward(), their_adam.step())),
        "evaluate, with a matrix": (lambda: dn.evaluate(cost, x, y, metrics=["confusion_matrix"]), score),
        "Standardize.from_data": (lambda: dn.Standardize.from_data(x), lambda: preprocessing.StandardScaler().fit(x)),
        "save": (lambda: dn.save(ours, next(names)), save_durably),
        "load": (
            lambda: dn.load(folder / "ours"),
            lambda: build_theirs().load_state_dict(torch.load(folder / "theirs")),
        ),
        "export_onnx": (
            lambda: dn.export_onnx(ours, next(names), widths[0]),
            lambda: torch.onnx.export(theirs, (tensor[:1],), next(names), dynamo=False),
        ),
    }


if __name__ == "__main__":
    restart_with_peer_environment()
    warnings.simplefilter("ignore", DeprecationWarning)
    for size, (widths, rows) in SIZES.items():
        print(f"{size}: {'-'.join(map(str, widths))}, {rows} rows")
        with tempfile.TemporaryDirectory() as folder:
            for name, pair in pairs(widths, rows, Path(folder)).items():
                print(f"  {name:<25}{compare(*pair)}")
