"""`on_step`, figures that callbacks give, and one history of several calls."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from support.problems import BATCH, ROWS, arrays_of, assert_identical, fit, perceptron, table

import distnet as dn


def test_on_step_sees_each_steps_loss_and_may_end_the_run():
    seen = []

    def on_step(state):
        seen.append((state.step, state.metrics["loss"]))
        return state.step == 9

    history = fit(model := perceptron(), epochs=None, shuffle=False, callbacks=SimpleNamespace(on_step=on_step))
    twin, (x, y) = perceptron(), table()
    trainer = dn.Trainer(dn.Cost(twin, dn.CrossEntropy()), dn.Adam(0.01))
    losses = [trainer.step(x[at : at + BATCH], y[at : at + BATCH]) for at in [*range(0, ROWS, BATCH), 0, BATCH]]
    assert seen == list(enumerate(losses, 1))
    assert [row["step"] for row in history.validations] == [7, 9]
    assert history["loss"][1] == pytest.approx(np.mean(losses[7:]))
    assert_identical(arrays_of(model), arrays_of(twin))


def test_on_step_is_refused_with_local_sgd():
    with pytest.raises(ValueError, match="on_step needs one model"):
        fit(perceptron(), sync_every=2, callbacks=SimpleNamespace(on_step=print))


def test_a_callbacks_figure_is_monitored_recorded_and_logged_whatever_the_order(tmp_path):
    errors, weights = {1: 5.0, 3: 2.0, 5: 3.0, 7: 4.0}, {}

    def measure(state):
        weights[state.epoch] = arrays_of(state.model)
        if state.epoch in errors:
            state.metrics["error"] = np.float32(errors[state.epoch])

    callbacks = [dn.JSONLines(tmp_path / "log"), dn.EarlyStopping("error", 2), dn.SaveBest(tmp_path / "best", "error")]
    callbacks.append(dn.ReduceOnPlateau("error", 1, factor=0.5))
    history = fit(model := perceptron(), epochs=20, callbacks=callbacks, validation_callback=measure)
    np.testing.assert_array_equal(history["error"], [errors.get(epoch, math.nan) for epoch in range(1, 8)])
    assert history["learning_rate"] == [0.01] * 5 + [0.005] * 2
    assert list(map(json.loads, (tmp_path / "log").read_text().splitlines())) == history.validations
    assert history.validations[2]["error"] == 2
    assert_identical(arrays_of(model), weights[3])
    assert_identical(arrays_of(dn.load(tmp_path / "best")), weights[3])


def test_a_figure_from_on_step_goes_with_the_next_validation():
    hook = SimpleNamespace(on_step=lambda state: state.metrics.update(last=state.step))
    assert fit(perceptron(), callbacks=hook)["last"] == [7, 14]


def test_unfit_figures_are_refused():
    with pytest.raises(ValueError, match="monitors 'eror', but this run's figures are loss, learning_rate, error"):
        fit(perceptron(), callbacks=[dn.EarlyStopping("eror", mode="min"), lambda state: state.metrics.update(error=1)])
    with pytest.raises(TypeError, match=r"state.metrics\['note'\] must be a number"):
        fit(perceptron(), callbacks=lambda state: state.metrics.update(note="fine"))


def test_histories_of_one_optimizer_add_up_to_that_of_one_call():
    model, optimizer = perceptron(), dn.Adam(0.01)
    joined = sum((fit(model, optimizer=optimizer, epochs=count) for count in (1, 2, 1)), dn.History())
    whole = fit(perceptron(), epochs=4)
    assert (joined, joined.validations, joined.epochs) == (whole, whole.validations, whole.epochs)


def test_histories_of_two_optimizers_count_on(tmp_path):
    history = fit(model := perceptron(), validation_data=table(21))
    history += fit(model, optimizer=dn.LBFGS(), batch_size=ROWS, callbacks=lambda state: state.metrics.update(error=1))
    assert [(row["epoch"], row["step"]) for row in history.validations] == [(1, 7), (2, 14), (3, 15), (4, 16)]
    frame = history.to_frame()
    assert list(frame.index[frame["val_loss"].isna()]) == list(frame.index[frame["error"] == 1]) == [3, 4]
    assert "error" in [axes.get_title() for axes in history.plot(tmp_path / "both.png").axes]


def test_one_process_takes_every_member_of_an_ensemble():
    group = dn.world().split(3)
    losses = group.gather([fit(perceptron(member), comm=group)["loss"] for member in group.members])
    assert losses == [fit(perceptron(member))["loss"] for member in range(3)]


def test_a_term_of_an_objective_should_fall_and_shares_a_panel_with_its_validation(tmp_path):
    cost, (x, y) = dn.Objective(perceptron(), lambda model, x, y: {"size": model(x) ** 2}), table()
    settings = {"validation_data": (x, y), "callbacks": dn.EarlyStopping("val_size", 1), "progress": False}
    history = dn.fit(cost, x, y, optimizer=dn.SGD(0.01), batch_size=ROWS, epochs=4, **settings)
    assert len(history["val_size"]) == 4
    assert {axes.get_title(): len(axes.lines) for axes in history.plot(tmp_path / "terms.png").axes}["size"] == 2
    assert dn.EarlyStopping("val_accuracy_1").mode == "max"
