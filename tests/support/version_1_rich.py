"""The model and the run in tests/stored/version-1/rich, which commit bc96449 wrote by running this file with FOLDER.

Those files stand for users' old files: never write them again.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

import distnet as dn

STORED_STEP = 13  # in the middle of the third epoch, after the callback's changes


class Gain(dn.ParametricFunction):
    def __init__(self, size):
        self.parameters = {"gain": np.ones(size)}

    def output(self, x):
        return x * self.parameters["gain"]

    def gradients(self, x, output_gradient):
        return output_gradient * self.parameters["gain"], {"gain": (x * output_gradient).sum(0)}


class Head(dn.Sequential):
    def __init__(self):
        super().__init__(dn.Dropout(0.1), dn.Dense(6, 3))


def build(last):
    images, ids = dn.Input(), dn.Input()
    convolution = dn.Conv2D(2, 3, 3, padding="same", bias=False)
    block = dn.Residual(dn.Conv2D(3, 3, 1), dn.Tanh())
    seen = dn.Sequential(dn.Standardize([1, 2], [3, 4]), convolution, dn.BatchNorm(3), dn.ReLU(), block)(images)
    seen = dn.Sequential(dn.MaxPool2D(2), dn.GlobalAveragePool())(seen)
    read = dn.Sequential(dn.Embedding(7, 4), dn.Conv1D(4, 3, 3), dn.Flatten(), dn.LayerNorm(3))(ids)
    return dn.Graph((images, ids), last(dn.Concatenate()(seen, read))).astype(np.float64).initialize(5)


def jitter(x, y, random, scale):
    return (x[0] + random.normal(0, scale, x[0].shape[1:]), x[1]), y


def train(data, folder, watch=None, **options):
    model, penalty = build(dn.Sequential(Gain(6), head := Head())), dn.L2(0.01)

    def change(state):
        state.memory["epochs"] = [*state.memory.get("epochs", []), state.epoch]
        if state.epoch == 1:
            state.model.freeze("2.0.*")
            state.optimizer.learning_rate, state.optimizer.momentum = 0.03, 0.7
            head[0].rate, penalty.strength = 0.3, 0.05

    x = data["images"], data["ids"]
    history = dn.fit(
        dn.Cost(model, dn.CrossEntropy(label_smoothing=0.1), {"*.weight": penalty}),
        x,
        data["labels"],
        sample_weight=data["weights"],
        optimizer=dn.SGD(dn.StepDecay(0.1, 8, 0.5), 0.9),
        batch_size=4,
        epochs=5,
        transform=partial(jitter, scale=0.1),
        validation_data=(x, data["labels"]),
        callbacks=[change, dn.EarlyStopping(patience=9)],
        validation_callback=watch,
        checkpoint=folder,
        progress=False,
        **options,
    )
    return {**model.parameters, **model.buffers, "loss": np.array(history["loss"])}


if __name__ == "__main__":
    folder, random = Path(sys.argv[1]), np.random.default_rng(0)
    data = {"images": random.standard_normal((19, 4, 4, 2)), "ids": random.integers(7, size=(19, 3))}
    data |= {"labels": random.integers(3, size=19), "weights": random.uniform(0.5, 2, 19)}
    x, model = (data["images"], data["ids"]), build(dn.Dense(6, 3))
    dn.fit(dn.Cost(model, dn.CrossEntropy()), x, data["labels"], optimizer=dn.Adam(0.1), batch_size=5, epochs=3)
    dn.save(model, folder / "model.safetensors")
    train(data, folder / "checkpoint", max_steps=STORED_STEP)
    outcome = {f"end/{name}": array for name, array in train(data, None).items()}
    safetensors.numpy.save_file(data | outcome | {"output": model.output(x)}, folder / "expected.safetensors")
