"""The dialect that kernels are written in, and the key that their code is cached under."""

import os
import signal
import subprocess
import sys
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest
from support.threads import threads

from distnet.kernels import elementwise, functions, randomness
from distnet.kernels.runtime.arguments import Fixed
from distnet.kernels.runtime.identity import digest_of
from distnet.kernels.runtime.launch import Kernel
from distnet.kernels.runtime.tape import launch
from distnet.kernels.runtime.tracing import Variable, libm, loop, otherwise, outline, share, when
from distnet.kernels.vectors import chunks, load, maximum, minimum, store


@Kernel
def _divide(task, left, right, whole, rest, size):
    for at, count in chunks(*share(task, size), 4):
        a, b = (load(x, at, count, width=4) for x in (left, right))
        store(whole, at, a // b, count)
        store(rest, at, a % b, count)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint32"])
def test_integers_divide_as_in_numpy_even_by_zero(dtype):
    limits = np.iinfo(dtype)
    numbers = np.array([n for n in (limits.min, -7, -2, -1, 0, 1, 2, 3, 7, limits.max) if n >= limits.min], dtype)
    left, right = (x.ravel() for x in np.meshgrid(numbers, numbers[1:]))
    whole, rest = np.empty_like(left), np.empty_like(left)
    launch(_divide, left, right, whole, rest, left.size)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal((whole, rest), np.divmod(left, right))


def test_branches_loops_bools_and_the_c_library():
    def note(out, at, number):
        out[at] = number

    @Kernel
    def sort_out(_task, x, signs, out, size, step):
        for at, count in chunks(0, size, 4):
            store(signs, at, load(x, at, count, width=4) > 0, count)
        negatives = Variable(0)
        for at in loop(1, size, step):
            with when(signs[at]):
                outline(note, out, at, libm("atan2", x[at], 2))
            with otherwise():
                negatives.value += 1
                outline(note, out, at, negatives.value / 2)

    x = np.sin(np.arange(23.0))
    signs, out, expected = np.zeros(23, bool), np.zeros(23), np.zeros(23)
    launch(sort_out, x, signs, out, 23, 3)
    expected[1::3] = np.where(x[1::3] > 0, np.arctan2(x[1::3], 2), np.cumsum(x[1::3] <= 0) / 2)
    np.testing.assert_array_equal(signs.view(np.uint8), x > 0)
    np.testing.assert_allclose(out, expected, rtol=1e-15)


def test_fixed_numbers_that_python_calls_equal_stay_apart():
    @Kernel
    def invert(_task, number, x):
        x[0] = 1 / (abs(x[0]) * number)

    for zero, expected in ((0.0, np.inf), (-0.0, -np.inf)):
        launch(invert, Fixed(zero), x := np.ones(1))
        assert x[0] == expected


def _raising(_task, _x):
    raise ValueError("a fault")


def _raising_at_run_time(_task, x):
    with when(x[0] > 0):
        raise ValueError("a fault")


def _branching_in_python(_task, x):
    x[0] = 1 if x[0] else 2


def _calling_nothing(_task, x):
    x[0] = libm("no_such_function", x[0])


def _stray_else(_task, x):
    with otherwise():
        x[0] = 1


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (_raising, ValueError),
        (_raising_at_run_time, ValueError),
        (_branching_in_python, TypeError),
        (_calling_nothing, NameError),
        (_stray_else, SyntaxError),
    ],
)
def test_a_fault_in_a_kernel_is_raised_each_time(function, error):
    kernel = Kernel(function)
    for _ in range(2):
        with pytest.raises(error):
            launch(kernel, np.zeros(1))


@dataclass(frozen=True)
class _Scaling:
    function: object

    def __call__(self, x):
        return self.function(x)


class _Plain:
    def __init__(self, factor):
        self.factor = factor

    def scale(self, x):
        return x * self.factor


def _defined(source, **names):
    exec(source, names)
    return names["formula"]


def _module(factor):
    module = types.ModuleType("settings")
    module.factor = factor
    return module


SCALINGS = {
    "closure": lambda factor: lambda x: x * factor,
    "default": lambda factor: lambda x, by=factor: x * by,
    "array": lambda factor: lambda x, by=np.r_[np.zeros(2000), factor, np.zeros(2000)]: x * by[2000],  # noqa: B008
    "source": lambda factor: _defined(f"def formula(x): return x * {factor}"),
    "global": lambda factor: _defined("def formula(x): return x * FACTOR", FACTOR=factor),
    "helper": lambda factor: _defined("def f(): return T['a']\ndef formula(x): return x * f()", T={"a": factor}),
    "module": lambda factor: _defined("def formula(x): return x * settings.factor", settings=_module(factor)),
    "method": lambda factor: _Plain(factor).scale,
    "dataclass": lambda factor: _Scaling(lambda x: x * factor),
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_what_a_formula_captures_is_in_its_key(kind):
    for factor in (2.0, 3.0):
        assert elementwise.apply(SCALINGS[kind](factor), np.ones(3)).tolist() == [factor] * 3
    assert digest_of(SCALINGS[kind](2.0)) == digest_of(SCALINGS[kind](2.0))


def test_environment_variables_and_changed_constants_are_in_the_key(monkeypatch):
    formula = _defined("import os\ndef formula(x): return x * float(os.environ.get('SCALING', 1))")
    before = digest_of(formula), digest_of(functions.tanh)
    monkeypatch.setenv("SCALING", "2")
    monkeypatch.setattr(functions, "_LARGEST_REDUCED_ANGLE", 4.0)
    assert digest_of(formula) != before[0]
    assert digest_of(functions.tanh) != before[1]


def test_training_needs_no_numba_and_ignores_its_variables(tmp_path):
    script = """
import sys
sys.modules["numba"] = None
import numpy as np, distnet as dn
x, model = np.random.default_rng(0).random((20, 3)), dn.Dense(3, 3).initialize(0)
before = np.abs(model.output(x) - x).mean()
dn.fit(dn.Cost(model, dn.MSE()), x, x, optimizer=dn.SGD(0.3), batch_size=10, epochs=10)
assert np.abs(model.output(x) - x).mean() < before / 2
"""
    variables = {"NUMBA_DISABLE_JIT": "1", "NUMBA_CPU_NAME": "none", "DISTNET_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True, timeout=120)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_beside_a_compiling_thread_compiles_and_gets_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTNET_CACHE", str(tmp_path))
    x, has_begun = np.arange(10_000.0), threading.Event()

    def compile_some():
        for factor in range(5):
            has_begun.set()
            elementwise.apply(SCALINGS["closure"](factor + 0.125), x)

    with threads(2):
        elementwise.apply(elementwise.identity, x)
        compiler = threading.Thread(target=compile_some)
        compiler.start()
        has_begun.wait()
        if not (child := os.fork()):
            is_right = False
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                is_right = (elementwise.apply(lambda x: x * 7, x) == x * 7).all() and threading.active_count() == 2
            finally:
                os._exit(not is_right)
        compiler.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_numbers_reach_neither_end(dtype):
    @Kernel
    def extremes(_task, out):
        smallest, largest = Variable(out[0]), Variable(out[1])
        for column in loop(0, 1 << 26):
            drawn = randomness.uniform(out.dtype, column * 0, column)
            smallest.value, largest.value = minimum(smallest.value, drawn), maximum(largest.value, drawn)
        out[0], out[1] = smallest.value, largest.value

    launch(extremes, out := np.full(2, 0.5, dtype))
    assert out.tolist() == [2.0**-25, 1 - 2.0**-24]
