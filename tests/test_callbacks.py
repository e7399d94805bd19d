"""The validation callback, hooks, and the built-in callbacks."""

import numpy as np
import pytest

import distnet as dn

random = np.random.default_rng(0)
X, Y = random.standard_normal((20, 3)), random.standard_normal((20, 1))


class Script:
    """Gives `val_score` the values listed, one for each epoch, and notes the model's output at each."""

    def __init__(self, *scores):
        self.model, self.optimizer = dn.Sequential(dn.Dense(3, 1), dn.BatchNorm(1)).initialize(0), dn.SGD(0.1)
        self.scores, self.outputs = scores, []

    def score(self, prediction, target):
        return self.scores[len(self.outputs)] if self.scores else 0

    def on_validation(self, state):
        self.outputs.append(state.model.output(X))

    def fit(self, *callbacks, **options):
        settings = {"batch_size": 7, "epochs": len(self.scores), "validation_data": (X, Y), "metrics": self.score}
        cost, callbacks = dn.Cost(self.model, dn.MSE()), [self, *callbacks]
        return dn.fit(cost, X, Y, optimizer=self.optimizer, callbacks=callbacks, progress=False, **settings | options)

    def epoch_of(self, model):
        return 1 + [np.array_equal(output, model.output(X)) for output in self.outputs].index(True)


def test_the_callback_sees_the_state_after_each_epoch_and_stops_the_run():
    script = Script()

    def callback(state):
        state.memory["calls"] = state.memory.get("calls", 0) + 1
        assert (state.epoch, state.step) == (state.memory["calls"], 3 * state.memory["calls"])
        assert (state.model, state.optimizer) == (script.model, script.optimizer)
        assert state.metrics == {name: values[state.epoch - 1] for name, values in state.history.items()}
        assert state.metrics["val_loss"] == dn.evaluate(dn.Cost(state.model, dn.MSE()), X, Y)["loss"]
        assert np.array_equal(dn.predict(state.model, X), script.outputs[-1])
        return np.bool_(state.epoch == 4)

    assert len(script.fit(epochs=None, validation_callback=callback)["val_loss"]) == 4
    assert script.epoch_of(script.model) == 4


def test_hooks_run_in_order_and_all_run_when_one_stops():
    calls = []

    class Note(dn.Callback):
        def __init__(self, name):
            self.name = name

        def on_start(self, state):
            calls.append(f"start {self.name}")

        def on_validation(self, state):
            calls.append(self.name)
            return self.name == "a"

        def on_end(self, state):
            calls.append(f"end {self.name}")

    Script().fit(Note("a"), Note("b"), epochs=5, validation_callback=lambda state: calls.append("function"))
    assert calls == ["start a", "start b", "a", "b", "function", "end a", "end b"]


@pytest.mark.parametrize(
    "change",
    [
        lambda script: setattr(script.optimizer, "learning_rate", 0.01),
        lambda script: setattr(script.optimizer, "momentum", 0.5),
        lambda script: setattr(script.optimizer, "clip_norm", 0.01),
        lambda script: setattr(script.model[1], "momentum", 0.9),
        lambda script: script.model.initialize(5),
        lambda script: script.model.freeze("0.*"),
    ],
)
def test_a_change_in_a_callback_is_a_change_between_two_calls(change):
    inside, between, plain = Script(), Script(), Script()
    inside.fit(lambda state: state.epoch == 1 and change(inside) and False, epochs=2)
    between.fit(epochs=1)
    change(between)
    between.fit(epochs=1)
    plain.fit(epochs=2)
    assert np.array_equal(inside.model.output(X), between.model.output(X))
    assert not np.array_equal(inside.model.output(X), plain.model.output(X))


def test_a_callback_that_raises_loses_no_training():
    script = Script()
    with pytest.raises(ZeroDivisionError):
        script.fit(lambda state: 0 / (state.epoch - 2) > 1, epochs=5)
    assert script.epoch_of(script.model) == 2


@pytest.mark.parametrize(
    ("scores", "options", "last", "kept"),
    [
        ((5, 3, 4, 2, 2, 6, 1), {}, 6, 4),
        ((5, 3, 4), {}, 3, 2),  # the epoch limit ends it
        ((5, 3, 4, 4, 1), {"restore_best_weights": False}, 4, 4),
        ((5, 4.9, 4.8, 1), {"min_delta": 0.5}, 3, 1),
        ((1, 3, 2, 2, 9), {"mode": "max"}, 4, 2),
        ((np.nan, 3, np.nan, np.nan, 1), {}, 4, 2),
        ((5, 4, 4, 1), {"patience": 0}, 3, 2),
    ],
)
def test_early_stopping_restores_the_best_weights_and_statistics(scores, options, last, kept):
    script = Script(*scores)
    history = script.fit(dn.EarlyStopping("val_score", **{"patience": 2, "mode": "min"} | options))
    assert (len(history["loss"]), script.epoch_of(script.model)) == (last, kept)


@pytest.mark.parametrize("calls", [1, 8])
def test_reduce_on_plateau_and_save_best_over_one_call_or_many(calls, tmp_path):
    script = Script(5, 5, 5, 4, 6, 6, 6, 6)
    callbacks = [
        dn.ReduceOnPlateau("val_score", 2, factor=0.5, min_rate=0.02, mode="min"),
        dn.SaveBest(tmp_path / "best.safetensors", "val_score", mode="min"),
    ]
    rates = [rate for _ in range(calls) for rate in script.fit(*callbacks, epochs=8 // calls)["learning_rate"]]
    assert [*rates, script.optimizer.learning_rate] == [0.1] * 3 + [0.05] * 3 + [0.025] * 2 + [0.02]
    assert script.epoch_of(dn.load(tmp_path / "best.safetensors")) == 4
    another = Script(9, 8, 9)
    another.fit(*callbacks)
    assert another.epoch_of(dn.load(tmp_path / "best.safetensors")) == 2


def test_losses_fall_and_scores_rise_and_an_unknown_figure_needs_a_mode():
    assert [dn.EarlyStopping(name).mode for name in ("loss", "val_rmse", "val_top_5_accuracy", "val_r2")] == [
        *["min"] * 2,
        *["max"] * 2,
    ]
    with pytest.raises(ValueError, match="whether val_score should fall or rise"):
        Script(1).fit(dn.EarlyStopping("val_score"))
    with pytest.raises(TypeError, match="monitor must be the name of a figure"):
        dn.EarlyStopping(5)
    with pytest.raises(ValueError, match="factor must be"):
        dn.ReduceOnPlateau(factor=1)
