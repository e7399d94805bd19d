"""Products over batch axes, and products that add to their output."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.threads import threads
from test_kernels import close, floats, noise, seeds, teams

from distnet.kernels import activations
from distnet.kernels.product import batched_product, product

sizes = st.integers(0, 12) | st.sampled_from([16, 17, 33, 64, 70, 130])


def any_view(random, shape, dtype, may_repeat):
    """Axes in any order in memory, some reversed, some with gaps and, for an operand, some of stride 0."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 1, -1, 2], len(shape))
    own = np.where(random.random(len(shape)) < 0.15 * may_repeat, np.minimum(shape, 1), shape)
    memory = noise(random, tuple((own * abs(steps))[order]), dtype).transpose(order.argsort())
    view = memory[tuple(slice(None, None, step) for step in steps)]
    return np.broadcast_to(view, shape) if may_repeat else view


@settings(max_examples=100)
@given(st.lists(st.integers(1, 5), max_size=2), sizes, sizes, sizes, st.booleans(), floats, teams, seeds)
def test_batched_products_of_any_views(batch, rows, depth, columns, accumulate, dtype, team, seed):
    random = np.random.default_rng(seed)

    def operand(*matrix):
        own = [1 if random.random() < 0.2 else size for size in batch][random.integers(5) // 4 :]
        return any_view(random, (*own, *matrix), dtype, True)

    left, right = operand(rows, depth), operand(depth, columns)
    out = any_view(random, (*batch, rows, columns), dtype, False)
    expected = np.matmul(left, right, dtype=np.float64) + out * accumulate
    with threads(team):
        batched_product(left, right, out, accumulate)
    close(out, expected, 1 + depth)


@given(sizes, sizes, st.booleans(), floats, teams, seeds)
def test_matrices_times_their_own_columns(rows, depth, accumulate, dtype, team, seed):
    random = np.random.default_rng(seed)
    left, right = noise(random, (2, 1, rows, depth), dtype), noise(random, (3, depth, 1), dtype)
    out = any_view(random, (2, 3, rows, 1), dtype, False)
    expected = np.matmul(left, right, dtype=np.float64) + out * accumulate
    with threads(team):
        batched_product(left, right, out, accumulate)
    close(out, expected, 1 + depth)


@pytest.mark.parametrize("shape", [(7, 5, 3), (7, 0, 3), (101, 1100, 70), (9, 5000, 5)])
@pytest.mark.parametrize("has_finish", [False, True])
@pytest.mark.parametrize("team", [1, 3])
def test_a_product_adds_to_its_output(shape, has_finish, team):
    random, (rows, depth, columns) = np.random.default_rng(0), shape
    shapes = (rows, depth), (depth, columns), (rows, columns), (columns,)
    left, right, out, bias = (noise(random, each, np.float64) for each in shapes)
    expected = out + (np.maximum(left @ right + bias, 0) if has_finish else left @ right)
    with threads(team):
        product(left, right, out, *(bias, activations.relu) * has_finish, accumulate=True)
    close(out, expected, 1 + depth)


@pytest.mark.parametrize(
    "out", [np.empty((2, 3, 4)), np.empty((1, 3, 5)), np.empty((3, 5)), np.empty((2, 3, 5), np.float32)]
)
def test_an_output_of_another_shape_or_type_is_refused(out):
    with pytest.raises(ValueError, match="is not"):
        batched_product(np.ones((2, 3, 4)), np.ones((2, 4, 5)), out)
