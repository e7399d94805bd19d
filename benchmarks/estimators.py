"""Time the scikit-learn estimators beside MLPClassifier and MLPRegressor: python -m benchmarks.estimators

Both sides get the same network, batch, data and epochs, in one process on all cores. Whole calls are timed.
On float64 data scikit-learn computes in float64 and distnet, by default, in float32.
"""

import argparse
import statistics
import warnings
from time import perf_counter, sleep

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

import distnet as dn

from .timing import restart_with_peer_environment

# Rows, inputs, hidden sizes, classes (none for regression), batch, epochs.
CASES = {
    "defaults": (2000, 64, (100,), 10, 200, 100),
    "mlp": (6400, 784, (256, 128), 10, 128, 10),
    "wide": (2048, 784, (2048, 2048), 10, 512, 4),
    "regression": (10240, 16, (128, 128, 128, 128), None, 256, 10),
}


def seconds(call, *arguments) -> float:
    sleep(0.15)  # until the other library's threads have stopped spinning
    start = perf_counter()
    call(*arguments)
    return perf_counter() - start


def compare(name: str, dtype: str, repeats: int) -> str:
    rows, inputs, hidden, classes, batch, epochs = CASES[name]
    x = np.random.default_rng(0).standard_normal((rows, inputs)).astype(dtype)
    y = x[:, :classes].argmax(1) if classes else np.sin(x[:, 0]) * x[:, 1]
    kinds = (dn.DistnetClassifier, MLPClassifier) if classes else (dn.DistnetRegressor, MLPRegressor)
    settings = {"hidden_layer_sizes": hidden, "batch_size": batch, "max_iter": epochs, "n_iter_no_change": epochs}
    pair = [kind(**settings, random_state=0) for kind in kinds]
    line = f"{name:<11}{dtype:<8}"
    for method, data in (("fit", (x, y)), ("predict", (x,)), ("predict", (x[:1],))):
        times = [[seconds(getattr(each, method), *data) for each in pair] for _ in range(1 + repeats)][1:]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        line += f"{ours * 1e3:>9.2f} ms {theirs / ours:>5.1f}x"
    return line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "float64"), default=["float32", "float64"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    restart_with_peer_environment()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(f"{'':<19}{'fit':>19}{'predict':>19}{'predict one row':>19}")
    for name in arguments.cases:
        for dtype in arguments.dtypes:
            print(compare(name, dtype, arguments.repeats), flush=True)
