"""Learn a copper cluster's energies and forces, and run dynamics with them: mpirun -n 2 python examples/force_field.py

The data comes from Gupta's many-body potential. The units are eV, Å and u, which make the unit of time 10.18 fs.
"""

import argparse
import math

import numpy as np
from matplotlib.figure import Figure

import distnet as dn

MASS, BOND, TIME_STEP = 63.55, 2.556, 0.3
LATTICE = BOND * np.indices((2, 2, 3)).reshape(3, -1).T
OTHERS = 1 - np.eye(len(LATTICE))


def gupta(positions):
    """The energies and forces of clusters `(batch, atoms, 3)`."""
    apart = positions[:, :, None] - positions[:, None]
    r = np.sqrt((apart**2).sum(-1) + 1 - OTHERS)
    repulsion = OTHERS * 0.0855 * np.exp(-10.96 * (r / BOND - 1))
    density = OTHERS * 1.224**2 * np.exp(-2 * 2.278 * (r / BOND - 1))
    binding = np.sqrt(density.sum(2, keepdims=True))
    push = (10.96 * repulsion - 2.278 * density / binding) / (BOND * r)
    return repulsion.sum((1, 2)) - binding.sum((1, 2)), ((push + push.mT)[..., None] * apart).sum(2)


def dynamics(field, positions, velocities, steps):
    """Velocity Verlet. It yields the positions, and the potential and kinetic energies."""
    _, forces = field(positions)
    for _ in range(steps):
        velocities = velocities + TIME_STEP / 2 * forces / MASS
        positions = positions + TIME_STEP * velocities
        energies, forces = field(positions)
        velocities = velocities + TIME_STEP / 2 * forces / MASS
        yield positions, energies, MASS / 2 * (velocities**2).sum((1, 2))


def simulated(runs, seed):
    """25 snapshots from each run, in which a shaken lattice collapses and melts."""
    random, shape = np.random.default_rng(seed), (runs, *LATTICE.shape)
    frames = dynamics(gupta, random.normal(LATTICE, 0.1, shape), random.normal(0, 0.03, shape), 600)
    positions = np.concatenate([frame[0] for frame in frames][100::20])
    return positions, gupta(positions)


class ForceField(dn.ParametricFunction):
    """Each atom's energy follows from its distances alone, so turning a cluster or swapping atoms changes nothing."""

    def __init__(self, mean_energy, width=32):
        self.pair = dn.Sequential(dn.Dense(16, width), dn.SiLU())
        self.atom = dn.Sequential(dn.Dense(width, width), dn.SiLU(), dn.Dense(width, 1))
        self.mean_energy = mean_energy

    def compute(self, positions):
        r = np.sqrt(((positions[:, :, None] - positions[:, None]) ** 2).sum(-1) + 1 - OTHERS)[..., None]
        shells = np.exp(-4 * (r - np.linspace(1.5, 6, 16)) ** 2)
        cutoff = OTHERS[..., None] * (1 - np.minimum(r / 7, 1) ** 2) ** 2
        energies = self.atom((self.pair(shells) * cutoff).sum(2)).sum((1, 2)) + self.mean_energy
        return energies, -dn.derivative(energies, positions)


def misfit(model, positions, truth):
    energies, forces = model(positions)
    return {"energy": 0.1 * (energies - truth[0]) ** 2, "forces": (forces - truth[1]) ** 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=160, help="to train on; a tenth as many test")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10_000, help="of dynamics with the trained field")
    parser.add_argument("--plot", default="force_field.png")
    arguments = parser.parse_args()

    x, y = dn.shared(lambda: simulated(arguments.runs, seed=0))
    positions, truth = dn.shared(lambda: simulated(math.ceil(arguments.runs / 10), seed=1))
    model = ForceField(float(y[0].mean())).initialize(0)
    optimizer = dn.Adam(dn.CosineDecay(1e-2, arguments.epochs * math.ceil(len(x) / 16)), clip_norm=1)
    dn.fit(dn.Objective(model, misfit), x, y, optimizer=optimizer, batch_size=16, epochs=arguments.epochs)
    found = dn.predict(model, positions)

    if dn.world().rank == 0:
        figure = Figure(figsize=(13, 4), layout="constrained")
        *panels, last = figure.subplots(1, 3)
        for axes, name, unit, ours, true in zip(panels, ("energy", "force"), ("eV", "eV/Å"), found, truth, strict=True):
            print(f"{name} error {np.sqrt(np.mean((ours - true) ** 2)):.4f} {unit}; {name} spread {true.std():.4f}")
            axes.plot(true.ravel(), (ours - true).ravel(), ".", markersize=2)
            axes.set(xlabel=f"True {name} ({unit})", ylabel=f"Error ({unit})")

        velocities = np.random.default_rng(2).normal(0, 0.03, (1, *LATTICE.shape))
        _, potential, kinetic = map(
            np.concatenate, zip(*dynamics(model, positions[-1:], velocities, arguments.steps), strict=True)
        )
        total, picoseconds = potential + kinetic, np.arange(arguments.steps) * TIME_STEP * 0.01018
        print(f"total energy stays within {np.ptp(total):.5f} eV; potential energy ranges over {np.ptp(potential):.2f}")
        last.plot(picoseconds, potential - potential[0], linewidth=0.5, label="Potential")
        last.plot(picoseconds, total - total[0], label="Total")
        last.set(xlabel="Time (ps)", ylabel="Change in energy (eV)", title="Dynamics with the trained field")
        last.legend()
        figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
