"""Chains of steps that run a block of rows at a time, and scans whose rows threads share."""

import os

import numpy as np
import pytest
from support.blocks import in_tiny_blocks
from support.compiled import check_step
from support.programs import random_program
from support.threads import threads
from test_rewrites import Written, check, convolved, count_calls, noise

import distnet as dn
from distnet.compile.lowering import scans


def pooled(x, w, bias):
    y = np.maximum(convolved("same")(x, w, bias), 0)
    return y.reshape(len(y), 2, 2, 2, 2, -1).max((2, 4))


def through_views(x, w):
    for _ in range(1500):
        x = x[:, ::-1]
    return np.tanh(x @ w) @ w.T


CASES = {
    "a weight used twice": (lambda x, w: np.tanh(np.tanh(x @ w) @ w) @ w, (37, 4), (4, 4)),
    "rows on a later axis": (lambda x, w: np.tanh(np.stack([x @ w, x]).mT * 2).sum(0).T @ w, (36, 4), (4, 4)),
    "several axes as rows": (lambda x, w: np.sin(w @ np.tanh(x @ w)), (3, 5, 4, 4), (4, 4)),
    "an array both cut and whole": (lambda x, w: np.tanh(np.tanh(x @ x.T) @ x @ w), (9, 4), (4, 4)),
    "a sum that is needed again": (lambda x, w: ((y := np.tanh(x @ w)) - y.mean(0)) @ w, (40, 4), (4, 4)),
    "many views of one another": (through_views, (36, 4), (4, 4)),
}


@pytest.mark.parametrize(("function", "x", "weight"), CASES.values(), ids=CASES)
def test_values_and_gradients(function, x, weight):
    with in_tiny_blocks() as regions, threads(2):
        check(Written(function, [weight]), noise(*x), function)
    assert regions


def test_a_last_block_may_be_shorter():
    function, x, weight = CASES["a weight used twice"]
    with in_tiny_blocks() as regions:
        Written(function, [weight]).output(noise(*x))
    assert [sum(size * count for size, count in sizes) for sizes in regions if len(sizes) == 2] == [37]


def test_convolution_and_pooling_go_by_images():
    model = dn.Sequential(dn.Conv2D(2, 5, 3, padding="same"), dn.ReLU(), dn.MaxPool2D(2)).astype(np.float64)
    with in_tiny_blocks() as regions:
        check(model.initialize(0), noise(6, 4, 4, 2), pooled)
    assert regions


@pytest.mark.parametrize("seed", range(int(os.environ.get("DISTNET_PROGRAMS", "3"))))
def test_random_programs(seed):
    with in_tiny_blocks():
        check_step(random_program(400 + seed, rows := 11 + seed % 8), rows)


def on_each_team(build, x):
    """The output and the gradients, which must have the same bits on any number of threads."""
    results = []
    for count in (1, 2, 3, 12):
        with threads(count):
            model = build().initialize(0)
            by_input, by_name = model.gradients(x, y := model.output(x))
            results.append([y, by_input, *by_name.values()])
    for other in results[1:]:
        assert all(map(np.array_equal, results[0], other, strict=True))


def test_threads_change_no_bit_of_a_region(monkeypatch):
    regions = count_calls(monkeypatch, dn.compile.blocks, "_replacements")
    on_each_team(lambda: dn.Sequential(dn.Dense(8, 32), dn.GELU(), dn.Dense(32, 32), dn.Tanh()), noise(2053, 8))
    assert regions


def test_threads_share_the_rows_of_a_scan(monkeypatch):
    monkeypatch.setattr(scans, "_LEAST_ELEMENTS", 1)
    shares = count_calls(monkeypatch, scans, "_for_each_thread")
    on_each_team(lambda: dn.LSTM(3, 24, bidirectional=True), noise(24, 5, 3))
    assert {each[0] for each in shares if each} == {2, 3}


def test_a_scan_that_mixes_rows_is_not_shared(monkeypatch):
    def function(x, w):
        return dn.scan(lambda state, step: (new := np.tanh(state[::-1] @ w + step), new), np.zeros((8, 4)), x)[1]

    monkeypatch.setattr(scans, "_LEAST_ELEMENTS", 1)
    with threads(2):
        check(Written(function, [(4, 4)]), noise(8, 3, 4), function)


def test_large_arrays_are_used_in_place_and_never_kept():
    model, (first, second) = dn.Dense(64, 64).initialize(0), noise(2, 300, 64).astype(np.float32)
    results = [model.output(x) for x in (first, second, first[::-1], first.astype(np.float64))]
    for x, found in zip((first, second, first[::-1], first), results, strict=True):
        np.testing.assert_allclose(found, x @ model.parameters["weight"], atol=1e-5)


def test_the_profile_tells_forward_from_backward_within_blocks():
    model = dn.Sequential(dn.Dense(8, 32), dn.GELU(), dn.Dense(32, 32), dn.Tanh())
    x, y = noise(4096, 8), noise(4096, 32)
    history = dn.fit(dn.Cost(model, dn.MSE()), x, y, optimizer=dn.SGD(), batch_size=4096, epochs=1, progress=False)
    assert 0 < history.profile["forward"][0] < history.profile["backward"][0]
