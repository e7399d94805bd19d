"""Runs with L-BFGS, rate factors, an average of the weights and step hooks, to repeat on other ranks or in pieces."""

import contextlib

import numpy as np

import distnet as dn

from .problems import ROWS, arrays_of, fit, noisy_perceptron, perceptron, table


def _figures(model, history):
    return arrays_of(model) | {f"history of {name}": np.nan_to_num(values, nan=-1) for name, values in history.items()}


def full_batch_lbfgs(**settings):
    model, regularizers = perceptron(), {"*.weight": dn.L2(0.01), "2.bias": lambda w: 0.1 * w**4}
    model.freeze("0.bias")
    optimizer = dn.LBFGS(history_size=3)
    settings |= {"batch_size": ROWS, "epochs": 8, "micro_batch_size": 51}
    return _figures(model, fit(model, optimizer=optimizer, regularizers=regularizers, **settings))


def noisy_lbfgs(**settings):
    model = noisy_perceptron()
    return _figures(model, fit(model, optimizer=dn.LBFGS(), batch_size=40, epochs=2, **settings))


class _Meddler:
    def on_step(self, state):
        if state.step == 3:
            state.model.unfreeze()
        if state.step == 5:
            state.optimizer.rate_factors["4.*"] = 2.0
            state.model.parameters["4.bias"] *= 0.5
        state.metrics["step_loss"] = state.metrics["loss"]

    def on_validation(self, state):
        state.model.parameters["0.weight"][0] = 0
        if state.epoch % 2:
            state.metrics["norm"] = np.linalg.norm(state.model.parameters["4.weight"])


def fine_tuning(**settings):
    model = noisy_perceptron()
    model.freeze("0.*")
    optimizer = dn.AdamW(dn.Warmup(0.05, 4), rate_factors={"0.*": 0.3}, average=0.8)
    callbacks = [dn.ReduceOnPlateau("norm", 1, mode="min"), _Meddler()]
    settings |= {"batch_size": 40, "epochs": 4, "validation_data": table(21, seed=1), "callbacks": callbacks}
    return _figures(model, fit(model, optimizer=optimizer, **settings))


RUNS = full_batch_lbfgs, noisy_lbfgs, fine_tuning


def one_step(run, folder, **settings):
    with contextlib.suppress(SystemExit):
        run(checkpoint=folder, time_limit=0, **settings)
        raise AssertionError("the run was already over")
