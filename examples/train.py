"""Train a 784-256-128-10 network on Fashion-MNIST: mpirun -n 8 python examples/train.py --data DIR"""

import argparse

import fashion_mnist

import distnet as dn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="the folder with the four IDX files, gzipped or not")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint", help="a folder to save to and resume from")
parser.add_argument("--save", help="the file for the trained model")
arguments = parser.parse_args()

(x, y), (x_test, y_test) = dn.shared(lambda: fashion_mnist.load(arguments.data))
held_out = len(x) // 12

model = dn.Sequential(
    dn.Flatten(), dn.Dense(784, 256), dn.ReLU(), dn.Dense(256, 128), dn.ReLU(), dn.Dense(128, 10)
).initialize(arguments.seed)
cost = dn.Cost(model, dn.CrossEntropy())


def has_stopped_improving(state: dn.State) -> bool:
    """Lower the rate after each epoch that sets no record on the held-out rows, and stop at the fourth."""
    losses = state.history["val_loss"]
    if losses[-1] >= min(losses[:-1], default=float("inf")):
        state.memory["setbacks"] = state.memory.get("setbacks", 0) + 1
        state.optimizer.learning_rate *= 0.3
    return state.memory.get("setbacks") == 4


history = dn.fit(
    cost,
    x[held_out:],
    y[held_out:],
    optimizer=dn.Adam(1e-3),
    batch_size=128,
    epochs=100,
    seed=arguments.seed,
    validation_data=(x[:held_out], y[:held_out]),
    validation_callback=has_stopped_improving,
    checkpoint=arguments.checkpoint,
)
accuracy = dn.evaluate(cost, x_test, y_test)["accuracy"]
if arguments.save:
    dn.save(model, arguments.save)
if dn.world().rank == 0:
    print(f"test accuracy {accuracy:.2%} after {len(history['loss'])} epochs")
