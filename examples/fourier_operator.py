"""A Fourier neural operator for Darcy flow, as in Li et al. (2021): mpirun -n 2 python examples/fourier_operator.py

It maps the permeability k to the pressure u, which darcy.py computes. The same weights then serve a finer grid.
"""

import argparse
import math
import time

import darcy
import numpy as np
from matplotlib.figure import Figure

import distnet as dn

BATCH_SIZE, RATE = 4, 3e-3


def solved_problems(count, grid, seed):
    """The inputs are the scaled k and each cell's place. The targets are 100 u, which is about 1."""
    k = darcy.two_phase_fields(count, grid, seed)
    centres = (np.arange(grid) + 0.5) / grid * 2 - 1
    x = np.stack(np.broadcast_arrays((k - 7.5) / 4.5, centres[:, None], centres), -1, dtype=np.float32)
    return x, np.array([100 * darcy.solve(field) for field in k], np.float32)


class Operator(dn.ParametricFunction):
    def __init__(self, width=32, modes=12, layers=4):
        self.lift = dn.Dense(3, width)
        self.spectral = [dn.SpectralConv(width, width, (modes, modes)) for _ in range(layers)]
        self.local = [dn.Dense(width, width) for _ in range(layers)]
        self.activation = dn.GELU()
        self.project = dn.Sequential(dn.Dense(width, 4 * width), dn.GELU(), dn.Dense(4 * width, 1))

    def compute(self, x):
        grid = x.shape[1]
        margin = round(0.13 * grid)  # the square is not periodic; a share of it keeps the wavelengths on any grid
        x = np.pad(self.lift(x), ((0, 0), (0, margin), (0, margin), (0, 0)))
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = self.activation(spectral(x) + local(x))
        return self.project(x[:, :grid, :grid])[..., 0]


def relative_error(model, x, u):
    return np.sqrt(((model(x) - u) ** 2).sum((1, 2)) / (u**2).sum((1, 2)))


def schedule(steps):
    return dn.Warmup(dn.CosineDecay(RATE, steps), steps // 20 + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000, help="to train on; a tenth as many test")
    parser.add_argument("--grid", type=int, default=85)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--modes", type=int, default=12)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--plot", default="fourier_operator.png")
    arguments = parser.parse_args()
    samples, grid = arguments.samples, arguments.grid

    training = dn.shared(lambda: solved_problems(samples, grid, seed=0))
    test = dn.shared(lambda: solved_problems(samples // 10, grid, seed=1))
    finer = dn.shared(lambda: solved_problems(samples // 10, 2 * grid, seed=1))

    model = Operator(arguments.width, arguments.modes, arguments.layers).initialize(0)
    cost, started = dn.Objective(model, relative_error), time.process_time()
    optimizer = dn.Adam(schedule(arguments.epochs * math.ceil(samples / BATCH_SIZE)))
    dn.fit(cost, *training, optimizer=optimizer, batch_size=BATCH_SIZE, epochs=arguments.epochs)
    seconds = time.process_time() - started
    error, finer_error = (dn.evaluate(cost, *data)["loss"] for data in (test, finer))
    baseline = relative_error(lambda x: training[1].mean(0), *test).mean()

    if dn.world().rank == 0:
        print(f"trained in {seconds:.1f} s of this rank's CPU time")
        print(f"relative L2 error {error:.4f} on new fields; the mean solution has {baseline:.4f}")
        print(f"on {2 * grid} x {2 * grid} cells, the same weights have {finer_error:.4f}")
        figure = Figure(figsize=(14, 6), layout="constrained")
        for row, (x, u) in zip(figure.subplots(2, 4), (test, finer), strict=True):
            k, truth, found = 7.5 + 4.5 * x[0, ..., 0], u[0] / 100, model(x[:1])[0] / 100
            fields = {"k": k, "The solver's u": truth, "The operator's u": found, "Its error": found - truth}
            for axes, (title, field) in zip(row, fields.items(), strict=True):
                figure.colorbar(axes.imshow(field, origin="lower", extent=(0, 1, 0, 1)))
                axes.set_title(f"{title}, {len(k)} x {len(k)}")
        figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
