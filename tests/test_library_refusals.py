"""What `export_library` refuses. What it writes is tested in tests/library, which needs compilers."""

import numpy as np
import pytest

import distnet as dn


class Computing(dn.ParametricFunction):
    def __init__(self, function):
        self.function = function

    def compute(self, x):
        return self.function(x)


class Solver(dn.ParametricFunction):
    def output(self, x):
        return 2 * x

    def gradients(self, x, output_gradient):
        return 2 * output_gradient, {}


def sorted_in_a_scan(x):
    return dn.scan(lambda state, item: (np.sort(state + item), state), x[:, 0], x)[0]


REFUSED = {
    "opaque": (dn.Sequential(dn.Tanh(), Solver()), r"(?s)Solver.*write it as compute"),
    "solve": (Computing(lambda x: np.linalg.solve(x, x + 1)), r"(?s)only NumPy.*'solve'.*test_library_refusals"),
    "sort in a scan": (Computing(sorted_in_a_scan), r"(?s)only NumPy.*sort.*state \+ item"),
    "mean": (Computing(lambda x: x - x.mean(0)), "mixes rows"),
    "neighbour": (Computing(lambda x: np.roll(x, 1, 0)), "mixes rows"),
    "total": (Computing(lambda x: x.sum()), "an output for each row"),
    "length": (Computing(lambda x: x / len(x)), r"depends on len\(x\)"),
    "place": (Computing(lambda x: x + np.arange(len(x))[:, None, None] % 2), "the row's place"),
    "noise": (Computing(lambda x: x + dn.context().random(x.shape)), "random numbers"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_a_library_cannot_hold_is_refused_with_the_cause(name, tmp_path):
    model, words = REFUSED[name]
    with pytest.raises(dn.TraceError, match=words):
        dn.export_library(model, tmp_path / "model", (2, 2))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["2d", "_x", "my-model", "my model", "a.b", "x);f(", "naïve", "a\n", "n" * 41, "C_float", "iso_c_binding"]
)
def test_a_name_that_is_no_identifier_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="the folder's name"):
        dn.export_library(dn.Tanh(), tmp_path / name, (2,))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"processor": "pentium"}, "avx2"),
        ({"processor": []}, "avx2"),
        ({"processor": ["sse2", "aarch64"]}, "one architecture"),
        ({"input_dtype": "float16"}, "input_dtype"),
        ({"input_dtype": ["int32", "int32"]}, "input_dtype"),
        ({"input_dtype": "int32", "gradient": True}, "real numbers"),
        ({"input_shape": (5, 3)}, "without the batch axis"),
    ],
)
def test_a_wrong_setting_is_named(settings, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        dn.export_library(dn.Dense(2, 2).initialize(0), tmp_path / "model", **{"input_shape": (2,)} | settings)
