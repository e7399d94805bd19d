"""The rank count changes the speed, never the mathematics: real jobs against each other."""

import functools

import numpy as np
import pytest
from support.launching import run
from support.problems import assert_close, full_recipe

STEPS = 50
SCRIPT = f"""
import numpy as np
import distnet as dn
from support.problems import *

def keep(name, arrays):
    assert_same_on_every_rank(arrays)
    if dn.world().rank == 0:
        np.savez(name, **arrays)

for strategy in ("auto", "allreduce"):
    settings = dict(epochs=None, max_steps={STEPS}, strategy=strategy)
    for name, optimizer in dict(adam=dn.Adam(0.01), sgd=dn.SGD(0.05, 0.9, dampening=0)).items():
        regularizers = {{"*.weight": dn.L2(0.01)}}
        fit(model := perceptron(), optimizer=optimizer, regularizers=regularizers, shuffle=False, **settings)
        keep(f"{{name}} {{strategy}}", arrays_of(model))
    history = fit(model := residual_network(), images(), validation_data=images(21), **settings)
    keep(f"residual {{strategy}}", arrays_of(model) | {{name: np.array(values) for name, values in history.items()}})
"""
STRATEGIES = ["auto", "allreduce"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def folder_of(ranks):
        run(SCRIPT, ranks, folder := tmp_path_factory.mktemp("exact"))
        return folder

    return lambda ranks, name: dict(np.load(folder_of(ranks) / f"{name}.npz"))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_fifty_steps_agree_with_one_rank(ranks, optimizer, results):
    for strategy in STRATEGIES:
        assert_close(results(ranks, f"{optimizer} {strategy}"), results(1, f"{optimizer} auto"))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_residual_network_with_batch_norm_and_dropout_agrees_with_one_rank(ranks, results):
    for strategy in STRATEGIES:
        assert_close(results(ranks, f"residual {strategy}"), results(1, "residual auto"))


def test_a_run_saved_in_mid_epoch_on_four_ranks_goes_on_with_three_and_with_one(tmp_path):
    script = """
    import sys
    from support.problems import full_recipe
    full_recipe(checkpoint="run", max_steps=int(sys.argv[1]))
    """
    run(script, 4, tmp_path, 10)
    run(script, 3, tmp_path, 25)
    assert_close(full_recipe(checkpoint=tmp_path / "run"), full_recipe())
