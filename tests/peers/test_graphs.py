"""Graphs and frozen parameters against PyTorch."""

import numpy as np
import pytest
import torch
from support.reference import Twin, assert_close, tensor
from test_graphs import Watch, X, Y, random, train

import distnet as dn


def test_a_graph_with_branches_sharing_and_nesting_computes_what_it_reads_like():
    shared, gate, inner, last = dn.Dense(4, 4), dn.Dense(4, 4), dn.Dense(4, 4), dn.Dense(8, 2)
    x = dn.Input()
    twice = shared(dn.Tanh()(shared(x)))
    gated = dn.Multiply()(twice, dn.Sigmoid()(gate(x)))
    model = dn.Graph(x, last(dn.Concatenate()([dn.Add()(gated, x, x), dn.Residual(inner, dn.ReLU())(twice)])))
    model = dn.Sequential(model).astype(np.float64)
    twin = Twin(model)

    def dense(layer, x):
        return twin._run(layer, x, False)

    x = tensor(X, requires_grad=True)
    twice = dense(shared, dense(shared, x).tanh())
    expected = dense(last, torch.cat([twice * dense(gate, x).sigmoid() + 2 * x, twice + dense(inner, twice).relu()], 1))
    expected.backward(tensor(Y))
    input_gradient, gradients = model.gradients(X, Y)
    assert_close(model(X), expected)
    assert_close(input_gradient, x.grad)
    assert len(gradients) == 8
    for name, gradient in gradients.items():
        assert_close(gradient, twin.parameters[name].grad)


def test_frozen_parameters_escape_decay_and_regularizers_but_pass_gradients_on():
    model = dn.Sequential(dn.Dense(4, 3), dn.Tanh(), dn.Dense(3, 3), dn.Dense(3, 2)).astype(np.float64).freeze("2.*")
    assert model.frozen == {"2.weight", "2.bias"}
    twin = Twin(model)
    optimizer = torch.optim.AdamW([each for name, each in twin.parameters.items() if name[0] != "2"], 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(twin(tensor(X)), tensor(Y)).backward()
        optimizer.step()
    cost = dn.Cost(model, dn.MSE(), {"2.weight": [dn.L2(1.0), dn.MaxNorm(0.01)]})
    dn.fit(cost, X, Y, optimizer=dn.AdamW(0.01), batch_size=12, epochs=2, progress=False)
    twin.assert_matches()


@pytest.mark.parametrize("kind", [dn.BatchNorm, dn.LayerNorm])
def test_normalization_keeps_its_digits_under_a_large_offset(kind):
    x, watch = (1e4 + random.standard_normal((3000, 20))).astype(np.float32), Watch()
    train(dn.Sequential(kind(20), watch), x, x, batch_size=3000, epochs=1, shuffle=False)
    assert_close(watch.inputs[0], Twin(kind(20))(tensor(x), training=True), 5e-4)
