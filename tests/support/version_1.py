"""The model and the run in tests/stored/version-1, which `python -m support.version_1 FOLDER` wrote.

Those files stand for users' old files: never write them again. A new format gets a folder of its own.
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import distnet as dn

STORED_STEP = 14  # in the middle of the fourth epoch


def every_layer():
    images, ids, shared = dn.Input(), dn.Input(), dn.Dense(3, 3)
    seen = dn.Sequential(
        dn.Standardize([1, 2], [3, 4]),
        dn.Conv2D(2, 3, (3, 2), padding="same", dilation=(1, 2)),
        dn.BatchNorm(3, momentum=0.2, epsilon=1e-3),
        dn.LeakyReLU(0.2),
        dn.MaxPool2D(2),
        dn.Residual(dn.Conv2D(3, 3, 3, 2, 1, bias=False), dn.GELU(), shortcut=dn.AveragePool2D(2)),
        dn.Upsample2D((1, 2)),
        dn.GlobalAveragePool(),
    )(images)
    read = dn.Sequential(
        dn.Embedding(5, 4),
        dn.Conv1D(4, 3, 2),
        dn.ReLU(),
        dn.MaxPool1D(2),
        dn.AveragePool1D(2, 1),
        dn.LayerNorm(3),
        dn.Flatten(),
        dn.Dropout(0.1),
    )(ids)
    gated = dn.Multiply()(dn.Sigmoid()(shared(seen)), dn.Softplus()(dn.Add()(shared(read), seen)))
    ending = dn.Sequential(dn.SiLU(), dn.Tanh(), dn.Identity(), dn.Reshape(2, -1), dn.Softmax())
    model = dn.Graph((images, ids), ending(dn.Concatenate()(gated, read)))
    return model.astype(np.float64).initialize(0).freeze("0.1.*")


def train(x, y, folder, callback=None, **options):
    """The callbacks' records, the best weights and the lowered rate all date from before `STORED_STEP`."""
    model = dn.Sequential(dn.Dense(3, 4, bias=False), dn.BatchNorm(4), dn.Tanh(), dn.Dropout(0.2), dn.Dense(4, 2))
    cost = dn.Cost(model.astype(np.float64).initialize(0), dn.Huber(), {"*.weight": dn.L2(0.01)})
    return model, dn.fit(
        cost,
        x,
        y,
        optimizer=dn.Adam(dn.Warmup(dn.CosineDecay(0.05, 40), 3), clip_norm=1.0),
        batch_size=4,
        epochs=9,
        seed=7,
        validation_data=(x[:5], y[:5]),
        metrics=["mae"],
        callbacks=[dn.ReduceOnPlateau(patience=2, factor=0.5, min_delta=9), dn.EarlyStopping(patience=5, min_delta=9)],
        validation_callback=callback,
        checkpoint=folder,
        progress=False,
        **options,
    )


def outcome(model, history):
    figures = {name: np.array(history[name]) for name in ("loss", "learning_rate", "val_loss", "val_mae")}
    return {**model.parameters, **model.buffers, **figures}


if __name__ == "__main__":
    folder, random, model = Path(sys.argv[1]), np.random.default_rng(0), every_layer()
    for array in (*model.parameters.values(), *model.buffers.values()):
        array += random.uniform(0, 0.3, array.shape)
    dn.save(model, folder / "model.safetensors")
    data = {"images": random.standard_normal((2, 8, 8, 2)), "ids": random.integers(5, size=(2, 5))}
    data |= {"output": model.output((data["images"], data["ids"]))}
    data |= {"x": random.standard_normal((15, 3)), "y": random.standard_normal((15, 2))}
    train(data["x"], data["y"], folder / "checkpoint", max_steps=STORED_STEP)
    data |= outcome(*train(data["x"], data["y"], None))
    safetensors.numpy.save_file(data, folder / "expected.safetensors")
