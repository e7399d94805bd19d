"""The sparse and Winograd convolutions, forced on every shape that they can take, against PyTorch."""

from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.threads import threads
from test_kernels import (
    close,
    noise,
    seeds,
    teams,
)
from test_shortcuts import channels

import distnet as dn
from distnet.kernels import sparse, winograd


def compare_with_torch(convolution, x, pools, team, seed):
    """float64, so that rounding flips no ReLU. Threads must change no bit."""
    random = np.random.default_rng(seed)
    model = dn.Sequential(convolution, dn.ReLU(), *[dn.MaxPool2D(2)] * pools).initialize(seed).astype(np.float64)
    convolution.parameters["bias"] = random.standard_normal(convolution.out_channels)
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, *convolution.parameters.values())]
    images, weight, bias = (
        tensors[0].permute(0, 3, 1, 2),
        tensors[1].permute(3, 2, 0, 1).clone(memory_format=torch.contiguous_format),
        tensors[2],
    )
    y = torch.conv2d(images, weight, bias, convolution.stride, convolution.padding, convolution.dilation).relu()
    y = (torch.max_pool2d(y, 2) if pools else y).permute(0, 2, 3, 1)
    gradient, results = noise(random, y.shape, np.float64), []
    for count in (1, team):
        with threads(count):
            input_gradient, gradients = model.gradients(x, gradient)
            results.append([model.output(x), input_gradient, *gradients.values()])
    expected = [y, *torch.autograd.grad(y, tensors, torch.tensor(gradient))]
    for alone, shared, wanted in zip(*results, expected, strict=True):
        assert np.array_equal(alone, shared)
        close(alone, wanted.detach().numpy(), scale=max(1, wanted.abs().max().item()), ulps=200)


def two_of(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=50)
@given(st.integers(1, 9), two_of(4, 13), channels, channels, two_of(0, 3), teams, seeds)
def test_winograd_convolution(images, space, inputs, outputs, padding, team, seed):
    x = noise(np.random.default_rng(seed), (images, *space, inputs), np.float64)
    size, cost = 5 if seed % 3 == 0 and min(space) > 5 else 3, lambda scheme, *_: 1 / scheme.side if seed % 5 else 0.5
    with mock.patch.object(winograd, "cost", cost), mock.patch.object(sparse, "cost", return_value=9):
        compare_with_torch(dn.Conv2D(inputs, outputs, size, padding=padding), x, seed % 2, team, seed)


@settings(max_examples=80)
@given(st.integers(1, 9), channels, channels, two_of(1, 4), two_of(1, 3), two_of(1, 2), two_of(0, 2), teams, seeds)
def test_sparse_convolution_gradients(images, inputs, outputs, size, stride, dilation, padding, team, seed):
    x = noise(np.random.default_rng(seed), (images, 13, 11, inputs), np.float64)
    with mock.patch.object(sparse, "cost", return_value=0):
        compare_with_torch(dn.Conv2D(inputs, outputs, size, stride, padding, dilation), x, seed % 2, team, seed)


def test_long_sums_in_the_default_choice_of_products():
    x = noise(np.random.default_rng(0), (40, 31, 30, 17), np.float64)
    for pools in (0, 1):
        compare_with_torch(dn.Conv2D(17, 20, 3, padding=1), x, pools, 3, 0)
