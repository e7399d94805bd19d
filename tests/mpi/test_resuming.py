"""Checkpoints between rank counts and strategies. With `time_limit=0` a call takes one step, saves and exits."""

import contextlib
import itertools
import signal

import pytest
from mpi4py import MPI
from support.problems import assert_close, assert_identical, fit, full_recipe, network, perceptron

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
WORLD = MPI.COMM_WORLD


def test_a_run_resumed_after_every_step_is_bit_identical(strategy, shared_folder):
    for _ in range(22):
        with pytest.raises(SystemExit, match="75"):
            full_recipe(checkpoint=shared_folder, time_limit=0, strategy=strategy)
    assert_identical(full_recipe(checkpoint=shared_folder, strategy=strategy), full_recipe(strategy=strategy))


def test_a_checkpoint_moves_between_strategies_and_rank_counts(shared_folder):
    for ranks, strategy in itertools.product([WORLD.size, 1, 2] * 4, ("auto", "allreduce")):
        comm = WORLD.Split(WORLD.rank < ranks)
        with pytest.raises(SystemExit, match="75") if WORLD.rank < ranks else contextlib.nullcontext():
            if WORLD.rank < ranks:
                full_recipe(checkpoint=shared_folder, time_limit=0, strategy=strategy, comm=comm)
        comm.Free()
    assert_close(full_recipe(checkpoint=shared_folder), full_recipe(comm=MPI.COMM_SELF))


def test_a_signal_on_one_rank_in_mid_step_gives_one_save_at_the_end_of_that_step(strategy, shared_folder):
    class Signalled(dn.ParametricFunction):
        _steps = 0

        def forward(self, x, context):
            self._steps += context.training
            if (WORLD.rank, self._steps) == (WORLD.size - 1, 4):
                signal.raise_signal(signal.SIGUSR1)
            return x, lambda gradient: gradient

    optimizer = dn.Adam()
    with pytest.raises(SystemExit, match="75"):
        fit(network(dn.Dense(6, 3), Signalled()), optimizer=optimizer, checkpoint=shared_folder, strategy=strategy)
    assert optimizer.step == 4
    assert len(list(shared_folder.glob("*.safetensors"))) == 1


def test_agreeing_on_saves_adds_no_collective_call_to_a_step(strategy, shared_folder, monkeypatch):
    kind, calls = type(dn.world()), []
    for name in ("start_sum", "broadcast_in_place", "gather_rows", "start_meeting"):
        call = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *arguments, call=call: calls.append(1) or call(*arguments))

    def count(steps, **settings):
        calls.clear()
        fit(perceptron(), max_steps=steps, strategy=strategy, **settings)
        return len(calls)

    with_saves = [count(steps, checkpoint=shared_folder / str(steps), time_limit=1000) for steps in (2, 6)]
    assert with_saves[1] - with_saves[0] == count(6) - count(2)


def test_a_refusal_reaches_every_rank(shared_folder):
    fit(perceptron(), checkpoint=shared_folder)
    with pytest.raises(dn.MismatchError, match="seed is 0 in the checkpoint, but 1 now"):
        fit(perceptron(), checkpoint=shared_folder, seed=1)
    with pytest.raises(NotADirectoryError, match="takes a folder"):
        fit(perceptron(), checkpoint=min(shared_folder.glob("*.safetensors")))
