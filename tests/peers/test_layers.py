"""The table of layers against PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.closeness import TOLERANCE
from support.reference import Twin, assert_close, tensor
from test_layers import (
    CASES,
    KINKED,
    SMALL,
    Case,
    after_dense_layers,
    both_types,
    chain,
    conv,
    dense,
    noise,
    table,
    train,
)

import distnet as dn
from distnet.core.arrays import members


def check_against_pytorch(model, x):
    twin, inputs = Twin(model), tensor(x, requires_grad=True)
    expected, output = twin(inputs), model.output(x)
    assert output.dtype == model.dtype
    assert_close(output, expected)
    output_gradient = noise(output.shape, model.dtype)
    expected.backward(tensor(output_gradient))
    input_gradient, gradients = model.gradients(x, output_gradient)
    for found, source in zip(members(input_gradient), members(inputs), strict=True):
        assert_close(found, source.grad if source.requires_grad else np.zeros(source.shape), name="input")
    assert gradients.keys() == twin.parameters.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, twin.parameters[name].grad, name=name)


def check_training(model, case, tolerance, steps=3, **options):
    twin, start = Twin(model), {name: array.copy() for name, array in model.parameters.items()}
    optimizer = torch.optim.SGD(twin.parameters.values(), 0.1)
    for x, y, loss in train(model, case, steps, **options):
        optimizer.zero_grad()
        expected = torch.nn.functional.mse_loss(twin(tensor(x), training=True), tensor(y))
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=tolerance)
    twin.assert_matches(tolerance)
    moves = {name: twin.parameters[name].detach().numpy() - start[name] for name in start}
    largest, rounding = max(abs(move).max() for move in moves.values()), 4 * np.finfo(model.dtype).eps / tolerance
    for name, array in model.parameters.items():  # small gradients must be right too, not merely small
        assert_close(array - start[name], moves[name], tolerance, name, largest + rounding * abs(array).max())


@both_types
@table(CASES)
def test_output_and_gradients_agree_with_pytorch(case, dtype):
    check_against_pytorch(case.model(dtype), case.batch(dtype))


@both_types
@table(CASES)
def test_training_agrees_with_pytorch(case, dtype):
    tolerance = 1e-3 if dtype == np.float32 and case in KINKED.values() else 5 * TOLERANCE[dtype]
    check_training(after_dense_layers(case, dtype), case, tolerance)
    if (first := case.model(dtype)).parameters:
        check_training(first, case, tolerance)


@table(SMALL)
def test_a_layer_used_twice_shares_its_weights_and_adds_its_gradients(case):
    layer, batches = case.model(np.float64), [case.batch(np.float64, seed) for seed in (0, 1)]
    inputs = [[dn.Input() for _ in members(batch)] for batch in batches]
    model = dn.Graph(inputs[0] + inputs[1], dn.Multiply()(layer(*inputs[0]), layer(*inputs[1])))
    assert len(model.parameters) == len(layer.parameters)
    check_against_pytorch(model, members(batches[0]) + members(batches[1]))
    if model.parameters:
        shapes = [array.shape for batch in batches for array in members(batch)]
        check_training(model, Case(None, shapes, case.ids), 1e-10)


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


@settings(max_examples=120)
@given(
    channels=st.tuples(*[st.sampled_from([1, 2, 3, 7, 16, 17, 32, 48, 65])] * 2),
    size=pairs(1, 5),
    stride=st.just((1, 1)) | pairs(1, 4),
    padding=st.sampled_from(["valid", "same"]) | pairs(0, 5),
    dilation=st.just((1, 1)) | pairs(1, 3),
    spare=pairs(1, 9),
    rows=st.integers(1, 4),
    activation=st.sampled_from([dn.Identity, dn.ReLU, dn.Tanh]),
    pool=st.sampled_from([None, (2, None, "same"), (3, 2, 1)]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_any_convolution(channels, size, stride, padding, dilation, spare, rows, activation, pool, dtype):
    space = [step * (taps - 1) + extra for step, taps, extra in zip(dilation, size, spare, strict=True)]
    last = dn.Identity if pool is None else lambda: dn.MaxPool2D(*pool)
    case = Case(chain(conv(*channels, size, stride, padding, dilation), activation, last), (rows, *space, channels[0]))
    check_against_pytorch(case.model(dtype), case.batch(dtype))


@settings(max_examples=80)
@given(st.tuples(*[st.integers(1, 40) | st.integers(41, 600)] * 3), st.sampled_from([np.float32, np.float64]))
def test_any_dense_layer(sizes, dtype):
    case = Case(chain(dense(*sizes[1:]), dn.LeakyReLU), sizes[:2])
    check_against_pytorch(case.model(dtype), case.batch(dtype))


def test_the_first_of_equal_maxima_gets_the_gradient():
    image = np.random.default_rng(0).integers(2, size=(3, 6, 6, 1)).astype(np.float64)
    check_against_pytorch(dn.MaxPool2D(2).astype(np.float64), image)
    model = dn.Sequential(dn.Conv2D(1, 2, 2), dn.ReLU(), dn.MaxPool2D(2)).astype(np.float64)
    model.parameters["0.weight"][...] = 1
    check_against_pytorch(model, image)


@pytest.mark.parametrize("activation", [dn.ReLU, dn.LeakyReLU, dn.Tanh, dn.Sigmoid])
def test_nan_passes_a_fused_activation_and_pool(activation):
    x = noise((2, 8, 8, 2), np.float32)
    x[1, 3, 4, 0] = np.nan
    model = dn.Sequential(dn.Conv2D(2, 3, 3), activation(), dn.MaxPool2D(2))
    assert_close(model.output(x), Twin(model)(tensor(x)))
