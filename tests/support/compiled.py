"""The programs of `programs` as users would write them, and checks of what the compiler makes of them."""

import os

import numpy as np
import pytest

import distnet as dn

from .numpy_cases import CASES
from .numpy_tracing import score, traced
from .programs import PARAMETERS, random_program

_TOLERANCES = {np.float64: {"rtol": 1e-8, "atol": 1e-9}, np.float32: {"rtol": 2e-3, "atol": 2e-3}}


def chosen_programs(count, first=0):
    """Pairs of a program and its rows, for `parametrize`."""
    asked = int(os.environ.get("DISTNET_PROGRAMS", "0"))
    rows = {seed: 1 + seed % 5 for seed in range(first, first + (asked or count))}
    drawn = [pytest.param(random_program(seed, n), n, id=f"seed {seed}") for seed, n in rows.items()]
    return drawn + [pytest.param(case, 5, id=case.source[:60]) for case in CASES if asked]


class Written(dn.ParametricFunction):
    """`function(**arrays)` as a layer. Each float array of the data is scaled by a parameter, which is 1."""

    def __init__(self, function, arrays, dtype):
        self.function, self.names = function, [name for name in arrays if name not in PARAMETERS]
        gains = {name: np.ones(x.shape[1:], dtype) for name, x in arrays.items() if name in "xyuta"}
        own = {name: x.astype(dtype) for name, x in arrays.items() if name in PARAMETERS}
        self.parameters = gains | own | {"unused": np.zeros(1, dtype)}

    def compute(self, data):
        given, parameters = dict(zip(self.names, data, strict=False)), dict(self.parameters)
        del parameters["unused"]
        return tuple(self.function(**given | {name: given.get(name, 1) * x for name, x in parameters.items()}))


def _in_type(arrays, dtype):
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}


def data_of(arrays, rows):
    return *(x for name, x in arrays.items() if name not in PARAMETERS), np.zeros(rows, np.float32)


def _compare(found, expected, dtype, program):
    for place, (a, b) in enumerate(zip(found, expected, strict=True)):
        message, tolerances = f"result {place} of\n{program.source}", dict(_TOLERANCES[dtype])
        assert (a.shape, a.dtype.kind) == (b.shape, b.dtype.kind), message
        tolerances["atol"] *= abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, err_msg=message, **tolerances)


def check_values(program, rows=5, seed=0, dtype=np.float64):
    """Against NumPy."""
    arrays = _in_type(program.inputs(rows, seed), dtype)
    _compare(Written(program, arrays, dtype).output(data_of(arrays, rows)), program(**arrays), dtype, program)


def check_derivatives(program, rows=5, seed=0, dtype=np.float64):
    """The first and the second against the evaluator's, which `test_numpy_coverage` holds to finite differences."""
    arrays = _in_type(program.inputs(rows, seed), dtype)

    def slopes(**given):
        floats = [x for x in given.values() if x.dtype.kind == "f"]
        first = dn.derivative(score(program(**given)), floats)
        return [*first, *dn.derivative(score(first), floats)]

    if any(x.dtype.kind == "f" for x in arrays.values()):
        found = Written(slopes, arrays, dtype).output(data_of(arrays, rows))
        _compare(found, traced(slopes, arrays, dtype)(), dtype, program)


def check_step(program, rows=5, seed=0, dtype=np.float64):
    """A step of training on all ranks: its loss against NumPy, and its size against the evaluator's gradient."""
    arrays = _in_type(program.inputs(rows, seed), dtype)
    model, data = Written(program, arrays, dtype), data_of(arrays, rows)
    before = {name: x.copy() for name, x in model.parameters.items() if name != "unused"}

    def terms(results):  # arrays, of which some follow the rows, and some only have their number by chance
        kept = [x for x in results if x.size and x.dtype.kind == "f"]
        return [score(results) + 0.0, *(np.sin(np.where(np.isfinite(x), x, 0)) for x in kept)]

    def slopes(**given):
        own = {name: given.pop(f"{name} gain") for name in before}
        scaled = given | {name: x if name in PARAMETERS else given[name] * x for name, x in own.items()}
        return dn.derivative(sum(map(np.mean, terms(program(**scaled)))), [*own.values()])

    cost = dn.Objective(model, lambda model, x: {f"term_{n}": term for n, term in enumerate(terms(model(x)))})
    history = dn.fit(cost, data, optimizer=dn.SGD(1.0), batch_size=rows, epochs=1, shuffle=False, progress=False)
    _compare([np.array(history["loss"][0])], [np.array(sum(map(np.mean, terms(program(**arrays)))))], dtype, program)
    if before:
        expected = traced(slopes, arrays | {f"{name} gain": x for name, x in before.items()}, dtype)()
        _compare([x - model.parameters[name] for name, x in before.items()], expected, dtype, program)
