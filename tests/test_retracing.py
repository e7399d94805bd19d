"""Traces and recorded steps are used again, but only while all that they follow from stays the same."""

import copy
import functools
import gc
import math
import sys
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from support.users_code import WEIGHT, Formula, X, Y, train

import distnet as dn
from distnet.core.running import Runner
from distnet.training.replica import passes

RATE = 1.0
config = types.ModuleType("config")


def by_global(x, w):
    return x * w * RATE


class Options:
    scale = 1.0

    def __init__(self):
        self.table, self.array = {"deep": [1.0]}, np.ones(3)

    @property
    def product(self):
        return self.scale * self.table["deep"][0] * self.array


class Scaled(Formula):
    def __init__(self):
        super().__init__(None)
        self.options = Options()

    def compute(self, x):
        return x * self.parameters["weight"] * self.options.product


class Derived(Scaled):
    def compute(self, x):
        return super().compute(x) * math.sqrt(1)


def closure():
    factor = 1.0

    def change(_patch):
        nonlocal factor
        factor = 2.0

    return Formula(lambda x, w: x * w * factor), change


def default():
    model = Formula(lambda x, w, factor=1.0: x * w * factor)
    return model, lambda patch: patch.setattr(model.function, "__defaults__", (2.0,))


def in_partial():
    factor = np.ones(1)
    return Formula(functools.partial(lambda a, x, w: a * x * w, factor)), lambda _: factor.fill(2)


def other_models_weight():
    other = dn.Dense(1, 1)
    (weight := other.parameters["weight"]).fill(1)
    return Formula(lambda x, w: x * w * float(weight.sum())), lambda _: weight.fill(2)


def of_module():
    config.factor = 1.0
    return Formula(lambda x, w: x * w * config.factor), lambda patch: patch.setattr(config, "factor", 2.0)


def of_options(change):
    return lambda: (model := Derived(), lambda patch: change(patch, model.options))


# Each gives a model of `x * WEIGHT`, and a function that doubles it.
CHANGES = {
    "global": lambda: (Formula(by_global), lambda patch: patch.setattr(sys.modules[__name__], "RATE", 2.0)),
    "closure": closure,
    "default": default,
    "partial": in_partial,
    "another model's weight": other_models_weight,
    "module": of_module,
    "class attribute": of_options(lambda patch, _: patch.setattr(Options, "scale", 2.0)),
    "new attribute": of_options(lambda _, options: setattr(options, "scale", 2.0)),
    "list in a dict": of_options(lambda _, options: options.table["deep"].__setitem__(0, 2.0)),
    "array": of_options(lambda _, options: options.array.fill(2)),
    "method": of_options(lambda patch, _: patch.setattr(Options, "product", 2.0)),
}


def traces_of(call):
    with mock.patch.object(Runner, "_traced_anew", autospec=True, side_effect=Runner._traced_anew) as traced:
        call()
    return traced.call_count


@pytest.mark.parametrize("case", CHANGES.values(), ids=CHANGES)
def test_code_is_traced_again_when_and_only_when_something_changed(case, monkeypatch):
    model, change = case()
    for _ in range(3):
        np.testing.assert_allclose(model.output(X), X * WEIGHT)
    assert traces_of(lambda: model.output(X)) == 0
    change(monkeypatch)
    np.testing.assert_allclose(model.output(X), 2 * X * WEIGHT)


def imports(x, w):
    from os import environ

    return x * len(environ)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * (time.time() > 0),
        lambda x, w: x * len(sys.path_importer_cache),
        lambda x, w: x * getattr(Options, "scale"),  # noqa: B009
        lambda x, w: x * Options().scale,
        lambda x, w: x * np.random.default_rng(0).random(),
        lambda x, w: print(end="") or x,
        imports,
    ],
)
def test_code_that_may_read_anything_else_is_always_traced(function):
    model = Formula(function)
    assert traces_of(lambda: [model.output(X) for _ in range(5)]) == 5


def test_options_of_a_call_are_never_stale():
    class Optional(dn.ParametricFunction):
        def compute(self, x, factor=1.0):
            return x * factor

    model = Optional()
    for factor in (1, 1, 1, 2):
        np.testing.assert_allclose(model(X, factor=float(factor)), factor * X, rtol=1e-6)


def test_a_repeated_call_sees_new_weights_and_arrays_that_replace_them():
    model, x = dn.Dense(1, 1), np.ones((1, 1), np.float32)
    for value in (1, 1, 2):
        model.parameters["weight"].fill(value)
        assert model.output(x) == value
    model.own_parameters["weight"] = replacement = model.parameters["weight"].copy()
    assert (first := model.output(x)) == 2
    replacement.fill(3)
    assert (model.output(x), first) == (3, 2)


def network():
    return dn.Sequential(dn.Dense(3, 5), dn.Dropout(0.3), dn.Tanh(), dn.Dense(5, 3)).astype(np.float64).initialize(0)


def test_another_run_of_a_cost_records_nothing_and_gives_what_a_new_cost_would():
    cost = dn.Cost(network(), dn.MSE())
    train(cost)
    for settings in ({"seed": 1}, {"x": Y, "y": X, "optimizer": dn.Adam()}):
        cost.estimator.parameters["0.weight"] *= 2
        fresh = dn.Cost(copy.deepcopy(cost.estimator), dn.MSE())
        with mock.patch.object(passes, "Program", wraps=passes.Program) as recorded:
            found = train(cost, **copy.deepcopy(settings))
        assert not recorded.called
        with mock.patch("distnet.training.replica.spare._spare", []):
            assert found["loss"] == train(fresh, **settings)["loss"]


@pytest.mark.parametrize(
    "change",
    [
        lambda cost: cost.estimator.freeze("0.*"),
        lambda cost: cost.estimator.astype(np.float32),
        lambda cost: setattr(cost.estimator[1], "rate", 0.6),
        lambda cost: setattr(cost, "loss", dn.MAE()),
    ],
)
def test_another_run_follows_changes_to_the_cost(change):
    train(cost := dn.Cost(network(), dn.MSE()))
    change(cost)
    fresh = dn.Cost(copy.deepcopy(cost.estimator), cost.loss)
    assert train(cost)["loss"] == train(fresh)["loss"]


def test_what_a_run_keeps_holds_neither_its_data_nor_its_cost():
    cost, x = dn.Cost(network(), dn.MSE()), X.copy()
    train(cost, x)
    data, weight = weakref.ref(x), weakref.ref(cost.estimator.parameters["0.weight"])
    del x
    gc.collect()
    assert data() is None
    del cost
    gc.collect()
    assert weight() is None
