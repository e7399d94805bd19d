"""A digest sees any one changed value, and overlooks rounding."""

import json

import numpy as np
import pytest

from distnet.data.digest import differing_columns, digest

SHAPES = [(1, 3), (1,), (7, 5), (65, 1), (1003, 6), (200_001,), (40, 9, 9, 3), (3, 70_000), (5, 3, 200, 200)]


def differ(first, second):
    return differing_columns(json.loads(json.dumps(digest(first))), digest(second))


def of_many_scales(shape, random):
    return (random.normal(size=shape) + 3) * 10.0 ** random.integers(-9, 9, shape[-1] if 1 < shape[-1] < 9 else None)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int64, bool])
def test_one_changed_value_is_seen_wherever_it_is(shape, dtype):
    random = np.random.default_rng(0)
    is_float = np.dtype(dtype).kind == "f"
    values = (of_many_scales(shape, random) if is_float else random.integers(256, size=shape)).astype(dtype)
    for place in (0, values.size - 1, *random.integers(values.size, size=3)):
        changed = values.copy()
        changed.flat[place] = values.flat[place] * 2 if is_float else values.flat[place] ^ True
        assert differ(values, changed), place


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rounding_and_the_layout_in_memory_are_overlooked(shape):
    random = np.random.default_rng(1)
    values = of_many_scales(shape, random)
    single = values.astype(np.float32)
    neighbours = np.nextafter(single, random.choice(np.float32([-np.inf, np.inf]), shape))
    for other in (single, neighbours, np.asfortranarray(values), values.astype(">f8"), values * (1 + 1e-13)):
        assert not differ(values, other)
    pixels = random.integers(256, size=shape)
    assert not any(differ(pixels, pixels.astype(dtype)) for dtype in (np.uint8, np.float16, np.float32))


def test_a_constant_column_may_be_rounded_in_every_row_alike():
    constants = np.broadcast_to(np.random.default_rng(0).uniform(1, 1000, 300), (5000, 300))
    assert not differ(constants, constants.astype(np.float32))


def test_each_column_counts_on_its_own_scale():
    table = np.random.default_rng(0).normal(size=(10_000, 3)) * [1, 1e-12, 1e6]
    table[:, 0] = 1.7e9 + np.arange(10_000)
    assert differ(table, table * [1, 1.01, 1]) == [1]
    assert differ(table, np.add(table, [1, 0, 0])) == [0]
    assert differ(table, table[:, [0, 2, 1]]) == [1, 2]


@pytest.mark.parametrize("axis", [1, 3])
def test_a_faint_channel_counts_whether_channels_are_first_or_last(axis):
    fields = np.random.default_rng(0).normal(size=(30, 8, 8, 2)) * [1e5, 1e-5]
    assert differ(*(np.moveaxis(each, 3, axis).astype(np.float32) for each in (fields, fields * [1, -1])))


def test_any_two_rows_swapped_are_seen():
    labels = np.arange(600)
    for other in range(1, 130):
        swapped = labels.copy()
        swapped[[0, other]] = other, 0
        assert differ(labels, swapped), other


@pytest.mark.parametrize("fill", [np.nan, np.inf, 1e20, 9.96921e36])
def test_fill_values_neither_hide_a_change_nor_count_as_one(fill):
    targets = np.random.default_rng(0).normal(size=1000)
    targets[::7] = fill
    changed, zeroed = targets.copy(), targets.copy()
    changed[1], zeroed[7] = 0, 0
    assert not differ(targets, targets.astype(np.float32))
    assert differ(targets, changed)
    assert differ(zeroed, targets)


def test_a_mask_counts_but_not_what_lies_under_it():
    assert not differ(np.ma.masked_equal([1, 2, -9], -9), np.ma.masked_equal([1, 2, 255], 255))
    assert differ(np.ma.masked_equal([1, 2, 0], 0), np.array([1, 2, 0]))
