"""Fashion-MNIST test accuracy in float32 and in bfloat16, over seeds."""

import argparse
from dataclasses import replace
from statistics import mean

import distnet as dn
from examples.fashion_mnist import load

from .contenders.with_distnet import build
from .running import print_table
from .workloads import FASHION_MNIST, STANDARD

EPOCHS = {"mlp": 10, "cnn": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    x_test, y_test = load(FASHION_MNIST)[1]
    table = [["test accuracy, %", "float32", "bfloat16"]]
    for name, epochs in EPOCHS.items():
        workload = replace(STANDARD[name], rows=60_000)
        data, row = workload.data(), [f"{name}, {epochs} epoch{'s' * (epochs > 1)}"]
        for precision in table[0][1:]:
            scores = []
            for seed in range(arguments.seeds):
                cost = build(workload)
                cost.estimator.initialize(seed)
                optimizer = dn.Adam(dn.CosineDecay(1e-3, epochs * workload.rows // workload.batch))
                settings = {"batch_size": workload.batch, "epochs": epochs, "seed": seed, "precision": precision}
                dn.fit(cost, *data, optimizer=optimizer, progress=False, **settings)
                scores.append(100 * dn.evaluate(cost, x_test.reshape(-1, *workload.input_shape), y_test)["accuracy"])
            row.append(f"{mean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f})")
        table.append(row)
    print_table(table)


if __name__ == "__main__":
    main()
