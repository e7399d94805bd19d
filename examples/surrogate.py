"""A U-Net that learns to solve steady flow through porous rock: mpirun -n 2 python examples/surrogate.py

The network maps the logarithm of the permeability k to the pressure u, which darcy.py computes.
"""

import argparse
import math

import darcy
import numpy as np

import distnet as dn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--samples", type=int, default=2000)
parser.add_argument("--grid", type=int, default=32, choices=range(8, 129, 8), metavar="CELLS", help="a multiple of 8")
parser.add_argument("--epochs", type=int, default=15)
arguments = parser.parse_args()


def solved_problems() -> tuple[np.ndarray, np.ndarray]:
    log_k = darcy.random_fields(arguments.samples, arguments.grid)
    u = np.array([darcy.solve(np.exp(field)) for field in log_k])
    return log_k[..., None].astype(np.float32), (u / u.std())[..., None].astype(np.float32)


def convolutions(inputs: int, outputs: int) -> dn.Sequential:
    first, second = (dn.Conv2D(channels, outputs, 3, padding="same") for channels in (inputs, outputs))
    return dn.Sequential(first, dn.ReLU(), second, dn.ReLU())


def level(x, inputs: int, widths: list[int]):
    """Work at this resolution, and join it with what the coarser levels found."""
    fine = convolutions(inputs, widths[0])(x)
    if len(widths) == 1:
        return fine
    coarse = dn.Upsample2D(2)(level(dn.AveragePool2D(2)(fine), widths[0], widths[1:]))
    return convolutions(widths[0] + widths[1], widths[0])(dn.Concatenate()(fine, coarse))


x, y = dn.shared(solved_problems)
held_out, batch_size = len(x) // 10, 16
field = dn.Input()
model = dn.Graph(field, dn.Conv2D(16, 1, 1)(level(field, 1, [16, 16, 32, 32]))).initialize(0)
steps = arguments.epochs * math.ceil((len(x) - held_out) / batch_size)

dn.fit(
    dn.Cost(model, dn.MSE()),
    x[held_out:],
    y[held_out:],
    optimizer=dn.Adam(dn.Warmup(dn.CosineDecay(2e-3, steps), steps // 20 + 1), clip_norm=1),
    batch_size=batch_size,
    epochs=arguments.epochs,
    validation_data=(x[:held_out], y[:held_out]),
)
truth = y[:held_out]
error, baseline = (
    np.linalg.norm(estimate - truth) / np.linalg.norm(truth)
    for estimate in (dn.predict(model, x[:held_out]), y[held_out:].mean(0))
)
if dn.world().rank == 0:
    print(f"relative error {error:.1%} on new fields; the mean solution has {baseline:.1%}")
