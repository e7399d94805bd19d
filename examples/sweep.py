"""Try several learning rates at once, each on a group of ranks: mpirun -n 4 python examples/sweep.py"""

import argparse

from mpi4py import MPI
from sklearn.datasets import load_digits

import distnet as dn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 1e-3, 1e-2, 1e-1])
parser.add_argument("--ranks-per-trial", type=int, default=2)
parser.add_argument("--epochs", type=int, default=20)
arguments = parser.parse_args()

x, y = load_digits(return_X_y=True)
everyone = MPI.COMM_WORLD
group_count = max(1, everyone.size // arguments.ranks_per_trial)
group_number = everyone.rank * group_count // everyone.size
group = everyone.Split(group_number)

scores = {}
for rate in arguments.rates[group_number::group_count]:
    model = dn.Sequential(dn.Dense(64, 64), dn.ReLU(), dn.Dense(64, 10)).initialize(0)
    history = dn.fit(
        dn.Cost(model, dn.CrossEntropy()),
        x[300:] / 16,
        y[300:],
        optimizer=dn.Adam(rate),
        batch_size=64,
        epochs=arguments.epochs,
        validation_data=(x[:300] / 16, y[:300]),
        progress=False,
        comm=group,
    )
    scores[rate] = history["val_accuracy"][-1]

scores = {rate: score for each in everyone.allgather(scores) for rate, score in each.items()}
if everyone.rank == 0:
    for rate in arguments.rates:
        print(f"rate {rate:g}: held-out accuracy {scores[rate]:.2%}")
    print(f"best rate {max(arguments.rates, key=scores.get):g}")
