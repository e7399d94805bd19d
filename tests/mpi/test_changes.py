"""What a callback changes on rank 0 holds on every rank, and a run that ends early ends alike on all."""

import signal

import numpy as np
import pytest
from mpi4py import MPI
from support.meddling import CASES, Scaled, between_calls, new_run, train, with_callback
from support.problems import arrays_of, assert_close, assert_identical, assert_same_on_every_rank

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
RANK, LAST = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size - 1


@pytest.mark.parametrize("name", CASES)
def test_a_change_holds_on_every_rank(name):
    assert_close(found := with_callback(name), between_calls(name, comm=MPI.COMM_SELF))
    assert_same_on_every_rank(found)


@pytest.mark.parametrize("name", ["optimizers_state", "data_in_place", "regularizer_that_is_added_and_then_changed"])
def test_a_change_outlasts_a_resume_with_another_strategy(name, shared_folder):
    with_callback(name, checkpoint=shared_folder, max_steps=6)
    found = with_callback(name, checkpoint=shared_folder, strategy="allreduce")
    assert_close(found, between_calls(name, comm=MPI.COMM_SELF))


def test_data_changed_in_the_middle_of_an_epoch_counts_from_the_next_step():
    def run(comm):
        objects = new_run(validate_every=1, comm=comm)
        y = objects["y"] = np.asfortranarray(objects["y"])  # so that it is read through a copy
        return train(objects, callbacks=[lambda state: np.negative(y, y) is None])

    def flip(x, y, _random):
        return x, y * (-1) ** flipped["optimizer"].step

    expected = train(flipped := new_run(transform=flip), comm=MPI.COMM_SELF)
    assert_close(run(None), expected)


def test_a_refusal_reaches_every_rank():
    loss = Scaled(lambda: 1.0)
    with pytest.raises(ValueError, match="cannot be carried"):
        train(new_run(loss=loss), callbacks=[lambda _state: setattr(loss, "factor", lambda: 2.0)])


@pytest.mark.parametrize("ending", ["divergence", "a signal to one rank", "an interrupt in a callback"])
def test_every_rank_ends_with_the_best_weights_and_the_history(ending):
    def disturb(x, y, _random):
        if (run["optimizer"].step, RANK, ending) == (9, LAST, "a signal to one rank"):
            signal.raise_signal(signal.SIGINT)
        return x * (np.nan if (run["optimizer"].step, ending) == (9, "divergence") else 1), y

    def interrupt(state):
        if (state.epoch, ending) == (2, "an interrupt in a callback"):
            raise KeyboardInterrupt

    run = new_run(transform=disturb)
    with pytest.raises(dn.NonFiniteError if ending == "divergence" else KeyboardInterrupt) as caught:
        train(run, callbacks=[dn.EarlyStopping(min_delta=99), interrupt])
    train(best := new_run(), epochs=1)
    assert len(caught.value.history["loss"]) == 2
    assert_close(arrays_of(run["cost"].estimator), arrays_of(best["cost"].estimator))


@pytest.mark.parametrize("fault", ["NaN", "error"])
def test_an_update_that_fails_for_one_parameter_changes_nothing_on_any_rank(strategy, fault):
    class Momentum(dn.Optimizer):
        state_names = ("velocity",)

        def update(self, weights, gradient, state):
            state["velocity"] += gradient
            weights -= 0.01 * state["velocity"]
            if self.step == 2 and weights.shape == (5, 2):
                weights += np.nan if fault == "NaN" else {}["missing"]

    def outcome(run):
        state = {name + "'s velocity": arrays["velocity"] for name, arrays in run["optimizer"].state.items()}
        return arrays_of(run["cost"].estimator) | state | {"step": np.array(run["optimizer"].step)}

    with pytest.raises(dn.NonFiniteError if fault == "NaN" else KeyError):
        train(failed := new_run(optimizer=Momentum()), strategy=strategy)
    train(stopped := new_run(optimizer=Momentum()), strategy=strategy, max_steps=2)
    assert_identical(outcome(failed), outcome(stopped))


def test_save_best_scores_the_earlier_model_on_every_ranks_shard(shared_folder):
    run, path = new_run(), shared_folder / "best.safetensors"
    run["validation_data"] = dn.LocalShard(run["x"][RANK :: LAST + 1], run["y"][RANK :: LAST + 1])
    train(run, callbacks=[dn.SaveBest(path)])
    best = path.read_bytes()
    train(run | {"y": -run["y"], "optimizer": dn.SGD(0.1)}, callbacks=[dn.SaveBest(path)])
    assert path.read_bytes() == best
