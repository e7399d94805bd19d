"""However a run ends, its work is kept; and what would have no effect is refused."""

import signal

import numpy as np
import pytest
from support.meddling import new_run, train
from support.problems import arrays_of, assert_identical, network

import distnet as dn


def arrays(run):
    return arrays_of(run["cost"].estimator)


@pytest.mark.parametrize("has_checkpoint", [False, True])
@pytest.mark.parametrize("ending", ["divergence", "signal", "exception"])
def test_early_stopping_restores_and_the_error_has_the_history(ending, has_checkpoint, tmp_path, monkeypatch):
    def disturb(x, y, _random):
        if run["optimizer"].step == 9:
            signal.raise_signal(signal.SIGINT) if ending == "signal" else x.fill(np.nan)
            if ending == "exception":
                raise KeyboardInterrupt
        return x, y

    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    run = new_run(transform=disturb, checkpoint=tmp_path if has_checkpoint else None)
    with pytest.raises(dn.NonFiniteError if ending == "divergence" else KeyboardInterrupt) as caught:
        train(run, callbacks=[dn.EarlyStopping(min_delta=99)])
    first = train(best := new_run(), epochs=1)
    assert_identical(arrays(run), arrays(best))
    assert (len(history := caught.value.history["val_loss"]), history[0]) == (2, first["val_loss"])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("micro_batch_size", [None, 5])
def test_a_refused_step_leaves_the_running_statistics(micro_batch_size):
    failed, stopped = (new_run(shuffle=False, micro_batch_size=micro_batch_size) for _ in range(2))
    failed["y"][35] = 1e300
    with pytest.raises(dn.NonFiniteError, match="step 3"):
        train(failed)
    train(stopped, max_steps=2)
    assert_identical(arrays(failed), arrays(stopped))


def test_a_regularizer_that_fails_leaves_all_weights_and_state():
    class Failing(dn.Regularizer):
        def project(self, weights):
            weights *= np.nan if failed["optimizer"].step == 2 else 1

    failed, stopped = new_run(regularizers={"4.weight": Failing()}), new_run()
    with pytest.raises(dn.NonFiniteError, match=r"step 3 was not taken.*'4\.weight'"):
        train(failed)
    train(stopped, max_steps=2)
    assert_identical(arrays(failed), arrays(stopped))
    assert_identical(
        *({name: own["velocity"] for name, own in run["optimizer"].state.items()} for run in (failed, stopped))
    )


@pytest.mark.parametrize("monitor", ["val_loss", "loss"])
def test_save_best_replaces_an_earlier_stages_model_only_with_a_better_one(monitor, tmp_path, monkeypatch):
    def stage(run, **settings):
        run["validation_data"] = run["x"], run["y"]
        train(run, callbacks=[dn.SaveBest("~/best.safetensors", monitor)], **settings)
        return dn.evaluate(dn.Cost(dn.load(tmp_path / "best.safetensors"), dn.MSE()), run["x"], run["y"])["loss"]

    monkeypatch.setenv("HOME", str(tmp_path))
    first = stage(run := new_run())
    assert stage(new_run(optimizer=dn.SGD(1e-6))) == first
    assert stage(new_run(optimizer=dn.SGD(1e-6), cost=dn.Cost(network(dn.Dense(64, 2)), dn.MSE()))) == first
    assert stage(run | {"optimizer": dn.SGD(0.1)}, epochs=30) < first


def test_logs_expand_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    train(new_run(), callbacks=[dn.JSONLines("~/log.jsonl")])
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 4


def test_a_model_with_nothing_to_train_is_refused_but_may_be_frozen_at_the_end():
    class Freeze(dn.Callback):
        def on_end(self, state):
            state.model.freeze()

    train(run := new_run(), callbacks=[Freeze()])
    with pytest.raises(ValueError, match="parameters are frozen"):
        train(run)
    with pytest.raises(ValueError, match="parameters are frozen"):
        dn.Trainer(run["cost"], dn.SGD()).step(run["x"], run["y"])


@pytest.mark.parametrize("name", ["on_epoch_end", "on_train_begin", "on_valdiation", "after_epoch", "epoch_end"])
@pytest.mark.parametrize("others", [{}, {"on_start": lambda self, state: None}])
def test_a_hook_under_another_name_is_refused(name, others):
    with pytest.raises(TypeError, match=f"has {name}, which nothing would call"):
        train(new_run(), callbacks=[type("Log", (dn.Callback,), {name: lambda self, state: None} | others)()])


def test_a_hook_may_call_helpers_of_any_name_and_a_callback_may_be_callable():
    calls = []

    class Both(dn.Callback):
        def __call__(self, state):
            self.on_plateau(state.epoch)

        def on_plateau(self, epoch):
            calls.append(epoch)

    train(new_run(), callbacks=[Both()])
    assert calls == [1, 2, 3, 4]


@pytest.mark.parametrize("result", [0, 5, 0.1, "stop", [], np.array([True])], ids=repr)
def test_a_callback_returns_a_boolean_or_nothing(result):
    with pytest.raises(TypeError, match="return True to stop"):
        train(new_run(), callbacks=[lambda state: result])


def rates(optimizer, steps):
    return [optimizer.learning_rate for optimizer.step in steps]


def test_a_number_ends_a_warm_up_and_a_multiple_scales_it():
    set_, halved = (dn.SGD(dn.Warmup(dn.StepDecay(0.1, 100), 100)) for _ in range(2))
    set_.step = halved.step = 9
    set_.learning_rate = 0.02
    halved.learning_rate *= 0.5
    assert rates(set_, (9, 50, 150, 200)) == pytest.approx([0.02, 0.02, 0.02, 0.002])
    assert rates(halved, (9, 49, 150, 200)) == pytest.approx([0.005, 0.025, 0.05, 0.005])


def test_a_plateau_in_a_warm_up_scales_all_of_it():
    run = new_run(optimizer=dn.SGD(dn.Warmup(0.1, 100)))
    train(run, callbacks=[dn.ReduceOnPlateau(patience=3, factor=0.5, min_delta=99)])
    assert rates(run["optimizer"], (49, 200)) == pytest.approx([0.025, 0.05])


@pytest.mark.parametrize("final", [0, 1e-3])
def test_a_rate_set_after_a_cosine_has_ended_holds(final):
    optimizer = dn.SGD(dn.CosineDecay(0.1, 10, final))
    optimizer.step, optimizer.learning_rate = 10, 0.03
    assert rates(optimizer, (10, 20)) == pytest.approx([0.03, 0.03])
    optimizer.learning_rate = dn.CosineDecay(0.1, 10)
    assert rates(optimizer, (20, 25, 30)) == pytest.approx([0.1, 0.05, 0])
