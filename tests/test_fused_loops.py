"""Fused loops against NumPy, on seeded random formulas and layouts."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.layouts import scattered

from distnet.kernels.fused import Formula, Term, has_code, run_formula
from distnet.kernels.runtime import cache, threads
from distnet.kernels.runtime.tape import Tape
from distnet.kernels.runtime.workspace import Workspace

REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
SIZES = [0, 1, 1, 2, 2, 3, 3, 5, 8, 10, 16, 17, 33, 70, 300, 1100, 9000]


class Builder:
    def __init__(self, dtype="float32"):
        self.dtype, self.terms = dtype, []

    def __call__(self, name, *arguments, value=None, dtype=None):
        self.terms.append(Term(name, dtype or self.dtype, arguments, value))
        return len(self.terms) - 1

    def formula(self, *results):
        return Formula(tuple(self.terms), results)


def reduced(how, x, axes):
    extreme = np.iinfo(x.dtype).max if x.dtype.kind == "i" else np.inf
    lowest = -extreme - 1 if x.dtype.kind == "i" else -extreme
    initial = {"sum": 0, "prod": 1, "max": lowest, "min": extreme}[how]
    return REDUCTIONS[how].reduce(x, axes, keepdims=True, initial=initial)


def by_numpy(formula, shape, inputs):
    values = []
    for name, dtype, arguments, value in formula.terms:
        operands = [values[place] for place in arguments]
        if name in ("input", "literal"):
            result = inputs[value] if name == "input" else value
        elif name.startswith("row_"):
            result = reduced(name[4:], np.broadcast_to(operands[0], shape), -1)
        else:
            result = operands[0] if name == "cast" else getattr(np, name)(*operands)
        values.append(np.array(result).astype(dtype))
    return values


def random_case(rng):
    """Whole numbers, kept small, make every order of adding exact."""
    shape = tuple(rng.choice(SIZES, rng.integers(5)).tolist())
    while np.prod([max(1, size) for size in shape]) > 150_000:
        shape = tuple(rng.choice(SIZES, len(shape)).tolist())
    dtype = str(rng.choice(["float32", "float32", "float64", "int64"]))
    term, inputs, pool = Builder(dtype), [], []
    for number in range(rng.integers(1, 4)):
        own = [size if rng.random() < 0.75 else 1 for size in shape][rng.integers(2) * (number > 0) :]
        stored = str(rng.choice([dtype] * 6 + ["uint8", "int16", "int32", "int64", "bool", "float64"]))
        inputs.append(scattered(rng.integers(0 if stored == "uint8" else -3, 4, own).astype(stored), rng))
        pool.append(term("cast", term("input", value=number, dtype=stored)))
    low, high = term("literal", value=-5), term("literal", value=5)
    names = ["add", "subtract", "multiply", "maximum", "where", "fmod"]
    names += ["row_sum", "row_max", "row_min"] * (len(shape) > 0 and rng.random() < 0.5)
    for name in rng.choice(names, rng.integers(6)).tolist():
        x, y = pool[-1], int(rng.choice(pool))
        if name == "where":
            made = term(name, term("less", x, y, dtype="bool"), low, y)
        else:
            made = term(name, x) if name.startswith("row_") else term(name, x, high if name == "fmod" else y)
        pool.append(term("minimum", term("maximum", made, low), high))
    values = by_numpy(term.formula(), shape, inputs)
    results, expected = [], []
    for place in [pool[-1], *rng.choice(pool, rng.integers(3)).tolist()]:
        how = [None, None, None, "sum", "sum", "max", "min", "prod"][rng.integers(8)]
        value = np.broadcast_to(values[place], shape)
        if how == "prod":
            place, value = term("sign", place), np.sign(value)
        if how:
            value = reduced(how, value, tuple(axis for axis in range(len(shape)) if rng.random() < 0.5))
        elif shape and values[place].shape[-1:] in [(), (1,)] and (shape[-1] or values[place].size):
            value = np.broadcast_to(values[place], (*shape[:-1], 1)) if rng.random() < 0.7 else value
        results.append((place, how))
        expected.append(np.array(value))
    return term.formula(*results), shape, inputs, expected


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_and_layouts_agree_with_numpy(seed):
    for case in range(10):
        rng = np.random.default_rng([seed, case])
        formula, shape, inputs, expected = random_case(rng)
        outputs = [scattered(np.full_like(x, 77), rng) for x in expected]
        for number, output in enumerate(outputs):
            twin = inputs[number % len(inputs)]
            if (twin.shape, twin.dtype) == (output.shape, output.dtype) and number < len(inputs) and rng.random() < 0.5:
                outputs[number] = twin
        run_formula(formula, shape, inputs, outputs)
        for output, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(output, wanted, err_msg=f"case {case}, {shape}: {formula}")


def softmax_formula():
    term = Builder()
    x = term("multiply", term("input", value=0), term("literal", value=0.3))
    grown = term("exp", term("subtract", x, term("row_max", x)))
    total = term("row_sum", grown)
    y = term("divide", grown, total)
    return term.formula((y, None), (total, None), (y, "sum"), (term("square", y), "sum"))


def run_softmax(x):
    outputs = [x, *(np.empty(shape, np.float32) for shape in [(len(x), 1), (1, x.shape[1]), (1, 1)])]
    run_formula(softmax_formula(), x.shape, [x], outputs)
    return outputs


@pytest.mark.parametrize("columns", [1, 2, 3, 10, 100, 4096, 4097])
def test_a_softmax_runs_in_place_and_survives_huge_logits(columns):
    x = np.random.default_rng(0).normal(size=(67, columns)).astype(np.float32)
    x[0] *= 1e30
    scaled = (x * np.float32(0.3)).astype(float)
    grown = np.exp(scaled - scaled.max(1, keepdims=True))
    y = grown / grown.sum(1, keepdims=True)
    expected = y, grown.sum(1, keepdims=True), y.sum(0, keepdims=True), (y * y).sum(keepdims=True)
    for output, wanted in zip(run_softmax(x), expected, strict=True):
        np.testing.assert_allclose(output, wanted, rtol=2e-6)


@pytest.mark.parametrize("shape", [(3000, 100), (30_000, 3)])
def test_the_thread_count_changes_no_bit(shape):
    x, before, runs = np.random.default_rng(0).normal(size=shape).astype(np.float32), threads.thread_count(), []
    try:
        for count in (1, 2, 3):
            threads.set_thread_count(count)
            runs.append([output.tobytes() for output in run_softmax(x.copy())])
    finally:
        threads.set_thread_count(before)
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    ("shape", "axis"), [((3_000_000,), 0), ((1_000_000, 3), 0), ((100_000, 40), 0), ((2, 10**6), 1)]
)
def test_long_sums_keep_their_digits(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    total = np.empty_like(x.sum(axis, keepdims=True))
    run_formula(Formula((Term("input", "float32", value=0),), ((0, "sum"),)), shape, [x], [total])
    np.testing.assert_allclose(total, x.sum(axis, keepdims=True, dtype=float), rtol=3e-6)


@pytest.mark.parametrize("columns", [3, 37])
def test_extremes_pass_on_a_nan_from_any_place(columns):
    term = Builder()
    first = term("input", value=0)
    formula = term.formula((term("row_max", first), None), (term("row_min", first), None), (0, "max"), (0, "min"))
    for column in range(columns):
        x = np.random.default_rng(column).normal(size=(40, columns)).astype(np.float32)
        x[column, column] = np.nan
        expected = [x.max(1, keepdims=True), x.min(1, keepdims=True), x.max(0, keepdims=True), x.min(keepdims=True)]
        outputs = [np.zeros_like(each) for each in expected]
        run_formula(formula, x.shape, [x], outputs)
        for output, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(output, wanted)


@pytest.mark.parametrize("shape", [(1, 5), (7, 5), (7, 21)])
def test_a_reduction_reads_what_another_result_overwrites(shape):
    x, total = np.ones(shape, np.float32), np.zeros((1, 1), np.float32)
    term = Builder()
    formula = term.formula((term("literal", value=-1), None), (term("input", value=0), "min"))
    run_formula(formula, shape, [x], [x, total])
    assert total == 1 and (x == -1).all()


def test_a_replay_reads_the_inputs_anew():
    term, x, scale = Builder(), np.ones((500, 40), np.float32), np.array(2, np.float32)
    formula = term.formula((term("multiply", term("input", value=0), term("input", value=1)), "sum"))
    tape, total = Tape(Workspace()), np.zeros((1, 40), np.float32)
    with tape.recording(run=False):
        run_formula(formula, x.shape, [x, scale], [total])
    x[...], scale[...] = 3, 5
    tape.replay()
    assert (total == 7500).all()


def test_other_sizes_and_strides_compile_nothing(monkeypatch):
    run_softmax(np.ones((900, 70), np.float32))
    monkeypatch.setattr(cache, "digest_of", lambda *_: pytest.fail("another kernel was asked for"))
    for x in (np.ones((333, 41), np.float32), np.ones((2000, 300), np.float32)[::-2, :250]):
        np.testing.assert_allclose(run_softmax(x)[0], 1 / x.shape[1], rtol=1e-6)


@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("generic", "")])
def test_narrower_processors_agree(name, features):
    files = [Path(__file__).with_name(f"test_fused_{topic}.py") for topic in ("loops", "operations")]
    chosen = "softmax or long_sums or (last_places and (exp- or sin-float64 or log-) and not arc)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen]
    processor = {"DISTNET_CPU_NAME": name, "DISTNET_CPU_FEATURES": features}
    finished = subprocess.run(command, env=os.environ | processor, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stdout


def test_zeros_of_either_sign_are_different_literals():
    out = np.ones(())
    for zero in (0.0, -0.0):
        run_formula(Formula((Term("literal", "float64", value=zero),), ((0, None),)), (), [], [out])
        assert np.signbit(out) == np.signbit(zero)


def test_shapes_that_do_not_fit_are_refused():
    copy = Formula((Term("input", "float64", value=0),), ((0, None),))
    with pytest.raises(ValueError, match="does not broadcast"):
        run_formula(copy, (4, 3), [np.ones(2)], [np.ones((4, 3))])
    with pytest.raises(ValueError, match="varies along"):
        run_formula(copy, (4, 3), [np.ones(3)], [np.ones((4, 1))])


def test_has_code_knows_names_and_types():
    assert has_code("exp", "float32") and has_code("add", "bool") and has_code("input", "uint16")
    assert not (has_code("exp", "int64") or has_code("add", "float16") or has_code("zeta", "float64"))
