"""Solve Burgers' equation with a physics-informed network: mpirun -n 2 python examples/burgers.py

u_t + u u_x = (0.01 / π) u_xx for x in [-1, 1] and t in [0, 1], with u(x, 0) = -sin(πx) and u(±1, t) = 0,
as in Raissi, Perdikaris and Karniadakis (2019).
"""

import argparse

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

import distnet as dn

VISCOSITY, LOW, HIGH = 0.01 / np.pi, [-1, 0], [1, 1]


def exact(x, t, viscosity=VISCOSITY):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    phase = np.pi * (x[..., None] - np.sqrt(4 * viscosity * t)[..., None] * nodes)
    weights = weights * np.exp(-np.cos(phase) / (2 * np.pi * viscosity))
    return -(weights * np.sin(phase)).sum(-1) / weights.sum(-1)


class Residual(dn.ParametricFunction):
    """By how much the network `u` misses the equation at each point (x, t)."""

    def __init__(self, u, viscosity):
        self.u, self.viscosity = u, viscosity

    def compute(self, points):
        u = self.u(points)[:, 0]
        u_x, u_t = dn.derivative(u, points).T
        u_xx = dn.derivative(u_x, points)[:, 0]
        return u_t + u * u_x - self.viscosity * u_xx


def misfit(residual, data):
    """The boundary weighs more, since an error at the start runs into the shock and moves it."""
    points, values = data["boundary"]
    return {"equation": residual(data["inside"]) ** 2, "boundary": 20 * (residual.u(points)[:, 0] - values) ** 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--viscosity", type=float, default=VISCOSITY)
    parser.add_argument("--points", type=int, default=10_000, help="collocation points")
    parser.add_argument("--layers", type=int, default=6, help="hidden layers")
    parser.add_argument("--rounds", type=int, default=8, help="of L-BFGS, each on new points")
    parser.add_argument("--steps", type=int, default=1000, help="of Adam, and of each round")
    parser.add_argument("--plot", default="burgers.png")
    arguments = parser.parse_args()
    count, steps, random = arguments.points, arguments.steps, np.random.default_rng(0)

    start, walls = np.c_[np.linspace(-1, 1, 50), np.zeros(50)], np.c_[np.tile([-1, 1], 25), np.linspace(0.02, 1, 50)]
    edge = np.vstack([start, walls])
    boundary = edge, -np.sin(np.pi * edge[:, 0])

    hidden = [layer for _ in range(arguments.layers - 1) for layer in (dn.Dense(20, 20), dn.Tanh())]
    u = dn.Sequential(dn.Dense(2, 20), dn.Tanh(), *hidden, dn.Dense(20, 1)).initialize(0)
    residual = Residual(u, arguments.viscosity)
    cost = dn.Objective(residual, misfit)

    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100))
    truth = exact(x, t, arguments.viscosity)

    def train(inside, optimizer):
        data, sizes = {"inside": inside, "boundary": boundary}, {"inside": len(inside), "boundary": len(edge)}
        dn.fit(cost, data, optimizer=optimizer, batch_size=sizes, epochs=steps, progress=False)

    train(dn.RandomPoints(LOW, HIGH, count // 10), dn.Adam(3e-3))
    for number in range(1, arguments.rounds + 1):
        # Few uniform points fall in the shock, so half of them go where the equation is missed.
        candidates = random.uniform(LOW, HIGH, (10 * count, 2))
        missed = np.abs(dn.predict(residual, candidates), dtype=float)
        chances = missed + missed.mean()
        train(random.choice(candidates, count, replace=False, p=chances / chances.sum()), dn.LBFGS())
        found = dn.predict(u, np.c_[x.ravel(), t.ravel()]).reshape(x.shape)
        if dn.world().rank == 0:
            print(f"round {number}: relative L2 error {np.linalg.norm(found - truth) / np.linalg.norm(truth):.2e}")

    if dn.world().rank == 0:
        figure = Figure(figsize=(13, 3.5), layout="constrained")
        left, middle, right = figure.subplots(1, 3)
        for axes, field, title in ((left, found, "The network's u"), (middle, found - truth, "Its error")):
            figure.colorbar(axes.pcolormesh(t, x, field, cmap="RdBu_r", norm=CenteredNorm()))
            axes.set(xlabel="t", ylabel="x", title=title)
        for row in (0, 25, 50, 99):
            right.plot(x[row], found[row], label=f"t = {t[row, 0]:.2f}")
            right.plot(x[row], truth[row], "k:")
        right.set(xlabel="x", ylabel="u", title="The exact solution is dotted")
        right.legend()
        figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
