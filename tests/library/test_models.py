"""Exported models give what `output` and `gradients` give, for any number of rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.libraries import Library

import distnet as dn
from distnet.core.arrays import members
from distnet.formats.library import pool

RANDOM = np.random.default_rng(0)
ROWS = 192 + 24 + 6 + 2  # a block of each size


class Forces(dn.ParametricFunction):
    """An energy's derivative, after a step on the weights alone that only NumPy can run."""

    def __init__(self):
        self.energy = dn.Sequential(dn.Standardize([1e3, 0, 0], [2, 1, 3]), dn.Dense(3, 20), dn.Tanh(), dn.Dense(20, 1))
        self.parameters = {"metric": np.eye(3) + RANDOM.random((3, 3)) / 4}

    def compute(self, x):
        energy = self.energy(x + np.array([1e3, 0, 0]))
        return np.arctan(energy), -dn.derivative(energy, x) @ np.linalg.inv(self.parameters["metric"])


class Recurrence(dn.ParametricFunction):
    """A scan in a scan, from a state that is made with `len(x)`."""

    def __init__(self):
        self.cell = dn.Dense(2, 2)

    def compute(self, x):
        def inner(state, item):
            return np.tanh(self.cell(state) + item), state

        def outer(state, items):
            state, seen = dn.scan(inner, state, items)
            return state, seen.sum(1)

        return dn.scan(outer, np.full((len(x), 2), 0.3), x)[1]


class Mixed(dn.ParametricFunction):
    def __init__(self):
        self.table, self.head = dn.Embedding(10, 4), dn.Dense(11, 5)

    def compute(self, ids, reals):
        scores = self.head(np.concatenate([self.table(ids).reshape(len(ids), -1), reals], 1))
        return scores, scores.argmax(1), scores > 0


class Lookups(dn.ParametricFunction):
    def __init__(self):
        self.table = dn.Embedding(4, 1)

    def compute(self, x):
        return dn.scan(lambda total, ids: (total + self.table(ids), total), 0 * x[:, :1], x)[0]


def convolutional():
    first = dn.Conv2D(2, 16, 3, stride=2), dn.BatchNorm(16), dn.ReLU(), dn.Conv2D(16, 16, 3, padding="same"), dn.ReLU()
    return dn.Sequential(*first, dn.MaxPool2D(2), dn.Flatten(), dn.Dropout(0.5), dn.Dense(64, 3), dn.Softmax())


MODELS = {
    "wide": (lambda: dn.Sequential(dn.Dense(600, 300), dn.ReLU(), dn.Dense(300, 130)), (600,), np.float32),
    "convolutional": (convolutional, (9, 9, 2), np.float32),
    "forces": (Forces, (3,), np.float64),
    "recurrence": (Recurrence, (4, 3, 2), np.float64),
    "lstm": (lambda: dn.LSTM(3, 8), (5, 3), np.float32),
    "transformer": (lambda: dn.TransformerBlock(8, 2, 16, causal=True), (5, 8), np.float32),
    "spectral": (lambda: dn.SpectralConv(2, 3, (3,)), (12, 2), np.float32),
    "identity": (dn.Identity, (), np.float32),
}


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 1e-11 if theirs.dtype == np.float64 else 2e-5
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * float(np.abs(theirs).max()))


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_those_of_the_model(name, tmp_path):
    build, shape, dtype = MODELS[name]
    model = build().initialize(0).astype(dtype)
    library = Library(model, tmp_path / name, shape, gradient=True)
    x = RANDOM.standard_normal((ROWS, *shape)).astype(dtype)
    y = members(model.output(x))
    seeds = tuple(RANDOM.standard_normal(each.shape).astype(dtype) for each in y)
    gradient = model.gradients(x, seeds if len(seeds) > 1 else seeds[0])[0]
    assert_close(library.results("predict", [x], y), y)
    assert_close(library.results("gradient", [x, *seeds], [gradient]), [gradient])


def test_a_row_has_the_same_bits_however_the_rows_are_shared_out(tmp_path):
    model = dn.Sequential(dn.Dense(16, 128), dn.Tanh(), dn.Dense(128, 128), dn.ReLU(), dn.Dense(128, 4)).initialize(0)
    library, x = Library(model, tmp_path / "same", (16,)), RANDOM.standard_normal((400, 16), np.float32)
    [whole] = library.results("predict", [x], [model.output(x)])
    for rows in (0, 1, 5, 6, 7, 24, 191, 193):
        np.testing.assert_array_equal(library.results("predict", [x[9:][:rows]], [whole[:rows]])[0], whole[9:][:rows])
    assert library.text("message", library.status("predict", [x, whole], -1)) == "same: the number of rows is negative"
    assert library.text("message", 99) == library.text("message", -1) == "same: no such status"


def test_inputs_and_outputs_of_several_types_and_a_status_for_bad_ids(tmp_path):
    model = Mixed().initialize(0)
    library = Library(model, tmp_path / "mixed", [(2,), (3,)], input_dtype=["int32", "float64"], gradient=True)
    x = RANDOM.integers(10, size=(ROWS, 2), dtype=np.int32), RANDOM.standard_normal((ROWS, 3))
    y = model.output(x)
    assert_close(library.results("predict", x, y), y)
    seed, weight = RANDOM.standard_normal((ROWS, 5), np.float32), model.head.parameters["weight"]
    [gradient] = library.results("gradient", [*x, seed], [x[1]])
    np.testing.assert_allclose(gradient, seed @ weight[8:].T, atol=1e-5)
    for row, wrong in ((0, 10), (200, -1), (ROWS - 1, 2**31 - 1)):
        ids = x[0].copy()
        ids[row, 1] = wrong
        message = library.text("message", library.status("predict", [ids, x[1], *y], ROWS))
        assert "Embedding" in message
        assert "from 0 to 9" in message


def test_bad_ids_inside_a_scan_end_the_call_and_leave_the_next_one_whole(tmp_path):
    model = Lookups().initialize(0)
    library, x = Library(model, tmp_path / "lookups", (3,)), np.array([[0, 3, 2]], np.float32)
    y = model.output(x)
    for wrong in [0.5, np.nan, np.inf, 1e9] * 100:  # more calls than there are workspaces
        assert library.status("predict", [np.array([[0, wrong, 2]], np.float32), y.copy()], 1) == 3
    assert_close(library.results("predict", [x], [y]), [y])


def test_threads_wait_for_a_workspace_when_all_are_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_WORKSPACES", 2)
    model = dn.Sequential(dn.Dense(64, 64), dn.Tanh(), dn.Dense(64, 64)).initialize(0)
    library = Library(model, tmp_path / "int", (64,))  # a keyword is only ever part of a name in C
    inputs = RANDOM.standard_normal((16, 20_000, 64), np.float32)
    expected = [model.output(x) for x in inputs]
    with ThreadPoolExecutor(8) as threads:
        assert_close(threads.map(lambda x, y: library.results("predict", [x], [y])[0], inputs, expected), expected)
