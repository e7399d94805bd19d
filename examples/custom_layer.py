"""A layer of your own, checked and then trained beside built-in ones: mpirun -n 2 python examples/custom_layer.py"""

import argparse

import numpy as np

import distnet as dn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=60)
arguments = parser.parse_args()


class Sine(dn.ParametricFunction):
    """y = sin(frequency * x), with a learned frequency for each column."""

    def __init__(self, size: int) -> None:
        self.parameters = {"frequency": np.full(size, 10, np.float32)}

    def compute(self, x):
        """Plain NumPy, which distnet differentiates and compiles."""
        return np.sin(self.parameters["frequency"] * x)


x = np.random.default_rng(0).uniform(-2, 2, (2000, 1))
y = np.sin(3 * x) * np.cos(1.5 * x) + 0.3 * x
model = dn.Sequential(dn.Dense(1, 32), Sine(32), dn.Dense(32, 1)).initialize(0)
cost = dn.Cost(model, dn.MSE())

check = dn.check_gradients(cost, x[:8], y[:8])
if not check:
    raise SystemExit(check)

dn.fit(cost, x[200:], y[200:], optimizer=dn.Adam(3e-3), batch_size=64, epochs=arguments.epochs)
score = dn.evaluate(cost, x[:200], y[:200], metrics=["r2"])["r2"]
if dn.world().rank == 0:
    print(f"{check}\nR2 {score:.4f} on new points")
