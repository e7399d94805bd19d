"""Gather, scatter and running sums along the middle axis of arrays of shape (groups, rows, columns)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .fused.operations import COMBINATIONS
from .runtime.arguments import Fixed
from .runtime.launch import Kernel
from .runtime.processor import lanes_of
from .runtime.tape import launch
from .runtime.tracing import Value, Variable, constant, loop, maximum, minimum, quotient, share, when
from .strides import Line, moved, spacing_of
from .vectors import whole_or_masked

_add = COMBINATIONS["sum"]


def _described(array: np.ndarray) -> tuple[Any, ...]:
    is_single = array.ndim == 2 or array.shape[2] == 1
    along = array.itemsize if is_single else array.strides[2]
    return array, *array.strides[:2], along, spacing_of(along, array.dtype)


def _row(array: Any, group: Value, row: Value) -> Line:
    pointer, group_stride, row_stride, stride, spacing = array
    return Line(moved(pointer, group * group_stride + row * row_stride), stride, spacing)


def _lanes(out: np.ndarray) -> int:
    """No lanes at all for a single column."""
    return 0 if out.shape[2] == 1 else lanes_of(np.float32 if out.itemsize < 4 else out.dtype)


def _row_work(out: np.ndarray) -> int:
    return 4 + 4 * out.shape[2] // max(1, _lanes(out))


def _vectors(columns: Value, lanes: int) -> Iterator[tuple[Value | int, Value | None]]:
    """Emits a loop over the places and masks of a row's vectors."""
    if not lanes:
        yield 0, None
        return
    for column in loop(0, columns, lanes):
        for mask in whole_or_masked(columns - column, lanes):
            yield column, mask


def _own_rows(task: Any, groups: Value, rows: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Emits a loop over each group of which this task has rows, with the range of those."""
    start, stop = share(task, groups * rows)
    for group in loop(quotient(start, rows), quotient(stop + rows - 1, rows)):
        yield group, maximum(start - group * rows, 0), minimum(stop - group * rows, rows)


@Kernel
def _gather(task: Any, table: Any, indices: Any, out: Any, shape: Any, lanes: int) -> None:
    groups, rows, columns = shape
    for group, first, last in _own_rows(task, groups, rows):
        for row in loop(first, last):
            source, target = _row(table, group, _row(indices, group, row).first[0]), _row(out, group, row)
            for column, mask in _vectors(columns, lanes):
                target.write(column, source.read(column, lanes, mask), mask)


@Kernel
def _scatter_add(task: Any, values: Any, indices: Any, out: Any, shape: Any, count: Value, lanes: int) -> None:
    groups, rows, columns = shape
    for group, first, last in _own_rows(task, groups, rows):
        for row in loop(first, last):
            for column, mask in _vectors(columns, lanes):
                _row(out, group, row).write(column, constant(0, out[0].dtype).splat(lanes), mask)
        for number in loop(0, count):
            row = _row(indices, group, number).first[0]
            with when((row >= first) & (row < last)):
                source, target = _row(values, group, number), _row(out, group, row)
                for column, mask in _vectors(columns, lanes):
                    value = source.read(column, lanes, mask).astype(target.first.dtype)
                    target.write(column, _add(target.read(column, lanes, mask), value), mask)


@Kernel
def _cumulate(task: Any, x: Any, out: Any, shape: Any, lanes: int) -> None:
    (groups, rows, columns), step = shape, max(1, lanes)
    for group, first, last in _own_rows(task, groups, quotient(columns + step - 1, step)):
        for column in loop(first * step, last * step, step):
            for mask in whole_or_masked(columns - column, lanes) if lanes else [None]:
                total = Variable(constant(0, out[0].dtype).splat(lanes))
                for row in loop(0, rows):
                    value = _row(x, group, row).read(column, lanes, mask).astype(out[0].dtype)
                    total.value = _add(total.value, value)
                    _row(out, group, row).write(column, total.value, mask)


def gather(table: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    """`out[g, i] = table[g, indices[g, i]]`. The indices must be in range."""
    if out.size:
        arrays = map(_described, (table, indices, out))
        launch(_gather, *arrays, out.shape, Fixed(_lanes(out)), work=indices.size * _row_work(out))


def scatter_add(values: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    """Zero `out`, then `out[g, indices[g, i]] += values[g, i]` for each `i` in turn."""
    if out.size:
        groups, rows, columns = out.shape
        # Threads that share a group each read all its indices, which only wide rows repay.
        work = (indices.size + groups * rows) * _row_work(out) * (groups > 1 or columns >= 64)
        arrays = map(_described, (values, indices, out))
        launch(_scatter_add, *arrays, out.shape, indices.shape[1], Fixed(_lanes(out)), work=work)


def cumulate(x: np.ndarray, out: np.ndarray) -> None:
    """`out[...] = np.cumsum(x, axis=1)`. `out` may be `x`."""
    if out.size:
        work = out.shape[0] * out.shape[1] * _row_work(out)
        launch(_cumulate, _described(x), _described(out), out.shape, Fixed(_lanes(out)), work=work)
