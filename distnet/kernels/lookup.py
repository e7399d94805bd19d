"""Take rows of a table by number, and put rows into one."""

import math
from typing import Any

import numpy as np

from .runtime.launch import Kernel
from .runtime.processor import LINE_BYTES
from .runtime.tape import launch
from .runtime.tracing import Pointer, Value, loop, minimum, share, when
from .vectors import chunks, lanes, load_as, prefetch, prefetch_to_write, store

_BYTES_AHEAD = 4096


@Kernel
def _take(task: Any, table: Pointer, stride: Value, numbers: Pointer, out: Pointer, sizes: Any) -> None:
    (rows, columns, ahead), line = sizes, LINE_BYTES // table.dtype.itemsize
    for row in loop(*share(task, rows)):
        source, target = table + numbers[row] * stride, out + row * columns
        # Rows in random order defeat the processor's own prefetcher.
        coming = table + numbers[minimum(row + ahead, rows - 1)] * stride
        prefetch(coming, columns - 1)
        for at, count in chunks(0, columns, lanes(out)):
            with when(line <= lanes(out) or at % line == 0):
                prefetch(coming, at)
            store(target, at, load_as(out, source, at, count), count)


@Kernel
def _put(task: Any, table: Pointer, first: Pointer, values: Pointer, size: Value, columns: Value) -> None:
    target = table + first[0] * columns
    for at, count in chunks(*share(task, size, 64), lanes(table)):
        prefetch_to_write(target, at + 16 * lanes(table))
        store(target, at, load_as(table, values, at, count), count)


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
    work = numbers.size * 50 + out.size // 2
    launch(_take, table, stride, numbers, out, (numbers.size, columns, ahead), work=work)
