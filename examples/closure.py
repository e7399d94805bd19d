"""Learn a flux law, and call it from a Fortran solver: mpirun -n 2 python examples/closure.py

Then build and run the solver, which needs no Python:

    mpif90 -O2 flux/flux.f90 examples/closure_solver.f90 flux/flux.o -o solver
    mpirun -n 2 ./solver
"""

import argparse

import numpy as np

import distnet as dn

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=100)
arguments = parser.parse_args()


def measured_flux(temperature: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """Stands for a costly simulation. Hot matter conducts better, and the flux saturates where the slope is steep."""
    return -(0.2 + temperature**2.5) * slope / np.sqrt(1 + (slope / 4) ** 2)


class Flux(dn.ParametricFunction):
    """The network gives the conductivity, so heat flows from hot to cold whatever it has learnt."""

    def __init__(self, states: np.ndarray) -> None:
        hidden = dn.Dense(2, 32), dn.Tanh(), dn.Dense(32, 32), dn.Tanh()
        self.conductivity = dn.Sequential(dn.Standardize.from_data(states), *hidden, dn.Dense(32, 1), dn.Softplus())

    def compute(self, state):
        return -self.conductivity(state) * state[:, 1:]


x = np.random.default_rng(0).uniform((0, -6), (1.2, 6), (10_000, 2)).astype(np.float32)
y = measured_flux(x[:, :1], x[:, 1:])
model, steps = Flux(x).initialize(0), arguments.epochs * 70
optimizer = dn.Adam(dn.CosineDecay(1e-2, steps))
dn.fit(dn.Cost(model, dn.MSE()), x[1040:], y[1040:], optimizer=optimizer, batch_size=128, epochs=arguments.epochs)

error = np.linalg.norm(dn.predict(model, x[:1040]) - y[:1040]) / np.linalg.norm(y[:1040])
dn.save(model.conductivity, "conductivity.safetensors")
if dn.world().rank == 0:
    dn.export_library(model, "flux", (2,))
    print(f"relative error {error:.2%} on new states; wrote flux/flux.o, flux/flux.h and flux/flux.f90")
