"""Users' own NumPy in ONNX files, run by onnxruntime and compared with NumPy at several batch sizes."""

import numpy as np
import onnx
import pytest
from support.numpy_cases import CASES
from support.programs import PARAMETERS, Program, random_program

import distnet as dn

ROW_COUNTS = (1, 2, 3, 5, 12, 77)


def session_of(model, folder, *arguments):
    import onnxruntime

    dn.export_onnx(model, folder / "model.onnx", *arguments)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(folder / "model.onnx", settings)


class Layer(dn.ParametricFunction):
    def __init__(self, function, **parameters):
        self.function, self.parameters = function, parameters

    def compute(self, x):
        return self.function(x, **self.parameters)


def assert_runs_as_numpy(program, folder, dtype=np.float64, counts=ROW_COUNTS):
    inputs = program.inputs()
    names = [name for name in inputs if name not in PARAMETERS]
    model = Layer(
        lambda x, **parameters: tuple(program(**dict(zip(names, x, strict=True)), **parameters)),
        **{name: inputs[name] for name in PARAMETERS if name in inputs},
    ).astype(dtype)
    types = [dtype if inputs[name].dtype.kind == "f" else np.int64 for name in names]
    session, compared = session_of(model, folder, [inputs[name].shape[1:] for name in names], types), 0
    for rows in counts:
        arrays = [program.inputs(rows)[name].astype(kind) for name, kind in zip(names, types, strict=True)]
        try:
            expected = program(**dict(zip(names, arrays, strict=True)), **model.parameters)
        except ValueError, IndexError:  # too few rows for this program
            continue
        found = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)})
        for one, other in zip(found, expected, strict=True):
            one, other = (one.squeeze(), other.squeeze()) if rows == 1 else (one, other)
            tolerance = 1e-11 if dtype == np.float64 else 1e-4
            assert one.shape == other.shape
            np.testing.assert_allclose(one, other, tolerance, tolerance, err_msg=f"{rows} rows")
        compared += 1
    assert compared > 1


# The cases with a function that ONNX lacks, or whose steps or indices change with the number of rows.
REFUSED = (
    *("np.arcsinh(x)", "np.gcd", "np.vander", "[la.norm(t", "la.cholesky", "[abs(each)", "la.pinv", "special.huber"),
    *("[f(x) for f in (special", "[f(u) for f in (special", "[f(3 * u) for", "[f(u, y**2) for"),
    *("np.logaddexp.reduce(t", "np.logical_or.reduce", "np.add.reduceat", "np.nanstd", "np.median", "np.quantile"),
    *("np.nanquantile", "np.stack([x, y])", "np.split", "x[0], x[:, -1]", "x[:, [True", "x[:, [0, 0]] +="),
    *("b = x.T[1:]", "np.put_along_axis", "z = x + 1j * y; z.sum", "[f(t) for f in (fft.fft2", "fft.irfftn"),
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.source[:40])
def test_each_part_of_numpy_is_right_or_refused(case, tmp_path):
    if case.source.startswith(REFUSED):
        with pytest.raises(dn.TraceError, match="ONNX"):
            assert_runs_as_numpy(case, tmp_path)
    else:
        # distnet itself refuses an odd reflection of one or two rows.
        assert_runs_as_numpy(case, tmp_path, counts=ROW_COUNTS[2 * ('"odd"' in case.source) :])


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6, 7, 8])
def test_random_programs(seed, tmp_path):
    assert_runs_as_numpy(random_program(seed), tmp_path, counts=(5, 6, 12))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "source",
    [
        "x - x.mean(0), x.std(0, ddof=1), x / np.sqrt(len(x)), x * len(x) / (len(x) + 1), x[::2].mean(0), x[::-3]",
        "x * np.arange(len(x))[:, None], x.T * np.linspace(-1, 3, len(x)), x + np.ones((len(x), 4))",
        "x * [len(x), 1, 2, 3], x[:3], x[2:], x[-1], np.roll(x, 1, 0)",
        "d = x @ y.T; d + np.eye(len(x)), d * np.tri(len(x)), d.ravel(), np.sort(d, 0)",
        "np.arcsinh(x), np.arccosh(1 + u), special.erf(x), special.erfc(3 * x), special.ndtr(x), np.median(x, 1)",
        "la.cholesky(a), la.inv(a[:, ::-1]), la.det(a[:, ::-1]), fft.irfft2(fft.rfft2(t)), np.quantile(t, 0.3, 1)",
        "x @ w * 0.1, x * (1 + 1e-9), (x * 1e-60 + 1e-60) * 1e30 * 1e30 if x.dtype == float else x",
    ],
)
def test_rows_that_mix_and_functions_that_need_a_definition(source, dtype, tmp_path):
    assert_runs_as_numpy(Program(source), tmp_path, dtype, (*ROW_COUNTS, 300))


def test_a_force_field_exports_with_its_derivatives(tmp_path):
    class Forces(dn.ParametricFunction):
        def __init__(self):
            self.energy = dn.Sequential(dn.Conv1D(2, 3, 2, stride=2, padding=1), dn.GELU(), dn.MaxPool1D(2), dn.Tanh())

        def compute(self, x):
            return dn.derivative(self.energy(x), x), dn.derivative(dn.derivative(-np.cos(x), x), x)

    model, x = Forces().initialize(0), np.random.default_rng(0).standard_normal((3, 7, 2), np.float32)
    forces, cosine = session_of(model, tmp_path, (7, 2)).run(None, {"input": x})
    step = np.zeros_like(x, float)
    step[:, 2, 1], exact = 1e-6, model.energy.astype(np.float64)
    np.testing.assert_allclose(forces[:, 2, 1], (exact(x + step) - exact(x - step)).sum((1, 2)) / 2e-6, atol=1e-5)
    np.testing.assert_allclose(cosine, np.cos(x), atol=1e-6)


def test_a_scan_stays_a_loop_and_has_a_derivative(tmp_path):
    def smoothed(x, rate):
        return dn.scan(lambda state, item: (new := rate * state + item / len(x), new), np.zeros_like(x[:, 0]), x)[1]

    def both(x, rate):
        return (y := smoothed(x, rate)), dn.derivative(y[:, -1], x)

    session = session_of(Layer(both, rate=np.array(0.9)).astype(np.float64), tmp_path, 500)
    assert (tmp_path / "model.onnx").stat().st_size < 20_000
    lags = np.arange(500)[:, None] - np.arange(500)
    for rows in (1, 4):
        x, response = np.random.default_rng(0).normal(size=(rows, 500)), np.tril(0.9 ** abs(lags)) / rows
        values, slopes = session.run(None, {"input": x})
        np.testing.assert_allclose(values, x @ response.T, atol=1e-12)
        np.testing.assert_allclose(slopes, np.tile(response[-1], (rows, 1)), atol=1e-12)


UNFIT = {
    "loop": lambda x: np.stack([row * 2 for row in x]),
    "logarithm": lambda x: x * np.log(len(x)),
    "array": lambda x: x.T * np.sin(np.arange(len(x))),
    "first rows": lambda x: x[:20] + 1,
    "large batches": lambda x: np.tanh(x) if len(x) > 100_000 else np.exp(x),
    "small batches": lambda x: np.tanh(x) if len(x) < 20 else np.exp(x),
    "no operator": lambda x: np.i0(x) + 1,
    "random": lambda x: x + dn.context().normal(x.shape),
}


@pytest.mark.parametrize("name", UNFIT)
def test_what_no_file_can_hold_is_refused_by_its_line(name, tmp_path):
    with pytest.raises(dn.TraceError, match=f'(?s)ONNX.*test_onnx_programs.py, line .*"{name}": lambda'):
        dn.export_onnx(Layer(UNFIT[name]), tmp_path / "model.onnx", 4)
    assert not list(tmp_path.iterdir())


def test_names_that_clash_with_the_files_own_are_harmless(tmp_path):
    names = ["input", "output", "Add_0", "Add_1", "constant_2", 'a "b"\nλ']
    parameters = {name: np.full(2, 2.0**place, np.float32) for place, name in enumerate(names)}
    session = session_of(Layer(lambda x, **terms: sum(terms.values(), x), **parameters), tmp_path, 2)
    assert session.run(["output"], {"input": np.ones((1, 2), np.float32)})[0].tolist() == [[64, 64]]
    assert {*names[2:]} <= {each.name for each in onnx.load(tmp_path / "model.onnx").graph.initializer}


def test_an_index_needs_its_type_named(tmp_path):
    model = Layer(lambda x, table: table[x], table=np.arange(3.0))
    with pytest.raises(IndexError, match="input_dtype"):
        dn.export_onnx(model, tmp_path / "model.onnx", ())
    with pytest.raises(ValueError, match="input_dtype must be"):
        dn.export_onnx(model, tmp_path / "model.onnx", (), np.float16)
    assert session_of(model, tmp_path, (), np.int64).run(None, {"input": np.array([-1, 1])})[0].tolist() == [2, 1]


def test_masks_and_pixels_keep_their_types(tmp_path):
    session = session_of(Layer(lambda x: np.where(x[0], x[1] / 2, -1) + x[0]), tmp_path, [(2,), (2,)], [bool, np.uint8])
    given = {"input_0": np.array([[True, False]]), "input_1": np.array([[255, 3]], np.uint8)}
    assert session.run(None, given)[0].tolist() == [[128.5, -1]]
