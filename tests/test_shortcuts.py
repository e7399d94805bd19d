"""The sparse and Winograd products, forced on every shape that they can take, against NumPy."""

import math

import numpy as np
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


@settings(max_examples=100)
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
