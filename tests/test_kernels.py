"""Every kernel against NumPy. test_processors.py runs this file again, compiled for AVX2 alone."""

import ctypes
import math
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from support.threads import threads

import distnet as dn
from distnet.core.opaque import ForwardContext
from distnet.kernels import activations, compression, elementwise, lookup, pooling, randomness
from distnet.kernels.precision import pairs
from distnet.kernels.product import product
from distnet.kernels.runtime import processor
from distnet.kernels.totals import square, total
from distnet.tensor.opaque import RowsHere

floats = st.sampled_from([np.dtype("float32"), np.dtype("float64")])
both_types = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
seeds, teams = st.integers(0, 1 << 30), st.sampled_from([1, 2, 3])
# Around the edges of vectors, tiles and blocks.
sizes = st.integers(1, 20) | st.sampled_from([23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 97, 128, 129, 200, 513])
ACTIVATIONS = {
    None: lambda x: x,
    activations.relu: lambda x: np.maximum(x, 0),
    activations.leaky_relu: lambda x: np.where(x < 0, 0.25 * x, x),
    activations.tanh: np.tanh,
    activations.sigmoid: special.expit,
}
_protect = ctypes.CDLL(None).mprotect

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own, on NaN and infinity


def guarded(array):
    """A copy that ends where a forbidden page begins, so that reading or writing past it crashes."""
    end = -(-max(1, array.nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert _protect(ctypes.c_void_p(memory.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, end - array.nbytes)
    copy[...] = array
    return copy


def noise(random, shape, dtype, specials=False):
    array = guarded(random.standard_normal(shape).astype(dtype))
    for value in (np.nan, np.inf, -np.inf) if specials and array.size else ():
        array.flat[random.integers(array.size)] = value
    return array


def close(found, expected, scale=1.0, ulps=16):
    """NaN and each infinity in the same places, and the rest within rounding of `scale` or of itself."""
    assert found.shape == np.shape(expected)
    step = ulps * np.finfo(found.dtype).eps
    np.testing.assert_allclose(found, expected, rtol=step, atol=step * scale)


def exact_product(left, right):
    """Without BLAS, which may skip or reorder terms that are not finite."""
    left, right = left.astype(np.float64), right.astype(np.float64)
    return left @ right if np.isfinite(left).all() and np.isfinite(right).all() else np.einsum("ij,jk", left, right)


def to_bfloat16(x):
    mantissa, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent).astype(np.float32)


def laid_out(random, shape, dtype, layout, specials):
    rows, columns = shape
    if layout == "transposed":
        return noise(random, (columns, rows), dtype, specials).T
    if layout == "reversed":
        return noise(random, shape, dtype, specials)[::-1]
    wider = {"plain": columns, "sliced": columns + 3, "strided": 2 * columns}[layout]
    array = noise(random, (rows, wider), dtype, specials)
    return array[:, 1::2] if layout == "strided" else array[:, wider - columns :]


layouts = st.sampled_from(["plain", "plain", "transposed", "transposed", "sliced", "strided", "reversed"])


@settings(max_examples=100)
@given(sizes, sizes, sizes, layouts, layouts, st.booleans(), st.sampled_from(list(ACTIVATIONS)), floats, teams, seeds)
def test_product(rows, depth, columns, left_layout, right_layout, has_bias, activation, dtype, team, seed):
    random, specials = np.random.default_rng(seed), seed % 4 == 0
    left = laid_out(random, (rows, depth), dtype, left_layout, specials)
    right = laid_out(random, (depth, columns), dtype, right_layout, specials)
    bias = noise(random, (columns,), dtype) if has_bias else None
    frame = guarded(np.full((rows + 2, columns + 2), 7, dtype))
    with threads(team):
        product(left, right, frame[1:-1, 1:-1], bias, activation, 0.25)
    expected = ACTIVATIONS[activation](exact_product(left, right) + (bias if has_bias else 0))
    close(frame, np.pad(expected, 1, constant_values=7), scale=math.sqrt(depth))


@both_types
def test_product_of_every_small_shape(dtype):
    random = np.random.default_rng(0)
    for rows in range(1, 26):
        for columns in range(1, 4 * processor.lanes_of(dtype) + 3):
            left, right = (random.integers(-9, 9, shape).astype(dtype) for shape in ((rows, 3), (3, columns)))
            assert np.array_equal(product(left, right, guarded(np.ones((rows, columns), dtype))), left @ right)


@both_types
@pytest.mark.parametrize(
    "shape",
    [(5, 70_001, 3), (100, 4100, 33), (1500, 600, 150), (2, 1500, 1100), (3, 0, 4), (0, 3, 4), (3, 4, 0)],
    ids=str,
)
def test_long_wide_and_empty_products_do_not_depend_on_threads(shape, dtype):
    random, results = np.random.default_rng(0), []
    left, right = noise(random, shape[:2], dtype), noise(random, shape[1:], dtype)
    for team in (1, 2, 5):
        with threads(team):
            results.append(product(left, right, np.full((shape[0], shape[2]), np.nan, dtype)))
    close(results[0], exact_product(left, right), scale=min(shape[1], 4 * math.sqrt(shape[1])))
    assert all(np.array_equal(results[0], other) for other in results)


@both_types
@pytest.mark.parametrize(
    "shape", [(401, 601, 270), (29_000, 1, 259), (47, 4200, 257), (7, 530, 301), (16, 700, 99), (19, 259, 300)], ids=str
)
def test_the_layout_of_large_operands_changes_no_bit(shape, dtype):
    """Transposed ones are packed or swapped, and few rows read the other operand in place."""
    random = np.random.default_rng(0)
    left, right = noise(random, shape[:2], dtype), noise(random, shape[1:], dtype)
    expected = product(left, right)
    close(expected, exact_product(left, right), scale=4 * math.sqrt(shape[1]))
    for team in (1, 3):
        with threads(team):
            assert np.array_equal(product(guarded(left.T).T, right), expected)
            assert np.array_equal(product(left, guarded(right.T).T), expected)


@both_types
def test_a_transposed_operand_with_several_summed_axes_adds_to_a_result(dtype):
    random = np.random.default_rng(0)
    left, right = (random.integers(-9, 9, (9, 40, size)).astype(dtype) for size in (75, 260))
    found = product(guarded(left).T, right.swapaxes(0, 1), guarded(np.ones((75, 260), dtype)), accumulate=True)
    assert np.array_equal(found, 1 + np.einsum("abi,abj", left, right))


def test_float32_products_keep_all_24_bits():
    left = np.full((40, 1), 1 + 2.0**-23, np.float32)
    assert (product(left, np.ones((1, 70), np.float32)) == left).all()


@given(sizes, sizes, st.integers(0, 1), seeds)
def test_bfloat16_pairs_round_to_nearest_even(rows, columns, axis, seed):
    x = noise(np.random.default_rng(seed), (rows, columns), np.float32, specials=True)
    x.flat[:2] = [1 + 2.0**-8, 1 + 3 * 2.0**-8][: x.size]
    words = np.moveaxis(pairs(x, axis), axis, -1)
    halves = np.stack([words << 16, words & 0xFFFF0000], -1).view(np.float32).reshape(len(words), -1)
    expected = np.moveaxis(to_bfloat16(x), axis, -1)
    np.testing.assert_array_equal(halves, np.pad(expected, [(0, 0), (0, x.shape[axis] % 2)]))


@settings(max_examples=80)
@given(sizes, sizes, sizes, teams, seeds)
def test_bfloat16_products_round_their_operands_and_sum_in_float32(rows, depth, columns, team, seed):
    """Through a step of training, which is float32 on a processor without such products."""
    rows, depth, columns = rows + 1, depth + 3, columns + 3  # narrower products are elementwise, in float32
    random, model = np.random.default_rng(seed), dn.Sequential(dn.Dense(depth, depth), dn.Dense(depth, columns))
    rounded = to_bfloat16 if processor.HAS_BFLOAT16 else np.asarray
    model.parameters["0.weight"][...] = np.eye(depth)
    x, weight = noise(random, (rows, depth), np.float32), model.parameters["1.weight"].copy()
    gradient, seen = noise(random, (rows, columns), np.float32), []

    class Given(dn.Loss):
        def value(self, estimate, target):
            seen.append(estimate)
            return estimate[:, 0]

        def gradient(self, estimate, target):
            return target * rows

    # A whole number of eighths, so that scaling by the rows and back moves nothing across a rounding tie.
    gradient[...] = np.rint(gradient * 8) / 8
    with threads(team), dn.Trainer(dn.Cost(model, Given()), dn.SGD(1.0), precision="bfloat16") as trainer:
        trainer.step(x, gradient)
    close(seen[-1], exact_product(rounded(x), rounded(weight)), scale=4)
    close(weight - model.parameters["1.weight"], exact_product(rounded(x).T, gradient), scale=math.sqrt(rows))
    close(-model.parameters["0.bias"], exact_product(gradient, rounded(weight).T).sum(0), scale=4 * rows)


def whole_range(dtype):
    """Every binade of both signs, and finely where the functions bend."""
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    spread = np.ldexp(random.uniform(1, 2, 100_000), random.integers(limits.minexp, limits.maxexp - 1, 100_000))
    values = np.concatenate([spread, np.linspace(0, 20, 100_001), random.uniform(0, 800, 50_000), [limits.max]])
    return np.concatenate([values, -values]).astype(dtype)


def _sigmoid(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


FUNCTIONS = {  # in extended precision, with the bound in units in the last place
    dn.Tanh: (np.tanh, 4),
    dn.Sigmoid: (_sigmoid, 4),
    dn.SiLU: (lambda x: x * _sigmoid(x), 5),
    dn.Softplus: (lambda x: np.logaddexp(x, 0), 5),
}


@both_types
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_are_accurate_over_the_whole_range(kind, dtype):
    x, (function, ulps) = whole_range(dtype), FUNCTIONS[kind]
    expected = function(x.astype(np.longdouble))
    error = abs(kind().astype(dtype).output(x) - expected)
    # Exponentials that are nearly denormal become zero.
    flushed = 8 * np.finfo(dtype).tiny * (np.minimum(abs(x), 1000) + 1)
    assert (error <= ulps * np.spacing(abs(expected).astype(dtype) / 2) * 2 + flushed).all()


@both_types
def test_exponentials_are_accurate_down_to_the_denormals(dtype):
    x = np.linspace(math.log(np.finfo(dtype).tiny) + 3, -40, 200_001).astype(dtype)
    found = dn.Softmax().astype(dtype).output(np.stack([x, np.zeros_like(x)], 1))[:, 0]
    expected = np.exp(x.astype(np.longdouble))
    assert (abs(found - expected) <= 2 * np.spacing(expected.astype(dtype))).all()


@both_types
def test_gelu_is_the_exact_one(dtype):
    x = whole_range(dtype)
    found, expected = dn.GELU().astype(dtype).output(x), x * special.ndtr(x.astype(np.float64))
    close(found, expected, scale=0.25, ulps=8 if dtype == np.float32 else 16)
    tail = (x < -1) & (x > -10)  # rounding x² alone costs x² / 2 units here
    close(found[tail], expected[tail], scale=0, ulps=200)


@both_types
def test_functions_and_their_slopes_at_nan_and_infinity(dtype):
    x = np.array([np.nan, np.inf, -np.inf, np.finfo(dtype).max, np.finfo(dtype).min], dtype)
    huge = x[3]
    for kind, values, slopes in [
        (dn.ReLU, [np.inf, 0, huge, 0], [1, 0]),
        (dn.Tanh, [1, -1, 1, -1], [0, 0]),
        (dn.Sigmoid, [1, 0, 1, 0], [0, 0]),
        (dn.Softplus, [np.inf, 0, huge, 0], [1, 0]),
        (dn.SiLU, [np.inf, np.nan, huge, 0], [1, 0]),
        (dn.GELU, [np.inf, np.nan, huge, 0], [1, 0]),
    ]:
        layer = kind().astype(dtype)
        np.testing.assert_array_equal(layer.output(x), [np.nan, *values], kind.__name__)
        np.testing.assert_array_equal(layer.gradients(x, np.ones(5))[0][3:], slopes, kind.__name__)


@settings(max_examples=100)
@given(st.lists(st.sampled_from([1, 2, 3, 7, 16, 17, 40]), min_size=1, max_size=4), floats, teams, seeds)
def test_formulas_broadcast_and_walk_any_view(shape, dtype, team, seed):
    random = np.random.default_rng(seed)
    shape = [min(size, 7) if axis < len(shape) - 3 else size for axis, size in enumerate(shape)]
    left = noise(random, [2 * size for size in shape], dtype, specials=True)
    left = left[tuple(random.choice([slice(size), slice(None, None, 2), slice(None, None, -2)]) for size in shape)]
    stretched = [size if random.random() < 0.6 else 1 for size in shape][random.integers(len(shape)) :]
    right = noise(random, stretched, dtype, specials=seed % 2)
    frame = np.full([size + 2 for size in shape], 7, dtype)
    with threads(team):
        elementwise.update(elementwise.multiply, (frame[(slice(1, -1),) * len(shape)],), left, right)
    np.testing.assert_array_equal(frame, np.pad(left * right, 1, constant_values=7))


@given(st.integers(0, 40) | st.just(3000), sizes, floats, seeds)
def test_column_sums_are_float64_and_do_not_depend_on_threads(rows, columns, dtype, seed):
    x, sums = noise(np.random.default_rng(seed), (rows, columns), dtype, specials=seed % 2), []
    for team in (1, 3):
        with threads(team):
            sums.append(elementwise.converted(elementwise.sum_columns(elementwise.identity, x), np.float64)[0])
    np.testing.assert_array_equal(*sums)
    close(sums[0].astype(dtype), x.sum(0, dtype=np.float64), scale=math.sqrt(rows))


def test_column_sums_of_a_million_rows_keep_their_digits():
    sums = elementwise.sum_columns(elementwise.identity, np.full((1_000_000, 2), 0.1, np.float32))
    close(elementwise.converted(sums, np.float32)[0], [1e5, 1e5], scale=0, ulps=8)


@given(st.integers(0, 300) | st.integers(16_000, 100_000), floats, seeds)
def test_totals(size, dtype, seed):
    x, results = noise(np.random.default_rng(seed), (size,), dtype), []
    x[size // 2 : size // 2 + (seed % 4 == 0)] = np.inf
    for team in (1, 3):
        with threads(team):
            results.append(total(square, x, np.ones(1), scale=0.5, accumulate=True))
    assert results[0] == results[1]
    close(results[0].astype(dtype), [1 + 0.5 * np.square(x, dtype=np.float64).sum()])


@given(sizes, sizes, floats, teams, seeds)
def test_softmax_and_its_gradient(rows, columns, dtype, team, seed):
    random = np.random.default_rng(seed)
    x, dy = noise(random, (rows, columns), dtype, specials=seed % 3 == 0), noise(random, (rows, columns), dtype)
    x *= 1e4 if seed % 5 == 0 else 3
    expected = special.softmax(x.astype(np.float64), 1)
    with threads(team):
        close((layer := dn.Softmax().astype(dtype)).output(x), expected)
        found, is_finite = layer.gradients(x, dy)[0], np.isfinite(expected).all(1)
    close(found[is_finite], (expected * (dy - (expected * dy).sum(1, keepdims=True)))[is_finite])
    assert np.isnan(found[~is_finite]).any(1).all()


@settings(max_examples=80)
@given(sizes, sizes.filter(lambda size: size > 1), st.booleans(), st.sampled_from([0.0, 0.2]), floats, teams, seeds)
def test_cross_entropy(rows, classes, has_labels, smoothing, dtype, team, seed):
    random = np.random.default_rng(seed)
    logits, labels = noise(random, (rows, classes), dtype), random.integers(classes, size=rows)
    logits *= 1e4 if seed % 5 == 0 else 3
    logits[0, 0] = np.nan if seed % 4 == 0 else 0
    wanted = np.eye(classes)[labels] if has_labels else random.dirichlet(np.ones(classes), rows)
    weights = random.uniform(0.5, 2, classes).astype(dtype)
    cost = dn.Cost(dn.Identity(), dn.CrossEntropy(label_smoothing=smoothing, class_weights=weights))
    with threads(team):
        target = guarded((labels if has_labels else wanted).astype(dtype))
        loss, gradient = cost.cost_for_estimate(logits, target), cost.gradient_for_estimate(logits, target)
    logs = special.log_softmax(logits.astype(np.float64), 1)
    smooth = weights * (wanted * (1 - smoothing) + smoothing / classes)
    weight = (wanted @ weights).sum()
    close(np.array([loss], dtype), [-(smooth * logs).sum() / weight])
    close(gradient * float(weight), np.exp(logs) * smooth.sum(1, keepdims=True) - smooth)


@given(sizes, sizes.filter(lambda size: size > 2), floats, teams, seeds)
def test_layer_norm_and_its_gradient(rows, columns, dtype, team, seed):
    random = np.random.default_rng(seed)
    x, dy = noise(random, (rows, columns), dtype, specials=seed % 3 == 0), noise(random, (rows, columns), dtype)
    weight, bias = (noise(random, (columns,), dtype) for _ in range(2))
    scale = 1 / np.sqrt(x.var(1, np.float64, keepdims=True) + 0.1)
    normal, weighted = (x - x.mean(1, np.float64, keepdims=True)) * scale, dy * weight.astype(np.float64)
    layer = dn.LayerNorm(columns, epsilon=0.1).astype(dtype)
    layer.parameters.update(weight=weight, bias=bias)
    with threads(team):
        y, dx = layer.output(x), layer.gradients(x, dy)[0]
    close(y, normal * weight + bias, scale=4)
    shift, slope = weighted.mean(1, keepdims=True), (weighted * normal).mean(1, keepdims=True)
    close(dx, (weighted - shift - normal * slope) * scale, scale=8)


@settings(max_examples=80)
@given(st.integers(1, 5), st.integers(1, 9), st.integers(1, 5) | st.just(130), sizes, floats, teams, seeds)
def test_pooling(images, places, taps, channels, dtype, team, seed):
    random = np.random.default_rng(seed)
    windows = noise(random, (images, places, taps, channels), dtype)
    np.rint(windows, out=windows)  # ties
    windows.flat[random.integers(windows.size, size=3)] = np.nan, np.inf, -np.inf
    pixels, spread = noise(random, (images, places, channels), dtype), guarded(np.ones_like(windows))
    with threads(team):
        best, winners = pooling.largest(windows, with_winners=True)
        np.testing.assert_array_equal(best, windows.max(2))
        np.testing.assert_array_equal(pooling.largest(windows, with_winners=False)[0], best)
        close(pooling.summed(windows, 0.5), 0.5 * windows.sum(2))
        pooling.spread(spread, pixels, 1.0, winners, accumulate=True)
        close(spread, 1 + pixels[:, :, None] * (np.arange(taps)[:, None] == windows.argmax(2)[:, :, None]))
        pooling.spread(spread, pixels, 0.5, None, accumulate=False)
        np.testing.assert_array_equal(spread, np.broadcast_to(0.5 * pixels[:, :, None], spread.shape))


@given(sizes, sizes, st.sampled_from(["uint8", "int16", "int64", "float32", "float64"]), teams, seeds)
def test_taking_rows(count, columns, kind, team, seed):
    random = np.random.default_rng(seed)
    table = guarded(random.integers(0 if kind == "uint8" else -255, 256, (22, columns)).astype(kind))[1::2]
    numbers, taken = guarded(random.integers(11, size=count)), guarded(np.ones((count, columns), np.float32))
    with threads(team):
        lookup.take_rows(table, numbers, taken)
    assert np.array_equal(taken, table[numbers])


@given(sizes | st.just(30_001), teams, seeds)
def test_compression_keeps_what_rounding_lost(size, team, seed):
    random = np.random.default_rng(seed)
    x, residual = noise(random, (size,), np.float32, specials=True), noise(random, (size,), np.float32)
    wanted, halves, wide = x + residual, guarded(np.zeros(size, np.uint16)), guarded(np.zeros(size, np.float32))
    with threads(team):
        compression.compress(x, residual, halves)
        compression.expand(halves, wide)
    np.testing.assert_array_equal(wide, to_bfloat16(wanted))
    np.testing.assert_array_equal(residual, np.nan_to_num(wanted - wide))


def uniforms(shape, dtype=np.float32, key=1, step=0, first_row=0):
    return ForwardContext(np.dtype(dtype), RowsHere(0, 0, 0, first_row, None), key=key, step=step).random(shape)


def test_random_numbers_are_uniform_and_independent():
    draws = uniforms((500, 400))
    assert 0 <= draws.min() <= draws.max() < 1
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.001
    for other in (
        uniforms(draws.shape, key=2),
        uniforms(draws.shape, step=1),
        np.roll(draws, 1, 0),
        np.roll(draws, 1, 1),
    ):
        assert abs(np.corrcoef(draws.ravel(), other.ravel())[0, 1]) < 0.01


@given(sizes, sizes, teams)
def test_random_numbers_follow_the_row_and_not_the_type_or_the_threads(rows, columns, team):
    whole = uniforms((rows + 3, columns))
    with threads(team):
        assert np.array_equal(uniforms((rows, columns), np.float64, first_row=3), whole[3:])


def test_random_numbers_and_orders_are_the_same_on_every_processor():
    """A job's ranks and a resumed run may be on different ones."""
    assert (uniforms((3, 37))[2, [0, 9, 36]] * 2**24).tolist() == [14814339, 8460031, 5419329]
    assert randomness.permuted(np.arange(4), 1000, key=5).tolist() == [194, 286, 4, 987]


@given(st.integers(1, 70) | st.just(5003), seeds)
def test_permutations_are_one_to_one(size, key):
    order = randomness.permuted(np.arange(size), size, key)
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(randomness.permuted(np.arange(size // 2, size), size, key), order[size // 2 :])


def test_every_order_of_four_rows_is_equally_likely():
    orders = np.array([randomness.permuted(np.arange(4), 4, key) for key in range(2400)])
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001
