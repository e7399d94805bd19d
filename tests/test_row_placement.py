"""A step exchanges rows between ranks only where the mathematics mixes them."""

import numpy as np
import pytest
from support.scientific_layers import CASES
from support.users_code import MERGED_AXES, Formula

import distnet as dn
from distnet.core import running


def mixes_rows(monkeypatch, model, x):
    made, kind = [], running.Compiled
    monkeypatch.setattr(running, "Compiled", lambda *given: made.append(kind(*given)) or made[-1])
    cost = dn.Objective(model, lambda model, x: np.square(y[0] if isinstance(y := model(x), tuple) else y))
    dn.Trainer(cost, dn.SGD()).step(x)
    return made[-1].mixes_rows


TRAINED = {name: case for name, case in CASES.items() if case.build().parameters}


@pytest.mark.parametrize("case", TRAINED.values(), ids=TRAINED)
def test_layers_keep_their_rows(monkeypatch, case):
    assert not mixes_rows(monkeypatch, case.model(), case.batch(7))


@pytest.mark.parametrize(("function", "mixes"), MERGED_AXES)
def test_rows_that_are_merged_with_an_earlier_axis(monkeypatch, function, mixes):
    assert mixes_rows(monkeypatch, Formula(function), np.ones((7, 4, 3))) == mixes
