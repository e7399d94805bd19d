"""Forecast a chaotic system from NetCDF files: mpirun -n 2 python examples/forecast.py

The files hold noisy observations of Lorenz's 1996 model of the weather around a circle of latitude, 6 hours apart.
One network learns to take a single step. Another learns through its own rollout, so it meets its own errors.
"""

import argparse
import math
from pathlib import Path

import netCDF4
import numpy as np
from matplotlib.figure import Figure

import distnet as dn

SITES, RUNS, ROLLOUT, LEADS, NOISE = 40, 5, 8, 16, 0.5


def write_observations(paths, steps):
    def rate(x):
        return (np.roll(x, -1, 1) - np.roll(x, 2, 1)) * np.roll(x, 1, 1) - x + 8

    random, dt = np.random.default_rng(0), 0.05
    states = [random.normal(2, 3, (len(paths), SITES))]
    for _ in range(200 + steps):  # Runge-Kutta; the first 200 steps reach the attractor
        a = rate(x := states[-1])
        b = rate(x + dt / 2 * a)
        c = rate(x + dt / 2 * b)
        states.append(x + dt / 6 * (a + 2 * b + 2 * c + rate(x + dt * c)))
    for path, run in zip(paths, np.stack(states[-steps:], 1), strict=True):
        with netCDF4.Dataset(path, "w") as file:
            axes = file.createDimension("time", steps), file.createDimension("site", SITES)
            file.createVariable("x", "f4", axes)[:] = random.normal(run, NOISE)


class Stepper(dn.ParametricFunction):
    """From the state `(batch, sites)` to the next."""

    def __init__(self, width=32):
        first, second = (dn.Conv1D(size, width, 5, padding="same", padding_mode="circular") for size in (1, width))
        self.change = dn.Sequential(first, dn.SiLU(), second, dn.SiLU(), dn.Dense(width, 1))

    def compute(self, x):
        return x + self.change(x[..., None] / 4)[..., 0]


def rollout_error(model, past, future):
    def step(state, observed):
        state = model(state)
        return state, (state - observed) ** 2

    return dn.scan(step, past[:, -1], future)[1]


def trained(series, rollout, epochs):
    model, (past, future) = Stepper().initialize(0), dn.Windows(series, 1, rollout)
    optimizer = dn.Adam(dn.CosineDecay(1e-2, epochs * math.ceil(len(past) / 32)), clip_norm=1)
    dn.fit(dn.Objective(model, rollout_error), past, future, optimizer=optimizer, batch_size=32, epochs=epochs)
    return model


def forecasts(model, start):
    states = [start]
    for _ in range(LEADS):
        states.append(dn.predict(model, states[-1]))
    return np.stack(states[1:], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help=f"in each of {RUNS} runs, of which the last tests")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--folder", type=Path, default=Path("lorenz96"), help="for the files, seen by every rank")
    parser.add_argument("--plot", default="forecast.png")
    arguments = parser.parse_args()

    paths = [arguments.folder / f"run_{number}.nc" for number in range(RUNS)]
    if dn.world().rank == 0:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        write_observations(paths, arguments.steps)
    dn.world().barrier()
    *series, test = (netCDF4.Dataset(path)["x"] for path in paths)

    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(test[:]), 1 + LEADS, axis=0).mT
    start, future = windows[:, 0], windows[:, 1:]
    found = {
        "persistence": start[:, None],
        # With more epochs, so that both networks take as many steps of the weather in training.
        "one step": forecasts(trained(series, 1, ROLLOUT * arguments.epochs), start),
        "rollout": forecasts(trained(series, ROLLOUT, arguments.epochs), start),
    }

    if dn.world().rank == 0:
        figure, days = Figure(figsize=(13, 4), layout="constrained"), np.arange(1, LEADS + 1) / 4
        left, *panels = figure.subplots(1, 3)
        for name, forecast in found.items():
            errors = np.sqrt(((forecast - future) ** 2).mean((0, 2)))
            print(f"{name}: RMSE {errors[0]:.3f} at 6 hours, {errors[7]:.3f} at 2 days, {errors[15]:.3f} at 4 days")
            left.plot(days, errors, label=name)
        left.set(xlabel="Days ahead", ylabel="RMSE", ylim=0)
        left.legend()
        for axes, field, title in zip(panels, (future, found["rollout"]), ("Observed", "Forecast"), strict=True):
            image = axes.pcolormesh(np.arange(SITES), days, field[0], vmin=-8, vmax=12)
            axes.set(xlabel="Site", ylabel="Days ahead", title=title)
        figure.colorbar(image)
        figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
