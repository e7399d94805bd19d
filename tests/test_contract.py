"""Traced code gives what NumPy would on the whole batch, or is refused at the user's line. Nothing is frozen."""

import copy
import functools
import math
import pickle
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import scipy.sparse
from support.users_code import WEIGHT, Formula, OpaqueSine, X, Y, train, trained_in_numpy

import distnet as dn
from distnet.compile.program import Program
from distnet.costs.regularizers import as_regularizer

close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)
SHARED = np.random.default_rng(0)
SETTINGS = {"scale": 1.0}


def with_a_caught_refusal(x, w):
    try:
        scale = float(x.mean())
    except TypeError:
        scale = 1.0
    return x * w * scale


def of_a_million_turns(x, w):
    for _ in range(10**6):
        x = x * w
    return x


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, w: x * w if x.sum() > 0 else x, "np.where"),
        (lambda x, w: (x * w)[x > 0], "np.where"),
        (lambda x, w: x * math.exp(w[0]), "NumPy's functions"),
        (lambda x, w: np.vectorize(math.sin)(x * w), "own output and gradients"),
        (lambda x, w: x * np.linalg.eigvals(np.diag(w)), "own output and gradients"),
        (lambda x, w: x * w @ scipy.sparse.eye_array(3), "toarray"),
        (lambda x, w: x * w * np.random.normal(), "dn.context"),
        (lambda x, w: x * w * (random.random() < 0.999), "dn.context"),
        (lambda x, w: x * w * np.random.default_rng().normal(), "dn.context"),
        (lambda x, w: x * w * np.random.default_rng(0).normal() * (SHARED.random() < 0.999), "dn.context"),
        (lambda x, w: x * w * time.perf_counter(), "frozen"),
        (lambda x, w: dn.Dense(3, 3)(x * w), "__init__"),
        (lambda x, w: x * w.__iadd__(1), "buffers"),
        (lambda x, w: dn.derivative(x**2, x.__iadd__(w)), "afterwards"),
        (with_a_caught_refusal, "keep it an array"),
        (of_a_million_turns, "dn.scan"),
    ],
)
def test_a_refusal_names_the_line_and_the_fix(function, advice):
    with pytest.raises(dn.TraceError, match=r"test_contract\.py, line \d+") as refused:
        train(model := Formula(function))
    assert advice in str(refused.value)
    np.testing.assert_array_equal(model.parameters["weight"], WEIGHT)


class Counting(dn.ParametricFunction):
    def __init__(self, scale):
        self.parameters, self.calls, self.scale = {"weight": WEIGHT.copy()}, 0, scale

    def compute(self, x):
        self.calls += 1
        return x * self.parameters["weight"] * self.scale(self.calls)


@pytest.mark.parametrize("scale", [float, lambda n: 1.0 if n > 500 else 0.5, lambda n: 1.0 if n % 100 else 0.5])
def test_a_count_of_calls_that_matters_is_refused(scale):
    with pytest.raises(dn.TraceError, match=r"dn\.context"):
        train(Counting(scale))


def test_a_count_of_calls_that_does_not_matter_is_left_alone():
    train(model := Counting(lambda _: 1.0))
    close(model.parameters["weight"], trained_in_numpy(np.multiply))
    assert 0 < model.calls < 5


def with_a_cache(x, w, cache={}):  # noqa: B006
    if not cache:
        cache["scales"] = np.random.default_rng(0).normal(size=3)
    return x * w * cache["scales"]


def through_many_views(x, w):
    view = x = x * w
    for _ in range(1501):
        view = view[::-1]
    x += 1
    return view


TEACHER = dn.Sequential(dn.Dense(3, 3), dn.BatchNorm(3), dn.Dropout(0.5)).astype(np.float64).initialize(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * w * np.random.default_rng(seed=0).normal(size=3),
        lambda x, w: x * w * np.random.Generator(np.random.PCG64(1)).normal(size=3),
        lambda x, w: x * w * random.Random(1).random(),
        with_a_cache,
        through_many_views,
        lambda x, w: w * TEACHER.output(x),
        lambda x, w: w * TEACHER.layers[1](x),
        lambda x, w: np.where(x > 0, np.log(x) * w, np.nanmean(np.sqrt(x + 1) * w)),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_is_the_same_each_time_is_not_refused(function):
    train(model := Formula(function))
    close(model.parameters["weight"], trained_in_numpy(function))


@pytest.mark.parametrize("source", ["closure", "global", "attribute", "array"])
def test_each_call_sees_outside_values_as_they_are_and_compiles_nothing(source, monkeypatch):
    scale, holder, array = 1.0, types.SimpleNamespace(scale=1.0), np.ones(3)
    reads = {"closure": lambda: scale, "global": lambda: SETTINGS["scale"], "attribute": lambda: holder.scale}
    read = reads.get(source, lambda: array)
    cost = dn.Cost(model := Formula(lambda x, w: x * w * read()), dn.MSE())
    trainer = dn.Trainer(cost, dn.SGD(1e-30))
    for scale in (0.7, 0.3, 1.0):
        holder.scale = array[...] = scale
        monkeypatch.setitem(SETTINGS, "scale", scale)
        close([model.output(X), dn.predict(model, X)], [output := X * WEIGHT * scale] * 2)
        close([cost.value(X, Y), dn.evaluate(cost, X, Y)["loss"], trainer.step(X, Y)], np.mean((output - Y) ** 2))
        close(cost.gradients(X, Y)["weight"], 2 * scale * ((output - Y) * X).sum(0) / X.size)
        monkeypatch.setattr(Program, "__init__", None)


def test_the_step_after_a_callback_sees_what_it_changed():
    scales = {"output": 0.0, "penalty": 0.0}
    model = Formula(lambda x, w: x * scales["output"] + 0 * w)
    cost = dn.Cost(model, dn.MSE(), {"weight": lambda weight: scales["penalty"] * weight**2})
    history = train(cost, callbacks=[lambda _: scales.update(output=2.0, penalty=1.0)])
    close(history["loss"], [np.mean(Y**2), np.mean((2 * X - Y) ** 2)])
    close(model.parameters["weight"], 0.8 * WEIGHT)


def test_a_regularizer_is_refused_what_it_cannot_follow():
    alias = (model := Formula(np.multiply)).parameters["weight"]
    for penalty, advice in (
        (lambda weight: weight * dn.context().step, "objective"),
        (lambda weight: weight * model.parameters["weight"], "dn.Objective"),
        (lambda weight: weight * alias, "frozen"),
    ):
        with pytest.raises(dn.TraceError, match=advice):
            as_regularizer(penalty, model).gradient(alias)


def test_output_is_in_inference_mode_also_inside_an_objective():
    cost = dn.Objective(TEACHER, lambda model, x: model.output(x) ** 2)
    close(cost.value(X, training=True), np.mean(TEACHER.output(X) ** 2))


def test_the_derivative_by_a_slice_counts_the_use_of_the_whole_array():
    def by_time(x, w):
        time = x[:, 1:2]
        return dn.derivative(time * np.sin(x @ w)[:, None], time), dn.derivative((x * w) ** 2, x[:, 0])

    found = Formula(by_time).output(X)
    close(found[0][:, 0], np.sin(X @ WEIGHT) + X[:, 1] * WEIGHT[1] * np.cos(X @ WEIGHT))
    close(found[1], 2 * X[:, 0] * WEIGHT[0] ** 2)


def overflowing(x, w):
    scaled = x * w
    logarithm = np.log(scaled)
    return logarithm + 1


def with_a_steep_root(x, w):
    root = np.sqrt(w - WEIGHT)
    return x + root


def in_a_scan(x, w):
    def step(state, item):
        return state + np.sqrt(item), state

    return dn.scan(step, 0 * x[:, 0], x * w)[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (overflowing, r"NaN first appears at .*: logarithm = np\.log"),
        (with_a_steep_root, r"first appears in the gradient of .*: root = np\.sqrt"),
        (in_a_scan, r"NaN first appears at .*: return state \+ np\.sqrt"),
    ],
)
def test_the_line_that_first_made_a_nan_is_named(function, message):
    with pytest.raises(dn.NonFiniteError, match=message):
        train(Formula(function))


class Keeping(dn.ParametricFunction):
    def compute(self, x):
        self.last = np.tanh(x)
        return self.last


def squared_error(estimate, target):
    return (estimate - target) ** 2


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda cost: pickle.loads(pickle.dumps(cost))])
def test_a_cost_that_has_run_can_be_copied(copied):
    model = dn.Sequential(Formula(np.multiply), Keeping(), OpaqueSine())
    train(cost := dn.Cost(model, squared_error, {"0.weight": np.square}))
    other, before = copied(cost), cost.value(X, Y)
    assert other.value(X, Y) == before
    train(other)
    assert other.value(X, Y) != before == cost.value(X, Y)


def test_threads_that_share_a_model_never_see_each_others_work():
    model, wrong, interval = Formula(np.multiply), [], sys.getswitchinterval()

    def work(differentiates):
        for rows in range(1, 25):
            x = np.ones((rows, 3))
            found = model.gradients(x, x)[0] if differentiates else model.output(x)
            wrong.extend(found[found != WEIGHT])

    threads = [threading.Thread(target=work, args=(number % 2,)) for number in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for action in (threading.Thread.start, threading.Thread.join):
            [*map(action, threads)]
    finally:
        sys.setswitchinterval(interval)
    assert not wrong
    np.testing.assert_array_equal(model.parameters["weight"], WEIGHT)


def test_summary_and_check_gradients_take_users_layers():
    pairs = Formula(lambda x, w: x.reshape(-1, 2, 3)[:, ::-1].reshape(-1, 3) * w)
    model = dn.Sequential(OpaqueSine(), pairs)
    assert [line.split()[1:] for line in dn.summary(model, 3).splitlines()[1:3]] == [
        ["OpaqueSine", "(batch,", "3)", "3"],
        ["Formula", "(batch,", "3)", "3"],
    ]
    assert dn.check_gradients(dn.Cost(model, dn.MSE()), X, Y)
    assert not dn.check_gradients(dn.Cost(Formula(lambda x, w: x * w * dn.stop_gradient(w)), dn.MSE()), X, Y)
