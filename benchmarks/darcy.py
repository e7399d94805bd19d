"""examples/fourier_operator.py in PyTorch, for a given CPU time on one thread: python -m benchmarks.darcy

It has the example's data, starting weights, loss and batch size. The schedule goes by the clock, so it ends on time.
"""

import argparse
import itertools
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .contenders.torch_models import Fourier
from .scientific import Fno

EXAMPLES, TICKS = Path(__file__).parents[1] / "examples", 10_000


def _copied(dense: Any) -> nn.Linear:
    linear = nn.Linear(dense.inputs, dense.outputs)
    linear.load_state_dict({name: torch.tensor(array.T) for name, array in dense.parameters.items()})
    return linear


class Operator(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.lift, self.layers = _copied(original.lift), nn.Sequential()
        for spectral, local in zip(original.spectral, original.local, strict=True):
            layer = Fourier(Fno(width=spectral.in_channels, modes=spectral.modes[0]))
            layer.weight = nn.Parameter(torch.tensor(spectral.parameters["weight"]).mT.contiguous())
            layer.shortcut = _copied(local)
            self.layers.append(layer)
        first, _, last = original.project
        self.project = nn.Sequential(_copied(first), nn.GELU(), _copied(last))

    def forward(self, x: Tensor) -> Tensor:
        grid = x.shape[1]
        margin = round(0.13 * grid)
        x = self.layers(functional.pad(self.lift(x), (0, 0, 0, margin, 0, margin)))
        return self.project(x[:, :grid, :grid])[..., 0]

    def error(self, x: Tensor, u: Tensor) -> Tensor:
        return ((self(x) - u).norm(dim=(1, 2)) / u.norm(dim=(1, 2))).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--grid", type=int, default=85)
    arguments = parser.parse_args()
    samples, grid = arguments.samples, arguments.grid

    sys.path.insert(0, str(EXAMPLES))
    example = argparse.Namespace(**runpy.run_path(str(EXAMPLES / "fourier_operator.py")))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, u = map(torch.from_numpy, example.solved_problems(samples, grid, seed=0))
    model = Operator(original := example.Operator().initialize(0))
    np.testing.assert_allclose(model(x[:1]).detach(), original(x[:1].numpy()), atol=1e-4)

    optimizer, rate = torch.optim.Adam(model.parameters(), fused=True), example.schedule(TICKS)
    batches = (rows for _ in itertools.count() for rows in torch.randperm(samples).split(example.BATCH_SIZE))
    started, seen = time.process_time(), 0
    while (share := (time.process_time() - started) / arguments.seconds) < 1:
        optimizer.param_groups[0]["lr"], rows = rate(int(share * TICKS)), next(batches)
        optimizer.zero_grad()
        model.error(x[rows], u[rows]).backward()
        optimizer.step()
        seen += len(rows)

    print(f"PyTorch {torch.__version__}: {seen / samples:.1f} epochs in {arguments.seconds:.0f} s of CPU time")
    for cells in (grid, 2 * grid):
        x, u = map(torch.from_numpy, example.solved_problems(samples // 10, cells, seed=1))
        with torch.no_grad():
            error = np.mean([model.error(*row) for row in zip(x.split(1), u.split(1), strict=True)])
        print(f"relative L2 error {error:.4f} on {cells} x {cells} cells")


if __name__ == "__main__":
    main()
