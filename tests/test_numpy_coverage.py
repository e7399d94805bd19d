"""Traced NumPy against NumPy itself, and its derivatives against finite differences."""

import warnings

import numpy as np
import pytest
from support.numpy_cases import CASES
from support.numpy_tracing import score, traced
from support.programs import Program, flattened, random_program

from distnet.tensor.errors import TraceError
from distnet.tensor.graph import ordered, signature
from distnet.tensor.transforms import derivative

every_case = pytest.mark.parametrize("program", CASES, ids=lambda program: program.source[:60])


def check_values(program, arrays, function=None):
    function = function or program
    for place, (found, expected) in enumerate(zip(traced(function, arrays)(), function(**arrays), strict=True)):
        message = f"result {place} of\n{program.source}"
        assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind), message
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-11, err_msg=message)


def check_derivatives(program, arrays):
    rng, step = np.random.default_rng(1), 1e-6
    floats = [name for name, array in arrays.items() if array.dtype.kind == "f"]
    first, second = ({name: rng.normal(size=arrays[name].shape) for name in floats} for _ in range(2))

    def slopes(**given):
        def along(direction, value):
            found = derivative(value, [given[name] for name in floats])
            return sum((gradient * direction[name]).sum() for name, gradient in zip(floats, found, strict=True))

        slope = along(first, score(program(**given)))
        return slope, along(second, slope)

    def difference(function, direction):
        ahead, behind = (
            arrays | {name: arrays[name] + by * direction[name] for name in floats} for by in (step, -step)
        )
        return (function(**ahead) - function(**behind)) / (2 * step)

    if floats:
        run = traced(slopes, arrays)
        expected = (
            difference(lambda **given: score(program(**given)), first),
            difference(lambda **given: run(**given)[0], second),
        )
        np.testing.assert_allclose(run(), expected, rtol=2e-5, atol=1e-6, equal_nan=False, err_msg=program.source)


@every_case
def test_values_and_derivatives(program):
    check_values(program, program.inputs())
    check_derivatives(program, program.inputs())


@every_case
def test_a_result_shares_elements_with_an_input_only_where_numpy_does(program):
    arrays = program.inputs()
    with warnings.catch_warnings(action="ignore"):
        results = flattened(program.function(**program.inputs()))
    places = [place for place, each in enumerate(results) if each.ndim and each.flags.writeable]

    def overwritten(**given):
        given, snapshots = {name: array.copy() for name, array in given.items()}, []
        with warnings.catch_warnings(action="ignore"):
            results = flattened(program.function(**given))
        for place in places:
            results[place][...] = place + 1
            snapshots += [array.copy() for array in given.values()]
        return snapshots

    check_values(program, arrays, overwritten)


@every_case
def test_a_float32_model_stays_float32(program):
    floats = {name: array for name, array in program.inputs().items() if array.dtype.kind == "f"}
    arrays = program.inputs() | {name: array.astype(np.float32) for name, array in floats.items()}
    for place, (found, expected) in enumerate(
        zip(traced(program, arrays, np.float32)(), program(**arrays), strict=True)
    ):
        assert expected.dtype != np.float32 or found.dtype == np.float32, place
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=str(place))


def test_constants_alone_take_the_models_type():
    def function(x):
        return np.where(x > 0, 1.0, -1.0), np.stack([x[0, 0], 0.5]), np.zeros(2, like=x), np.full(2, 0.5, like=x)

    results = traced(function, {"x": np.ones((2, 2), np.float32)}, np.float32)()
    assert [result.dtype for result in results] == [np.float32] * 4


@pytest.mark.parametrize("source", ["x * NUMBER", "np.clip(x, -1, NUMBER)", "u**NUMBER", "np.quantile(x, NUMBER)"])
def test_a_changed_number_leaves_the_graph_as_it_is(source):
    first, second = (Program(source.replace("NUMBER", number)) for number in ("0.25", "0.75"))
    assert signature(traced(first, first.inputs()).nodes) == signature(traced(second, second.inputs()).nodes)


@pytest.mark.parametrize("seed", range(100))
def test_random_programs(seed):
    rows = 1 + seed % 5
    program = random_program(seed, rows)
    check_values(program, program.inputs(rows, seed))
    check_derivatives(program, program.inputs(rows, seed))


def run(source, **settings):
    program = Program(source)
    return traced(program, program.inputs(), **settings)()


BAD_PROGRAMS = """x + t; x @ x; x @ 2; v @ t; x.reshape(3, -1); x.T.reshape(-1, copy=False); x.sum(2); x.sum((0, 0))
x.transpose(0); x.squeeze(0); x[:, :0].max(1); x[:, :0].argmax(1); np.concatenate([x, w]); np.stack([x, w])
np.split(x, 3, 1); x[5]; x[0, 0, 0]; x[:, [4]]; x[:, i + 4]; w[-5 - i]; x[[0, 1], [0, 1, 2]]; x[..., ...]; x[u]; x[1.0]
x[[True, False]]; x.__setitem__(0, t); x.__setitem__([0], w); v.__iadd__(x); k.__iadd__(x); x & y; k**-1; -(x > 0)
np.pad(x, -1); np.pad(x, 1.5); np.pad(x, 1, 'edge', constant_values=1); np.broadcast_to(x, (4,)); np.tile(x, -1)
np.einsum('ij,jk', x, x); np.einsum('ijk', x); np.einsum('ij->k', x); np.einsum('ii', x); np.einsum('...j->j', x)
np.tensordot(x, w); np.vecdot(x, x[:, :1]); np.take_along_axis(x, i, 1); np.quantile(x, 2); np.quantile(x, u + 1)
la.inv(x); la.inv(a * 0); la.cholesky(-a); la.solve(a, t); la.norm(t, 1); fft.fft(x, 0); fft.fft(x, norm='x')
fft.rfft(x * 1j); np.nanargmax(n[:, 1:2], 1); np.average(x, 1, u * 0); np.choose(i + 2, [1, 2]); np.choose(-1 - i, v)
np.bincount(-1 - i, minlength=4); np.gradient(x[:, :1]); np.where(x > 0, x); len(x.sum()); np.diag(t)
np.roll(x, 1, 2)"""


@pytest.mark.parametrize("source", BAD_PROGRAMS.replace("\n", "; ").split("; "))
def test_what_numpy_rejects_raises_the_same_error(source):
    with pytest.raises((ValueError, IndexError, TypeError, ZeroDivisionError)) as expected:
        Program(source)(**Program(source).inputs())
    with pytest.raises(TypeError if issubclass(expected.type, TypeError) else expected.type):
        run(source)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("x[x > 0]", "np.where"),
        ("x[x > 0] = y[0, :2]; x", "np.where"),
        ("np.where(x > 0)", "np.where"),
        ("np.unique(x)", "depends on data"),
        ("x if x.sum() > 0 else y", "np.where"),
        ("np.array([x, y])", "np.stack"),
        ("z = np.zeros(4); z += v; z", "np.zeros_like"),
        ("np.add.at(np.zeros(4), i, 1)", "np.zeros_like"),
        ("np.bincount(i)", "minlength"),
        ("np.bincount(i + 2, minlength=2)", "minlength"),
        ("np.repeat(x, i, 0)", "counts"),
        ("la.eig(a)", "own output and gradients"),
        ("np.divide.reduce(x)", "own output and gradients"),
        ("np.apply_along_axis(np.sum, 1, x)", "axis="),
        ("special.zetac(x, where=k > 0, out=x)", "own output and gradients"),
        ("special.zetac(x)", "own output and gradients"),
        ("np.quantile(x, 0.5, weights=u, method='inverted_cdf')", "weights"),
        ("x.ravel('K')", "'C'"),
        ("x.astype(np.float16)", "float32"),
        ("np.maximum(x * 1j, 1)", ".real"),
        ("np.broadcast_to(v, (2, 4))[0] = 1; v", ".copy()"),
        ("special.softmax(x, 1)", "np.exp(x - np.logaddexp.reduce"),
        ("special.logsumexp(x, 1)", "np.logaddexp.reduce"),
    ],
)
def test_refusals_name_the_fix_and_the_line(source, advice):
    with pytest.raises(TraceError, match=r"at <string>, line \d") as error:
        run(source)
    assert advice in str(error.value)


def test_an_eager_trace_allows_shapes_that_depend_on_data():
    program = Program("x[x > 0] = 2 * x[x > 0]; x[y > 0], np.nonzero(k), np.bincount(i), np.repeat(x, i, 0)")
    for found, expected in zip(run(program.source, is_eager=True), program(**program.inputs()), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("source", "at", "first", "second"),
    [
        ("la.norm(v)", [0, 0], [0, 0], [0, 0]),
        ("np.hypot(v[0], v[1]) + abs(v[0] + 1j * v[1]) + v.std()", [0, 0], [0, 0], [0, 0]),
        ("np.angle(v[0] + 1j * v[1])", [0, 0], [0, 0], None),
        ("v.prod()", [0, 2, 3], [6, 0, 0], [5, 3, 2]),
        ("v.cumprod()", [2, 0, 3], [1, 8, 0], [4, 6, 2]),
        ("v ** np.arange(4.0)", [0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 2, 0]),
        ("np.logaddexp(v[0], v[1] * 2)", [0, 0], [0.5, 1], [-0.25, 0.5]),
        ("np.logaddexp.reduce(v)", [1000, -np.inf], [1, 0], [0, 0]),
        ("np.sinc(v)", [0], [0], [-(np.pi**2) / 3]),
        ("special.j1(v) + special.i0(v) + special.exprel(v)", [0], [1], [1 / 2 + 1 / 3]),
        ("special.xlogy(np.array([0, 2]), v)", [0, 1], [0, 2], [0, -2]),
        ("special.log_ndtr(v)", [-1e4], [1e4], None),
        ("np.sqrt(v[0] + 1j * v[1]).real", [0, 2], [0.25, 0.25], None),
        ("np.where(v > 0, np.log(v), 0)", [0, -1, 2], [0, 0, 0.5], [0, 0, -0.25]),
        ("np.nanmean(v**2)", [np.nan, 1, 2], [0, 1, 2], [0, 1, 1]),
        ("la.det(np.diag(v))", [0, 2, 3], [6, 0, 0], [5, 3, 2]),
        ("la.det(np.diag(v))", [0, 2, 3, 4], [24, 0, 0, 0], None),
        ("la.eigvalsh(np.diag(v)) ** 2 + la.svdvals(np.diag(v))", [1, 1], [3, 3], None),
    ],
)
def test_derivatives_at_special_points(source, at, first, second):
    def slopes(v):
        slope = derivative(Program(source)(v=v)[0], v)
        return [slope] if second is None else [slope, derivative(slope, v)]

    for found, expected in zip(traced(slopes, {"v": np.array(at, float)})(), (first, second), strict=False):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("size", [4096, 10007, 2 * 3 * 5 * 7 * 131])
def test_long_axes_make_small_graphs_and_tables(size):
    def function(v):
        return np.fft.fft(v).real, np.cumprod(1 + v / 100), np.searchsorted(np.sort(v), v), np.pad(v, size, "reflect")

    v = np.random.default_rng(0).normal(size=size)
    graph = traced(function, {"v": v})
    for found, expected in zip(graph(), function(v), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)
    nodes = ordered(graph.nodes)
    assert len(nodes) < 1000
    assert max(node.size for node in nodes) <= 4 * size
