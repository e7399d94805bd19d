"""Shapes that the compiler treats specially: values against NumPy, and gradients against finite differences."""

import itertools

import numpy as np
import pytest
from scipy import special

import distnet as dn
from distnet.compile import contractions, fuse, narrow, simplify, slopes
from distnet.compile.lowering import machine
from distnet.compile.lowering import products as lowered_products
from distnet.kernels import winograd
from distnet.tensor import accumulation


class Written(dn.ParametricFunction):
    def __init__(self, function, shapes):
        random = np.random.default_rng(1)
        self.function = function
        self.parameters = {f"w{at}": random.normal(size=shape) / 3 for at, shape in enumerate(shapes)}

    def compute(self, x):
        return self.function(x, *self.parameters.values())


def check(model, x, reference):
    """`reference(x, *parameters)` is plain NumPy. Each gradient is checked along a random direction."""
    random, arrays = np.random.default_rng(2), [x, *model.parameters.values()]
    expected = reference(*arrays)
    np.testing.assert_allclose(model.output(x), expected, atol=1e-10)
    seed = random.normal(size=expected.shape)
    by_input, by_name = model.gradients(x, seed)
    for at, gradient in enumerate([by_input, *by_name.values()]):
        move = 1e-6 * random.normal(size=gradient.shape)
        up, down = (reference(*arrays[:at], arrays[at] + sign * move, *arrays[at + 1 :]) for sign in (1, -1))
        assert (gradient * move).sum() == pytest.approx((seed * (up - down)).sum() / 2, rel=1e-5, abs=1e-12)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.fixture
def fired(monkeypatch):
    """The rewrites that changed a node."""
    found = set()

    def watched(rewrite):
        def apply(node):
            if (new := rewrite(node)) is not None:
                found.add(rewrite)
            return new

        return apply

    monkeypatch.setattr(simplify, "REWRITES", {op: [*map(watched, each)] for op, each in simplify.REWRITES.items()})
    return found


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **named: calls.append(function(*given, **named)) or calls[-1])
    return calls


def convolved(padding):
    def reference(x, weight, bias):
        size = weight.shape[:-2]
        x = np.pad(x, [(0, 0), *((((n - 1) // 2, n // 2) if padding == "same" else (0, 0)) for n in size), (0, 0)])
        patches = np.lib.stride_tricks.sliding_window_view(x, size, range(1, x.ndim - 1))
        return bias + sum(patches[(..., *tap)] @ weight[tap] for tap in itertools.product(*map(range, size)))

    return reference


@pytest.mark.parametrize(
    ("rewrite", "function", "x", "shapes"),
    [
        (narrow.short_sum, lambda x, w: np.tanh(x @ w), (9, 2), [(2, 21)]),
        (narrow.short_sum, lambda x, w: np.tanh(x @ w), (4, 5, 3), [(3, 7)]),
        (narrow.one_column, lambda x, w: np.tanh(x @ w), (9, 21), [(21, 1)]),
        (narrow.one_column, lambda x, w: np.tanh(x @ w), (4, 5, 19), [(19, 1)]),
        (simplify._transpose_operands, lambda x, w: np.tanh(x @ (x * w).mT), (3, 2, 7, 5), [(5,)]),
    ],
)
def test_narrow_and_turned_products(fired, rewrite, function, x, shapes):
    check(Written(function, shapes), noise(*x), function)
    assert rewrite in fired


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(
    ("rewrites", "layer", "x", "outputs"),
    [
        ({narrow.convolution_by_taps, narrow.weight_gradient_turned_round}, dn.Conv2D, (2, 7, 6, 9), 2),
        ({narrow.convolution_by_taps, narrow.weight_gradient_turned_round}, dn.Conv3D, (2, 4, 5, 6, 5), 1),
        ({narrow.input_gradient_as_convolution}, dn.Conv1D, (3, 11, 2), 9),
    ],
)
def test_convolutions_to_or_from_few_channels(fired, rewrites, layer, x, outputs, padding):
    model = layer(x[-1], outputs, 3, padding=padding).astype(np.float64).initialize(0)
    check(model, noise(*x), convolved(padding))
    assert rewrites <= fired


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_winograd_in_three_dimensions(monkeypatch, padding):
    calls = count_calls(monkeypatch, winograd, "convolve")
    monkeypatch.setattr(winograd, "cost", lambda scheme, *_: 1 / scheme.side)
    model = dn.Conv3D(17, 19, 3, padding=padding).astype(np.float64).initialize(0)
    check(model, noise(2, 5, 11, 12, 17), convolved(padding))
    assert len(calls) == 2


def test_a_matrix_applied_along_a_middle_axis_has_its_gradient_summed_in_place(monkeypatch):
    def function(x, w):
        return np.tanh(w @ x)

    made = count_calls(monkeypatch, contractions, "_contraction")
    check(Written(function, [(6, 7)]), noise(3, 4, 7, 18), function)
    assert made


def test_an_activations_slope_is_computed_in_its_forward_loop(fired, monkeypatch):
    def function(x, w):
        return (y := x @ w) / (1 + np.exp(-y)) @ w @ w + (y * special.ndtr(y))[:, ::-1] @ w

    loops = count_calls(monkeypatch, machine, "scheduled")
    check(Written(function, [(5, 5)]), noise(7, 5), function)
    assert slopes.common_gradient in fired
    model = dn.Sequential(dn.Dense(5, 5), dn.GELU(), dn.Dense(5, 5))
    dn.Cost(model, dn.MSE()).gradients(noise(7, 5), noise(7, 5))
    names = [{node.setting for node in step.members} for step in loops[-1] if isinstance(step, fuse.FusedLoop)]
    assert [{"ndtr", "normal_density"} <= each for each in names if "normal_density" in each] == [True]


def test_zeros_of_the_data_are_skipped_but_hide_no_nan_of_other_data(monkeypatch):
    x, products = np.maximum(noise(256, 256) - 1, 0), count_calls(monkeypatch, lowered_products, "sparse_product")
    check(Written(np.matmul, [(256, 128)]), x, np.matmul)
    assert products
    x[0, 0] = np.nan
    assert np.isnan(Written(lambda x: x @ x.T, []).output(x)[:, 0]).all()


def test_a_scan_with_weights_in_its_step():
    def step(w, u):
        return lambda h, x: (new := np.tanh(h @ w + x @ u), new * h)

    def scanned(x, w, u):
        return dn.scan(step(w, u), np.zeros((len(x), 37)), x)[1]

    def looped(x, w, u):
        h, outputs = np.zeros((len(x), 37)), []
        for each in x.swapaxes(0, 1):
            h, output = step(w, u)(h, each)
            outputs.append(output)
        return np.stack(outputs, 1)

    check(Written(scanned, [(37, 37), (5, 37)]), noise(13, 6, 5), looped)


def test_loops_past_the_budget_for_compiling_give_the_same(monkeypatch):
    def function(x, w):
        return np.sin(np.tanh(x * w + 1) @ (w[:, None] * w)) * np.exp(-np.square(x - w).sum(1, keepdims=True))

    monkeypatch.setattr(fuse, "_COMPILING_BUDGET", 0)
    check(Written(function, [(5,)]), noise(7, 5), function)


@pytest.mark.parametrize(
    ("function", "is_stencil"),
    [
        (lambda x, w: x[:, :-2] - 2 * x[:, 1:-1] + x[:, 2:] * w, True),
        (lambda x, w: x[:, :-2, 1:] * w[0] + x[:, 2:, :-1] - 3 * (w[1] * x[:, 1:-1, 1:]), True),
        (lambda x, w: x[:, :-2] * x[:, 1:-1] + x[:, 2:] * w, False),
        (lambda x, w: x[:, :-2] + x[:, 1:-1] + x[:, :1:-1] * w, False),
        (lambda x, w: x[:, :-2] + x[:, 1:-1] * np.arange(7)[:, None] + x[:, 2:] * w, False),
    ],
)
def test_stencils(monkeypatch, function, is_stencil):
    made = count_calls(monkeypatch, accumulation, "_as_stencil")
    check(Written(function, [(5,)]), noise(8, 9, 5), function)
    assert any(made) == is_stencil
