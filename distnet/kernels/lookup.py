"""Take rows of a table by number, and add rows into one."""

import math
from typing import Any

import numpy as np

from .runtime.launch import NumbaKernel
from .runtime.processor import LINE_BYTES
from .runtime.tape import launch
from .runtime.threads import share
from .vectors import lanes, load, load_as, prefetch, prefetch_to_write, shifted, store

_BYTES_AHEAD = 4096


@NumbaKernel
def _take(
    task: Any, table: Any, stride: int, numbers: Any, out: Any, rows: int, columns: int, ahead: int, line: int
) -> None:
    for row in range(*share(task, rows)):
        source = shifted(table, numbers[row] * stride)
        # Rows in random order defeat the processor's own prefetcher.
        coming = shifted(table, numbers[min(row + ahead, rows - 1)] * stride)
        prefetch(coming, columns - 1)
        for at in range(0, columns, lanes(out)):
            if at & (line - 1) == 0:
                prefetch(coming, at)
            store(out, row * columns + at, load_as(out, source, at, columns - at), columns - at)


@NumbaKernel
def _add(task: Any, table: Any, table_rows: int, numbers: Any, values: Any, rows: int, columns: int) -> None:
    first, last = share(task, table_rows)
    for row in range(rows):
        if first <= numbers[row] < last:
            target = shifted(table, numbers[row] * columns)
            for at in range(0, columns, lanes(table)):
                value = load(values, row * columns + at, columns - at)
                store(target, at, load(target, at, columns - at) + value, columns - at)


@NumbaKernel
def _put(task: Any, table: Any, first: Any, values: Any, size: int, columns: int) -> None:
    start, stop = share(task, size, 64)
    target = shifted(table, first[0] * columns)
    for at in range(start, stop, lanes(table)):
        prefetch_to_write(target, at + 16 * lanes(table))
        store(target, at, load(values, at, stop - at), stop - at)


def put_rows(table: np.ndarray, first: np.ndarray, values: np.ndarray) -> None:
    """Copy the rows of `values` into contiguous `table`, from the row that `first[0]` names at that time."""
    launch(_put, table, first, values, values.size, values[0].size, work=values.size // 4)


def can_take_from(table: np.ndarray) -> bool:
    dtype = table.dtype
    is_plain = dtype.isnative and (dtype.kind in "iu" or dtype in (np.float32, np.float64))
    return is_plain and table.flags.aligned and table[:1].flags.c_contiguous


def take_rows(table: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> None:
    """`out[...] = table[numbers]`, converted to the type of `out`. The numbers must be in range."""
    columns, stride = math.prod(table.shape[1:]), table.strides[0] // table.itemsize
    ahead = min(16, -(-_BYTES_AHEAD // max(1, columns * table.itemsize)))
    line, work = LINE_BYTES // table.itemsize, numbers.size * 50 + out.size // 2
    launch(_take, table, stride, numbers, out, numbers.size, columns, ahead, line, work=work)


def add_rows(table: np.ndarray, numbers: np.ndarray, values: np.ndarray) -> None:
    """`np.add.at(table, numbers, values)` for a contiguous table."""
    launch(_add, table, len(table), numbers, values, numbers.size, table.shape[1], work=values.size // 4)
