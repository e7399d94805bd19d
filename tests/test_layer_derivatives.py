"""`dn.derivative` to the third order through the built-in layers, each order against differences of the one before."""

import numpy as np
import pytest

import distnet as dn
from distnet.core.running import Request, Runner
from distnet.core.tracing import Mode, Rows
from distnet.tensor.evaluator import evaluate

ROW, SERIES, IMAGE = (4,), (4, 4), (4, 4, 2)
LAYERS = [
    *(
        (kind(), ROW)
        for kind in (dn.Sigmoid, dn.Tanh, dn.ReLU, dn.LeakyReLU, dn.Softmax, dn.GELU, dn.SiLU, dn.Softplus)
    ),
    *((layer, ROW) for layer in (dn.Dense(4, 3), dn.BatchNorm(4), dn.LayerNorm(4), dn.Dropout(0.5))),
    *((layer, SERIES) for layer in (dn.Conv1D(4, 3, 3, stride=2), dn.MaxPool1D(), dn.SpectralConv(4, 2, (2,)))),
    *((layer, SERIES) for layer in (dn.LSTM(4, 2), dn.GRU(4, 2), dn.TransformerBlock(4, 2, 4, causal=True))),
    *((layer, IMAGE) for layer in (dn.Conv2D(2, 3, 3, padding="same"), dn.MaxPool2D(), dn.AveragePool2D())),
    *((layer, IMAGE) for layer in (dn.Upsample2D(), dn.GlobalAveragePool(), dn.Flatten())),
    (dn.Conv3D(2, 2, 2), (2, 2, 2, 2)),
]


@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=[type(layer).__name__ for layer, _ in LAYERS])
def test_three_orders(layer, shape):
    x, direction = np.random.default_rng(0).normal(size=(2, 3, *shape))

    def build(_trace, data):
        orders = [np.sin(layer(data[0][0])).sum()]
        for _ in range(3):
            orders.append((dn.derivative(orders[-1], data[0][0]) * direction).sum())
        return [(each.node, "whole") for each in orders], None

    def request(x):
        return Request(layer, [Rows(3, [x])], build, Mode(training=True))

    layer.astype(np.float64).initialize(0)
    trace, graph, _, _ = (runner := Runner()).trace(request(x))
    at, ahead, behind = (
        np.array(evaluate(graph, trace.inputs | runner.inputs_of(request(x + step * direction))))
        for step in (0, 1e-6, -1e-6)
    )
    np.testing.assert_allclose(at[1:], (ahead - behind)[:3] / 2e-6, rtol=1e-5, atol=1e-5)
