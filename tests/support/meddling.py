"""Ways in which a callback changes a run. Each builds its objects afresh, as a script does.

A case returns the settings for `train`, and a function that makes its change after a given epoch.
"""

import argparse
import copy
import functools
from dataclasses import dataclass

import numpy as np

import distnet as dn
from support.problems import arrays_of, network

EPOCHS, ROWS = 4, 43
SETTINGS = {"gain": 1.0}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Scaled(dn.Loss):
    """The squared error, times what `factor()` gives."""

    def __init__(self, factor):
        self.factor = factor

    def value(self, estimate, target):
        return self.factor() * (estimate - target) ** 2

    def gradient(self, estimate, target):
        return 2 * self.factor() * (estimate - target)


class Gain(dn.ParametricFunction):
    def __init__(self):
        self._table, self.options = np.ones(5000), {"gains": [1.0]}

    def output(self, x):
        return x * self._table[-1] * np.prod(self.options["gains"])

    def gradients(self, x, output_gradient):
        return self.output(output_gradient), {}


@dataclass(slots=True)
class Noise:
    level: float

    def __call__(self, x, y, random):
        return x + random.normal(0, self.level, x.shape[1:]), y


def new_run(*layers, **settings):
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, 64))  # large enough to be locked where no callback holds it
    model = network(dn.Dense(64, 5), dn.BatchNorm(5), *layers, dn.Tanh(), dn.Dropout(0.1), dn.Dense(5, 2))
    cost = dn.Cost(model, settings.pop("loss", dn.MSE()), settings.pop("regularizers", None))
    defaults = {"cost": cost, "x": x, "y": x[:, :2] + x[:, 2:4], "optimizer": dn.SGD(0.05, 0.5)}
    return defaults | {"validation_data": (x[:9].copy(), x[:9, :2].copy())} | settings


def train(run, **settings):
    history = dn.fit(**run | {"batch_size": 12, "epochs": EPOCHS, "progress": False} | settings)
    return arrays_of(run["cost"].estimator) | {"val_loss": np.array(history["val_loss"][-1])}


def with_callback(name, **settings):
    run, change = CASES[name]()

    def callback(state):
        if state.epoch < EPOCHS:
            change(state.epoch)

    return train(run, callbacks=[callback], **settings)


def between_calls(name, **settings):
    """The same with no callback at all, which is the right result."""
    run, change = CASES[name]()
    for epoch in range(1, EPOCHS):
        train(run, epochs=1, **settings)
        change(epoch)
    return train(run, epochs=1, **settings)


@case
def private_array_and_nested_list_of_a_layer():
    def change(epoch):
        layer._table[-1] *= 0.9
        layer.options["gains"].append(1 + epoch / 10)

    return new_run(layer := Gain()), change


@case
def closure_variable():
    factor = 1.0

    def change(_epoch):
        nonlocal factor
        factor *= 0.5

    return new_run(loss=Scaled(lambda: factor)), change


@case
def global_default_and_namespace():
    SETTINGS["gain"], arguments = 1.0, argparse.Namespace(weight=1.0)

    def factor(extra=[1.0]):  # noqa: B006
        return SETTINGS["gain"] * arguments.weight * extra[0]

    def change(epoch):
        SETTINGS["gain"] *= 0.8
        arguments.weight = np.float64(1 + epoch)
        factor.__defaults__[0][0] = 1 / epoch

    return new_run(loss=Scaled(factor)), change


@case
def class_attribute():
    class Options:
        weight = 1.0

    return new_run(loss=Scaled(lambda: Options.weight)), lambda epoch: setattr(Options, "weight", 0.5 / epoch)


@case
def functions_made_before_the_run():
    loss, stages = Scaled(lambda: 1.0), [lambda: 0.2, functools.partial(lambda a: a, 0.4), lambda: 2.0]
    return new_run(loss=loss), lambda epoch: setattr(loss, "factor", stages[epoch - 1])


@case
def setting_that_becomes_none():
    run = new_run(optimizer=dn.SGD(0.05, clip_norm=0.1))
    return run, lambda _epoch: setattr(run["optimizer"], "clip_norm", None)


@case
def schedule_and_transform():
    schedule, noise = dn.CosineDecay(0.1, 30), Noise(0.0)

    def change(epoch):
        schedule.rate, noise.level = 0.1 / (1 + epoch), 0.3 * epoch

    return new_run(optimizer=dn.SGD(schedule), transform=noise), change


@case
def new_schedule():
    run = new_run()
    return run, lambda epoch: setattr(run["optimizer"], "learning_rate", dn.Warmup(dn.CosineDecay(0.1, 20), 6 + epoch))


@case
def optimizers_state():
    def change(epoch):
        state = optimizer.state
        assert np.any(copy.deepcopy(optimizer).state["0.weight"]["square"])
        if epoch == 1:
            state["0.weight"]["mean"] *= -1
        elif epoch == 2:
            state["4.weight"] = dict.fromkeys(("mean", "square"), np.ones((5, 2)))
        else:
            del state["0.weight"]

    return new_run(optimizer=(optimizer := dn.AdamW(0.01, 0.9, 0.99, 1e-3))), change


@case
def optimizers_state_cleared():
    run = new_run()
    return run, lambda _epoch: run["optimizer"].state.clear()


@case
def data_in_place():
    run = new_run(sample_weight=np.ones(ROWS))
    run["y"] = np.asfortranarray(run["y"])

    def change(epoch):
        run["x"][epoch::5] *= -1
        run["y"][:] = run["y"][::-1].copy()
        run["sample_weight"][:epoch] = 0
        run["validation_data"][1][epoch] = 7

    return run, change


@case
def targets_masked():
    run = new_run()
    y = run["y"] = np.ma.array(run["y"])
    return run, lambda epoch: y.__setitem__(slice(3 * epoch), np.ma.masked)


@case
def momentum_switched_off_and_on():
    run = new_run()
    return run, lambda epoch: setattr(run["optimizer"], "momentum", 0.0 if epoch == 1 else 0.5)


@case
def no_decay():
    optimizer = dn.AdamW(0.02, epsilon=1e-3, weight_decay=0.5)
    return new_run(optimizer=optimizer), lambda _epoch: setattr(optimizer, "no_decay", "0.*")


@case
def regularizer_that_is_added_and_then_changed():
    run, penalty = new_run(), dn.L2(0.5)

    def change(epoch):
        if epoch == 1:
            run["cost"].regularizers |= {"0.weight": [penalty], "4.weight": [dn.MaxNorm(0.5)]}
        penalty.strength *= 2

    return run, change


@case
def astype_and_freezing():
    run = new_run()
    model = run["cost"].estimator

    def change(epoch):
        if epoch == 1:
            model.astype(np.float32).astype(np.float64).freeze("0.*")
        model[3].rate = 0.1 * epoch

    return run, change
