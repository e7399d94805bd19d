"""A convolutional network on Fashion-MNIST: mpirun -n 2 python examples/convolutional.py --data DIR"""

import argparse
import math

import fashion_mnist
import numpy as np

import distnet as dn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="the folder with the four IDX files, gzipped or not")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint", help="a folder to save to and resume from")
parser.add_argument("--time-limit", type=float, help="seconds after which to save and exit with status 75")
arguments = parser.parse_args()

(x, y), (x_test, y_test) = dn.shared(lambda: fashion_mnist.load(arguments.data))
held_out, batch_size = len(x) // 12, 128


def block(inputs: int, outputs: int) -> dn.Sequential:
    convolution = dn.Conv2D(inputs, outputs, 3, padding="same", bias=False)
    return dn.Sequential(convolution, dn.MaxPool2D(2), dn.BatchNorm(outputs), dn.ReLU())


def mirror_half(images: np.ndarray, labels: np.ndarray, random) -> tuple[np.ndarray, np.ndarray]:
    chosen = random.uniform() < 0.5  # one number for each row, the same at any rank count
    images[chosen] = images[chosen, :, ::-1]
    return images, labels


head = dn.Sequential(dn.Flatten(), dn.Dropout(0.25), dn.Dense(7 * 7 * 64, 128), dn.ReLU(), dn.Dense(128, 10))
model = dn.Sequential(block(1, 32), block(32, 64), head).initialize(arguments.seed)
cost = dn.Cost(model, dn.CrossEntropy(label_smoothing=0.1))
steps_an_epoch = math.ceil((len(x) - held_out) / batch_size)
rate = dn.Warmup(dn.CosineDecay(3e-3, arguments.epochs * steps_an_epoch), steps_an_epoch // 2 + 1)

history = dn.fit(
    cost,
    x[held_out:],
    y[held_out:],
    optimizer=dn.AdamW(rate, weight_decay=0.05),
    batch_size=batch_size,
    epochs=arguments.epochs,
    seed=arguments.seed,
    transform=mirror_half,
    validation_data=(x[:held_out], y[:held_out]),
    callbacks=[dn.EarlyStopping("val_accuracy", patience=5)],  # the model ends with its best epoch's weights
    checkpoint=arguments.checkpoint,
    time_limit=arguments.time_limit,
)
accuracy = dn.evaluate(cost, x_test, y_test)["accuracy"]
if dn.world().rank == 0:
    print(f"test accuracy {accuracy:.2%} with the weights of epoch {1 + np.argmax(history['val_accuracy'])}")
