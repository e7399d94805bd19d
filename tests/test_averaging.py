"""The average of the weights, and the settings for single parameters."""

import numpy as np
import pytest
from support.problems import arrays_of, assert_close, assert_identical, fit, perceptron, table

import distnet as dn

VALIDATION = table(21, seed=1)


class Recorder:
    def __init__(self):
        self.weights = []

    def on_step(self, state):
        self.weights.append(arrays_of(state.model))


def average_of(weights, decay):
    average = weights[0]
    for step in weights[1:]:
        average = {name: decay * average[name] + (1 - decay) * step[name] for name in step}
    return average


def loss_with(weights):
    model = perceptron()
    for name, array in weights.items():
        model.parameters[name][...] = array
    return dn.evaluate(dn.Cost(model, dn.CrossEntropy()), *VALIDATION)["loss"]


@pytest.mark.parametrize("kind", [dn.SGD, dn.Adam, dn.LAMB])
def test_the_average_is_validated_saved_and_left_in_the_model_and_changes_no_step(kind, tmp_path):
    plain = fit(perceptron(), optimizer=kind(0.05), callbacks=(recorder := Recorder()))
    settings = {
        "validation_data": VALIDATION,
        "callbacks": dn.SaveBest(tmp_path / "best"),
        "checkpoint": tmp_path / "run",
    }
    history = fit(model := perceptron(), optimizer=kind(0.05, average=0.9), **settings)
    averages = [average_of(recorder.weights[:steps], 0.9) for steps in (7, 14)]
    assert history["loss"] == plain["loss"]
    np.testing.assert_allclose(history["val_loss"], list(map(loss_with, averages)), rtol=1e-12)
    assert_close(arrays_of(model), averages[1])
    assert_close(arrays_of(dn.load(tmp_path / "run")), averages[1])
    assert_close(arrays_of(dn.load(tmp_path / "best")), averages[np.argmin(history["val_loss"])])


def test_a_later_call_goes_on_from_the_trained_weights():
    fit(once := perceptron(), optimizer=dn.Adam(0.05, average=0.9), epochs=3)
    model, optimizer = perceptron(), dn.Adam(0.05, average=0.9)
    for _ in range(3):
        fit(model, optimizer=optimizer, epochs=1)
    assert_identical(arrays_of(model), arrays_of(once))


def test_a_value_that_is_set_in_the_average_is_set_in_the_trained_weights_too():
    def prune(state):
        state.model.parameters["0.weight"][0] = 7

    recorder, optimizer = Recorder(), dn.SGD(0.05, rate_factors={"0.weight": 0}, average=0.9)
    fit(model := perceptron(), optimizer=optimizer, callbacks=[prune, recorder], max_steps=8)
    assert (recorder.weights[7]["0.weight"][0] == 7).all()
    assert (optimizer.state["0.weight"]["average"][0] == 7).all()
    assert_close(arrays_of(model[2]), {k[2:]: v for k, v in average_of(recorder.weights, 0.9).items() if k[0] == "2"})


def test_an_average_that_is_begun_late_starts_from_the_weights_of_then():
    recorder = Recorder()
    begin = lambda state: setattr(state.optimizer, "average", 0.5)  # noqa: E731
    fit(model := perceptron(), callbacks=[recorder, begin])
    assert_close(arrays_of(model), average_of(recorder.weights[6:], 0.5))


def test_a_trainer_shows_the_average_on_request_and_leaves_it():
    model, weights = perceptron(), []
    with dn.Trainer(dn.Cost(model, dn.CrossEntropy()), dn.Adam(0.05, average=0.6)) as trainer:
        for _ in range(4):
            trainer.step(*table())
            weights.append(arrays_of(model))
            with trainer.averaged():
                assert_close(arrays_of(model), average_of(weights, 0.6))
            assert_identical(arrays_of(model), weights[-1])
    assert_close(arrays_of(model), average_of(weights, 0.6))


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="average must be a finite number at least 0 and below 1"):
        dn.Adam(average=1)
    with pytest.raises(TypeError, match="rate_factors must map names"):
        dn.Adam(rate_factors=0.1)
    with pytest.raises(ValueError, match=r"rate_factors: 'head\.\*' matches no parameter"):
        fit(perceptron(), optimizer=dn.Adam(rate_factors={"head.*": 2}))
    fit(perceptron(), optimizer=dn.Adam(rate_factors={"0.*": 2}), checkpoint=tmp_path)
    with pytest.raises(dn.MismatchError, match="rate_factors"):
        fit(perceptron(), optimizer=dn.Adam(rate_factors={"0.*": 3}), checkpoint=tmp_path)
