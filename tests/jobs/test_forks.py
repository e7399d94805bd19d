"""A process that a rank forks behaves as it would without distnet, and leaves the job alone."""

import pytest
from support.launching import run

SCRIPT = """
import multiprocessing, os, signal, sys, time
import numpy as np
import distnet as dn
from support.problems import arrays_of, assert_identical, fit, perceptron

NUMBERS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1
fork = multiprocessing.get_context("fork")

def signals():
    return [signal.getsignal(number) for number in NUMBERS], signal.pthread_sigmask(signal.SIG_BLOCK, ())

def status_of(work):
    if not (child := os.fork()):
        sys.exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def scribble(model):
    for array in model.parameters.values():
        array[...] = np.nan

def callback(state):
    with fork.Pool(1) as pool:
        pool.apply_async(time.sleep, (600,))
        time.sleep(0.1)
    for _ in range(20):  # the signal comes before the child has run any code
        (child := fork.Process(target=time.sleep, args=(600,))).start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    assert signals() != before
    assert status_of(lambda: 7 if signals() == before else 1) == 7
    assert status_of(lambda: 1 / 0) == 1
    assert status_of(lambda: scribble(state.model)) == 0
    if not (child := os.fork()):
        return  # into fit
    assert os.waitpid(child, 0)[1] == 0

def use_the_ranks():
    assert dn.world().size == 1
    try:
        return 3 + world.sum(1)
    except RuntimeError as error:
        return 4 if "forked process" in str(error) else 1

world = dn.world()
before = signals()
fit(expected := perceptron(), epochs=2)
fit(model := perceptron(), epochs=2, validation_callback=callback, checkpoint="run")
assert_identical(arrays_of(model), arrays_of(expected))
assert signals() == before
if world.rank == world.size - 1:  # these children run Python's exit hooks, and MPI's
    assert status_of(lambda: 5) == 5
    assert status_of(lambda: 1 / 0) == 1
    assert status_of(use_the_ranks) == 4
print(f"{world.sum(1)} finished;")
"""


@pytest.mark.parametrize("ranks", [None, 2])
def test_children_take_signals_exit_and_fail_on_their_own(ranks, tmp_path):
    output = run(SCRIPT, ranks, tmp_path, timeout=90).output
    assert output.count(f"{ranks or 1} finished;") == (ranks or 1), output
    assert output.count("ZeroDivisionError") == 3, output
    assert "ending the job" not in output
