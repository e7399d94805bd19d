"""Gather, scatter and running sums against NumPy."""

import numpy as np
import pytest
from support.layouts import scattered

from distnet.kernels.indexing import cumulate, gather, scatter_add
from distnet.kernels.runtime import threads

SHAPES = [(1, 50, 1), (3, 7, 1), (2, 9, 3), (1, 300, 130), (700, 5, 16), (0, 4, 2), (2, 0, 5), (2, 4, 0)]
pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])


@pytest.fixture(autouse=True)
def three_threads():
    before = threads.thread_count()
    threads.set_thread_count(3)
    yield
    threads.set_thread_count(before)


def awkward(shape, dtype, rng):
    own = [size if rng.random() < 0.85 else min(size, 1) for size in shape]
    return np.broadcast_to(scattered((rng.normal(size=own) * 9 * (rng.random(own) < 0.4)).astype(dtype), rng), shape)


def cases():
    rng = np.random.default_rng(0)
    for groups, rows, columns in SHAPES:
        for count in (0, 1, 3 * rows) if rows else (0,):
            indices = scattered(rng.integers(max(1, rows), size=(groups, count)), rng)
            yield (groups, rows, columns), (groups, count, columns), indices, rng


def test_gather_takes_each_group_s_rows(dtype):
    for table_shape, shape, indices, rng in cases():
        table, out = awkward(table_shape, dtype, rng), np.ones(shape, dtype)
        gather(table, indices, out)
        np.testing.assert_array_equal(out, table[np.arange(len(table))[:, None], indices])


def test_scatter_add_has_the_bits_of_add_at(dtype):
    for table_shape, shape, indices, rng in cases():
        values, out, expected = awkward(shape, dtype, rng), np.ones(table_shape, dtype), np.zeros(table_shape, dtype)
        scatter_add(values, indices, out)
        np.add.at(expected, (np.arange(len(out))[:, None], indices), values)
        np.testing.assert_array_equal(out, expected)


def test_cumulate_has_the_bits_of_cumsum(dtype):
    for shape, _, _, rng in cases():
        x, out = awkward(shape, dtype, rng), np.ones(shape, dtype)
        cumulate(x, out)
        np.testing.assert_array_equal(out, np.cumsum(x, axis=1, dtype=dtype))
