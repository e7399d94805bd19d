"""The sparse and Winograd products, forced on every shape that they can take, against NumPy."""

import math

import numpy as np
import pytest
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
from distnet.kernels.row_product import row_product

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


@pytest.mark.parametrize(("scheme", "loss"), [((2, 3), 4), ((4, 3), 12), ((2, 5), 24)])
@settings(max_examples=15)
@given(channels, channels, st.sampled_from([(), (1,), (12,)]), teams, seeds)
def test_winograd_in_float32_loses_few_digits(scheme, loss, inputs, outputs, depth, team, seed):
    random, scheme = np.random.default_rng(seed), winograd.Scheme(*scheme)
    size, places = (*[2] * len(depth), scheme.taps, scheme.taps), (*depth, 7, 6)
    shapes = (3, *np.add(places, size) - 1, inputs), (*size, inputs, outputs), (3, *places, outputs)
    x, weight, gradient = (noise(random, shape, np.float32) for shape in shapes)
    y, weight_gradient = guarded(np.empty_like(gradient)), guarded(np.empty_like(weight))
    with threads(team):
        winograd.convolve(scheme, x, weight, (), y)
        winograd.weight_gradient(scheme, x, gradient, (), weight_gradient)
    axes = range(1, len(size) + 1)
    patches = np.moveaxis(np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), size, axes), len(size) + 1, -1)
    close(y, np.tensordot(patches, weight, len(size) + 1), scale=loss * math.sqrt(weight[..., 0].size))
    close(weight_gradient, np.tensordot(patches, gradient, [[0, *axes]] * 2), scale=loss * math.sqrt(y[..., 0].size))


@pytest.mark.parametrize("size", [3, 5])
def test_a_pixel_reaches_only_the_outputs_near_it(size):
    layer, x = dn.Conv2D(48, 48, size, padding="same"), np.zeros((8, 12, 12, 48), np.float32)
    x[1, 5, 6, 3], x[2, 5, 6] = np.nan, 1e30
    near = np.zeros((12, 12), bool)
    near[5 - size // 2 : 6 + size // 2, 6 - size // 2 : 7 + size // 2] = True
    assert winograd.cost(winograd.Scheme(2, size), x.shape, (size, size, 48, 48)) < 0.8
    assert np.array_equal(np.isnan((y := layer.output(x))[1]).any(-1), near)
    assert np.array_equal(y[2].any(-1), near)


@given(sizes | st.just(1100), sizes, st.booleans(), activations, floats, teams, seeds)
def test_one_row_has_the_bits_of_many(depth, columns, skips_zeros, activation, dtype, team, seed):
    random = np.random.default_rng(seed)
    left, right = np.maximum(noise(random, (3, depth), dtype), 0), guarded(noise(random, (depth, columns), dtype))
    finish = {"bias": noise(random, (columns,), dtype), "activation": activation, "slope": 0.25}
    with threads(team):
        row_product(guarded(left[0]), right, out := guarded(np.empty(columns, dtype)), skips_zeros, **finish)
    assert np.array_equal(out, product(left, right, **finish)[0])
