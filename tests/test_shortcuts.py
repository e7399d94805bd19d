"""The sparse and Winograd products, forced on every shape that they can take, against NumPy and PyTorch."""

import math
from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.threads import threads
from test_kernels import (
    ACTIVATIONS,
    close,
    exact_product,
    floats,
    guarded,
    laid_out,
    layouts,
    noise,
    seeds,
    sizes,
    teams,
)

import distnet as dn
from distnet.kernels import sparse, winograd
from distnet.kernels.product import product

activations, densities = st.sampled_from(list(ACTIVATIONS)), st.sampled_from([0, 0.05, 0.5, 1])
channels = st.sampled_from([1, 2, 3, 7, 8, 16, 17, 33, 64, 65, 130])


@settings(max_examples=300)
@given(sizes, sizes, sizes, layouts, layouts, st.booleans(), activations, densities, floats, teams, seeds)
def test_sparse_product(rows, depth, columns, left_layout, right_layout, plain, activation, density, dtype, team, seed):
    random = np.random.default_rng(seed)
    left = laid_out(random, (rows, depth), dtype, left_layout, specials=seed % 4 == 0)
    left[random.random(left.shape) >= density] = 0
    right = laid_out(random, (depth, columns), dtype, right_layout, specials=False)
    finish = {} if plain else {"bias": noise(random, (columns,), dtype), "activation": activation, "slope": 0.25}
    is_transposed = plain and seed % 3 == 0
    frame = guarded(np.full((columns + 2, rows + 2) if is_transposed else (rows + 2, columns + 2), 7, dtype))
    frame = frame.T if is_transposed else frame
    with threads(team):
        sparse.sparse_product(left, right, frame[1:-1, 1:-1], **finish)
    expected = ACTIVATIONS[finish.get("activation")](exact_product(left, right) + finish.get("bias", 0))
    close(frame, np.pad(expected, 1, constant_values=7), scale=math.sqrt(depth))


def test_skipping_zeros_changes_no_bit():
    random = np.random.default_rng(0)
    left, right = np.maximum(noise(random, (600, 700), np.float32), 0), noise(random, (700, 300), np.float32)
    assert np.array_equal(sparse.sparse_product(left, right, np.empty((600, 300), np.float32)), product(left, right))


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
            context, gradients = dn.Context.collecting(model, rows=len(x), local_rows=len(x))
            output, backward = model.forward(x, context)
            results.append([output, backward(gradient), *gradients.values()])
    expected = [y, *torch.autograd.grad(y, tensors, torch.tensor(gradient))]
    for alone, shared, wanted in zip(*results, expected, strict=True):
        assert np.array_equal(alone, shared)
        close(alone, wanted.detach().numpy(), scale=wanted.abs().max().item(), ulps=200)


def two_of(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=80)
@given(st.integers(1, 9), two_of(4, 13), channels, channels, two_of(0, 3), teams, seeds)
def test_winograd_convolution(images, space, inputs, outputs, padding, team, seed):
    x = noise(np.random.default_rng(seed), (images, *space, inputs), np.float64)
    with mock.patch.object(winograd, "pays", return_value=True), mock.patch.object(sparse, "cost", return_value=9):
        compare_with_torch(dn.Conv2D(inputs, outputs, 3, padding=padding), x, seed % 2, team, seed)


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


@given(channels, channels, teams, seeds)
def test_winograd_in_float32_is_as_accurate_as_a_plain_sum(inputs, outputs, team, seed):
    random = np.random.default_rng(seed)
    x, weight, gradient = (
        noise(random, s, np.float32) for s in ((5, 9, 8, inputs), (3, 3, inputs, outputs), (5, 7, 6, outputs))
    )
    y, weight_gradient = guarded(np.empty_like(gradient)), guarded(np.empty_like(weight))
    with threads(team):
        winograd.convolve(x, weight, (0, 0), y)
        winograd.weight_gradient(x, gradient, (0, 0), weight_gradient)
    patches = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (1, 2))
    close(y, np.einsum("nyxcij,ijck->nyxk", patches, weight, optimize=True), scale=math.sqrt(9 * inputs))
    close(weight_gradient, np.einsum("nyxcij,nyxk->ijck", patches, gradient, optimize=True), scale=math.sqrt(5 * 7 * 6))


def test_a_nan_reaches_only_outputs_near_it():
    x = np.ones((2, 12, 12, 16), np.float32)
    x[1, 5, 6, 3] = np.nan
    is_nan = np.isnan(dn.Conv2D(16, 16, 3, padding=1).output(x)).any(-1)
    assert is_nan[1, 4:7, 5:8].all() and is_nan.sum() == 9
