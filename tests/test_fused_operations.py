"""Each function of a fused loop against NumPy or SciPy, over its whole range."""

import itertools

import numpy as np
import pytest
from scipy import special

from distnet.kernels.fused import Formula, Term, run_formula
from distnet.kernels.fused.operations import OPERATIONS

OWN = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "gate": lambda gradient, y: np.where(y > 0, gradient, 0),
    "strong_multiply": lambda x, y: np.where((x == 0) | (y == 0), np.zeros_like(x), x * y),
}
LONG = np.longdouble


def normal_distribution(x):
    """SciPy rounds x / √2 and its square, which costs digits in the tail; `erfcx` is well conditioned."""
    tail = 0.5 * special.erfcx(abs(x).astype(float) / np.sqrt(2)) * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


# The exact value, and the error allowed in units in the last place.
APPROXIMATE = {
    **{name: (getattr(np, name), 3) for name in ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh"]},
    **{name: (getattr(np, name), 4) for name in ["tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "cbrt"]},
    **{name: (getattr(np, name), 4) for name in ["arcsinh", "arccosh", "arctanh"]},
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "softplus": (lambda x: np.logaddexp(x, 0), 5),
    "ndtr": (normal_distribution, 20),
    "normal_density": (lambda x: np.exp(-0.5 * x * x) / np.sqrt(2 * LONG(np.pi)), 5),
    "erf": (lambda x: special.erf(x.astype(float)), 5),
}
FLUSHED = {"sigmoid", "softplus", "ndtr", "normal_density"}
SPECIAL = {"cast", "where", "mix", "uniform", "power", "arctan2", "erfc", "gammaln"}


def run(name, *operands, dtype=None):
    dtype = np.dtype(dtype or operands[0].dtype).name
    reads = [Term("input", x.dtype.name, value=number) for number, x in enumerate(operands)]
    formula = Formula((*reads, Term(name, dtype, tuple(range(len(reads))))), ((len(reads), None),))
    out = np.empty(np.broadcast_shapes(*(x.shape for x in operands)), dtype)
    run_formula(formula, out.shape, operands, [out])
    return out


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype == "int64":
        return np.array([0, 1, -1, 2, -2, 3, 7, -7, 63, 64, 65, 2**40 + 1, 2**63 - 1, -(2**63)])
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 1e10, limits.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def whole_range(dtype):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(256, size=80_000, dtype=np.uint8).view(dtype)
    spreads = [rng.uniform(-1, 1, 10_000) * reach for reach in (0.01, 1, 4, 15, 40, 110, 760, 1e6)]
    near_zeros = np.arange(-3000, 3000) ** 2 * (np.pi / 2), 1 + rng.normal(size=1000) * 1e-4
    return np.concatenate([edges(dtype), any_bits, *spreads, *near_zeros], dtype=dtype)


def assert_within(actual, exact, places, floor=0.0):
    rounded = exact.astype(actual.dtype)
    ordinary = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~ordinary], rounded[~ordinary])
    unit = np.spacing(abs(rounded[ordinary]) * actual.dtype.type(0.999))
    assert np.max(np.maximum(abs(actual[ordinary] - exact[ordinary]) - floor, 0) / unit) <= places


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - APPROXIMATE.keys() - SPECIAL))
def test_exact_functions_agree_with_numpy_on_all_pairs_of_edge_cases(name):
    function = OWN.get(name) or getattr(np, name)
    count = function.nin if isinstance(function, np.ufunc) else function.__code__.co_argcount
    for dtype in OPERATIONS[name].dtypes:
        operands = np.array(list(itertools.product(edges(dtype), repeat=count))).T.copy()
        expected = function(*operands)
        actual = run(name, *operands, dtype=expected.dtype)
        np.testing.assert_array_equal(actual, expected)
        if name not in ("maximum", "minimum", "relu"):  # of two zeros, either will do
            np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (actual, expected)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", APPROXIMATE)
def test_elementary_functions_are_within_a_few_last_places(name, dtype):
    (function, places), x = APPROXIMATE[name], whole_range(dtype)
    exact, actual = function(x.astype(LONG)), run(name, x)
    assert_within(actual, exact, places, 8 * np.finfo(dtype).tiny * (name in FLUSHED))
    np.testing.assert_array_equal(*(np.signbit(each[(x == 0) & (exact == 0)]) for each in (actual, exact)))


@pytest.mark.parametrize("name", ["exp", "log1p", "sin", "erf", "tan"])
def test_one_number_gets_the_bits_that_it_has_in_a_vector(name):
    x = np.array([0.3, -2.5, 1e8, 40, np.nan], np.float32)
    np.testing.assert_array_equal([run(name, np.array(number)) for number in x], run(name, x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_two_floats(dtype):
    rng = np.random.default_rng(0)
    pairs = [*itertools.product(edges(dtype), repeat=2), *rng.uniform((0, -40), (9, 40), (5000, 2))]
    x, y = np.array(pairs, dtype).T.copy()
    for name in ("power", "arctan2"):
        assert_within(run(name, x, y), getattr(np, name)(x.astype(LONG), y.astype(LONG)), 2)


def test_the_c_library_s_special_functions():
    x = np.linspace(0.05, 20, 50)
    for name in ("erfc", "gammaln"):
        np.testing.assert_allclose(run(name, x), getattr(special, name)(x), rtol=1e-13)


def test_integer_powers_wrap_and_negative_ones_round_to_zero():
    x, y = np.array(list(itertools.product(edges("int64"), repeat=2))).T.copy()
    np.testing.assert_array_equal(run("power", x, y), np.where((y < 0) & (abs(x) != 1), 0, x ** (y & (2**63 - 1))))


@pytest.mark.parametrize("source", ["float32", "float64", "int64", "bool"])
def test_casts(source):
    x = edges(source)
    for target in ("float32", "float64", "int64", "bool"):
        defined = (abs(x) < 2.0**63) | (target != "int64")
        np.testing.assert_array_equal(run("cast", x, dtype=target)[defined], x.astype(target)[defined])


def test_random_numbers_are_splitmix_and_murmur():
    def murmur(x):
        x = (x ^ (x >> 16)) * 0x85EBCA6B % 2**32
        x = (x ^ (x >> 13)) * 0xC2B2AE35 % 2**32
        return x ^ (x >> 16)

    keys = run("mix", np.array(1234567), np.arange(3))
    assert keys.view(np.uint64).tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]
    bits = [[murmur(murmur((key + x) % 2**32) ^ (key >> 32) % 2**32) for x in range(37)] for key in keys.tolist()]
    for dtype in ("float32", "float64"):
        np.testing.assert_array_equal(
            run("uniform", keys[:, None], np.arange(37), dtype=dtype), (np.array(bits) >> 8) / 2**24
        )
