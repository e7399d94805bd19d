"""Every layer and loss on batches of two rows and of one, which leave ranks without any."""

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import arrays_of, assert_close, fit, network
from support.scientific_layers import KINDS

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)


def merged(merge):
    x = dn.Input()
    return dn.Graph(x, merge(x, dn.Dense(4, 4)(x)))


ROW, SERIES, IMAGE = (4,), (6, 4), (4, 4, 4)
ACTIVATIONS = ["Identity", "Sigmoid", "Tanh", "ReLU", "LeakyReLU", "Softmax", "GELU", "SiLU", "Softplus"]
LAYERS = {name: (getattr(dn, name), ROW) for name in ACTIVATIONS} | {
    "Dense": (lambda: dn.Dense(4, 3), ROW),
    "Conv1D": (lambda: dn.Conv1D(4, 3, 3, stride=2), SERIES),
    "Conv2D": (lambda: dn.Conv2D(4, 3, 3, padding="same"), IMAGE),
    "MaxPool1D": (dn.MaxPool1D, SERIES),
    "MaxPool2D": (dn.MaxPool2D, IMAGE),
    "AveragePool1D": (dn.AveragePool1D, SERIES),
    "AveragePool2D": (dn.AveragePool2D, IMAGE),
    "GlobalAveragePool": (dn.GlobalAveragePool, IMAGE),
    "Upsample2D": (dn.Upsample2D, IMAGE),
    "Flatten": (dn.Flatten, IMAGE),
    "Reshape": (lambda: dn.Reshape((2, 2)), ROW),
    "Dropout": (lambda: dn.Dropout(0.5), IMAGE),
    "BatchNorm": (lambda: dn.BatchNorm(4), IMAGE),
    "LayerNorm": (lambda: dn.LayerNorm(4), ROW),
    "Standardize": (lambda: dn.Standardize([1, 2, 3, 4], [2, 2, 1, 1]), ROW),
    "Embedding": (lambda: dn.Embedding(5, 3), ROW),
    "Add": (lambda: merged(dn.Add()), ROW),
    "Multiply": (lambda: merged(dn.Multiply()), ROW),
    "Concatenate": (lambda: merged(dn.Concatenate()), ROW),
    "Residual": (lambda: dn.Residual(dn.Dense(4, 4)), ROW),
}
RANDOM = np.random.default_rng(0)
LOSSES = {
    "MSE": (dn.MSE, RANDOM.normal(size=(5, 6, 3))),
    "MAE": (dn.MAE, RANDOM.normal(size=(5, 6, 3))),
    "Huber": (dn.Huber, RANDOM.normal(size=(5, 6, 3))),
    "binary": (dn.BinaryCrossEntropy, RANDOM.integers(0, 2, (5, 6, 3))),
    "per pixel": (lambda: dn.CrossEntropy(class_weights=[1, 2, 3]), RANDOM.integers(0, 3, (5, 6))),
}


def results(model, loss, x, y, comm):
    history = fit(model, (x, y), loss=loss, optimizer=dn.SGD(0.05), batch_size=2, comm=comm)
    scores = dn.evaluate(dn.Cost(model, loss), x[:1], y[:1], comm=comm)
    found = {"history": history["loss"], "score": scores["loss"], "output": dn.predict(model, x[:1], comm=comm)}
    return arrays_of(model) | {name: np.array(value) for name, value in found.items()}


def test_the_table_has_every_layer():
    exported = {name: getattr(dn, name) for name in dn.__all__ if not name.startswith("Distnet")}
    layers = {
        name for name, kind in exported.items() if isinstance(kind, type) and getattr(kind, "has_fixed_arrays", False)
    }
    assert {name for name in layers if issubclass(exported[name], dn.ParametricFunction)} == {
        *LAYERS,
        *(kind.__name__ for kind in KINDS),
        "Sequential",
        "Graph",
    }


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    (make, shape), random = LAYERS[name], np.random.default_rng(0)
    takes_numbers = name != "Embedding"
    x = random.normal(size=(5, *shape)) if takes_numbers else random.integers(0, 5, (5, *shape))

    def model():  # a layer in front, to receive the input's gradient
        return network(*[dn.Dense(4, 4)] * takes_numbers, make())

    y = random.normal(size=model().output(x).shape)
    assert_close(results(model(), dn.MSE(), x, y, None), results(model(), dn.MSE(), x, y, MPI.COMM_SELF))


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    (loss, y), x = LOSSES[name], np.random.default_rng(0).normal(size=(5, *SERIES))
    assert_close(*(results(network(dn.Dense(4, 3)), loss(), x, y, comm) for comm in (None, MPI.COMM_SELF)))
