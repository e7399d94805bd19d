"""Apply a formula to every element of some arrays in one pass, and sum its results by column.

A formula is a `@formula` function of numbers that uses operators and `functions`. Its operands
broadcast as in NumPy and are converted to the type of the first output.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .offsets import offsets, strided
from .runtime.launch import Kernel
from .runtime.processor import lanes_of
from .runtime.tape import empty, launch
from .runtime.tracing import Pointer, Value, Variable, loop, share, where
from .vectors import Count, broadcast, chunks, lanes, load, prefetch_to_write, store

_SUM_CHUNK_ELEMENTS, _MOST_SUM_CHUNKS = 1 << 13, 64
_VECTOR_COST = 3
_BYTES_AHEAD = 1024


@dataclass(frozen=True)
class Summed:
    """An operand that is the sum of `terms[0]`, `terms[1]` and so on, added in that order."""

    terms: np.ndarray


Operand = np.ndarray | Summed | float


def formula[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a function that is traced into a kernel, and so never sees an array."""
    return function


def _at_row(operands: tuple[Any, ...], row: Value) -> tuple[Any, ...]:
    def locate(pointer: Pointer, rows: Pointer, *layout: Any) -> Any:
        is_one_number = len(layout) == 1
        return pointer[rows[row]] if is_one_number else (pointer + rows[row], *layout)

    return tuple(locate(*operand) if isinstance(operand, tuple) else operand for operand in operands)


def _read(operand: Any, dtype: np.dtype, column: Value, count: Count) -> Value:
    width = lanes_of(dtype)
    if isinstance(operand, Value):
        return operand.astype(dtype).splat(width)
    pointer, *layout = operand
    first = load(pointer, column, count, width=width).astype(dtype)
    if not layout:
        return first
    total, (terms, distance) = Variable(first), layout
    for term in loop(1, terms):
        total.value += load(pointer + term * distance, column, count, width=width).astype(dtype)
    return total.value


def _evaluate(function: Any, dtype: np.dtype, inputs: Any, outputs: Any, column: Value, count: Count) -> Any:
    """Store the first results of `function`, and return the rest, or all if none is left."""
    results = function(*(_read(operand, dtype, column, count) for operand in inputs))
    results = results if isinstance(results, tuple) else (results,)
    for (pointer,), result in zip(outputs, results, strict=False):
        store(pointer, column, result, count)
    return results[len(outputs) :] or results


@Kernel
def _map(task: Any, function: Any, inputs: Any, outputs: Any, rows: Value, columns: Value) -> None:
    dtype, by_row = outputs[0][0].dtype, rows >= task[1]
    first, last = share(task, where(by_row, rows, columns), where(by_row, 1, 64))
    start, stop = where(by_row, (0, columns), (first, last))
    for row in loop(*where(by_row, (first, last), (0, rows))):
        sources, targets = _at_row(inputs, row), _at_row(outputs, row)
        for column, count in chunks(start, stop, lanes_of(dtype)):
            if count is None:
                # A line that another core has read, as it has all shared weights, takes long to become writable.
                prefetch_to_write(targets[0][0], column + _BYTES_AHEAD // dtype.itemsize)
            _evaluate(function, dtype, sources, targets, column, count)


@Kernel
def _map_and_sum(
    task: Any, function: Any, dtype: np.dtype, inputs: Any, outputs: Any, sizes: Any, sums: Pointer
) -> None:
    rows, columns, chunk_count, chunk_size = sizes
    for chunk in loop(*share(task, chunk_count)):
        own = sums + chunk * chunk_size
        for at in loop(0, chunk_size, lanes(sums)):
            store(own, at, broadcast(sums, 0))
        for row in loop(*share((chunk, chunk_count), rows)):
            sources, targets = _at_row(inputs, row), _at_row(outputs, row)
            for column, count in chunks(0, columns, lanes_of(dtype)):
                for index, summand in enumerate(_evaluate(function, dtype, sources, targets, column, count)):
                    at = index * columns + column
                    store(own, at, load(own, at, count, width=summand.lanes) + summand, count)


def _arrange(
    inputs: tuple[Operand, ...], outputs: tuple[np.ndarray, ...], shape: tuple[int, ...], most_axes: int
) -> tuple[Any, Any, int, int]:
    """Describe the operands as rows and columns, with up to `most_axes` merged into a row."""
    arrays = [x.terms[0] if isinstance(x, Summed) else x for x in (*inputs, *outputs)]
    views = {
        place: x if x.shape == shape else np.broadcast_to(x, shape)
        for place, x in enumerate(arrays)
        if isinstance(x, np.ndarray)
    }
    repeated: dict[int, bool] = {}
    split, columns = len(shape), 1
    while split > max(0, len(shape) - most_axes):
        if shape[split - 1] > 1:
            strides = {place: view.strides[split - 1] for place, view in views.items()}
            pattern = repeated or {place: stride == 0 for place, stride in strides.items()}
            if any(strides[p] != (0 if pattern[p] else columns * views[p].itemsize) for p in views):
                break
            repeated = pattern
        split -= 1
        columns *= shape[split]

    def describe(place: int, operand: Any) -> Any:
        if place not in views:
            return float(operand)
        located = views[place], offsets(views[place], slice(split))
        if isinstance(operand, Summed):
            return *located, len(operand.terms), operand.terms.strides[0] // operand.terms.itemsize
        is_repeated = place < len(inputs) and (repeated.get(place) or operand.ndim == 0)
        return (*located, None) if is_repeated else located

    described = tuple(describe(place, x) for place, x in enumerate((*inputs, *outputs)))
    return described[: len(inputs)], described[len(inputs) :], math.prod(shape[:split]), columns


def _broadcast_shape(operands: tuple[Operand, ...]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, np.ndarray)))


def update(function: Callable[..., Any], outputs: tuple[np.ndarray, ...], *inputs: Operand) -> None:
    """Write the formula's results into `outputs`, which may also be inputs."""
    like = outputs[0]
    if like.size == 0:
        return
    arranged = _arrange(inputs, outputs, like.shape, like.ndim)
    streams = 1 + sum(isinstance(x, Summed) or np.size(x) > 1 for x in inputs)
    work = _VECTOR_COST * streams * like.size // lanes_of(like.dtype)
    launch(_map, function, *arranged, work=work)


def apply(function: Callable[..., Any], first: np.ndarray, *others: Operand) -> np.ndarray:
    """The formula's result in a new array of the type of `first`."""
    result = empty(_broadcast_shape((first, *others)), first.dtype)
    update(function, (result,), first, *others)
    return result


def sum_columns(
    function: Callable[..., Any],
    first: np.ndarray,
    *others: Operand,
    outputs: tuple[np.ndarray, ...] = (),
    count: int = 1,
) -> Summed:
    """Store the formula's first results in `outputs`; sum the last `count` over all axes but the last.

    A formula with no further results has its outputs summed.
    The sums, of shape `(count, columns)`, are in float64 and do not depend on the thread count.
    """
    shape = _broadcast_shape((first, *others))
    sources, targets, rows, columns = _arrange((first, *others), outputs, shape, 1)
    if columns != shape[-1] and rows:
        raise ValueError("sum_columns needs a contiguous last axis")
    columns = shape[-1]
    parts = max(1, min(rows * columns // _SUM_CHUNK_ELEMENTS, rows // 16, _MOST_SUM_CHUNKS))
    chunk_size = -(-count * columns // 8) * 8
    sums = empty((parts, chunk_size), np.float64)
    work = 2 * _VECTOR_COST * rows * -(-columns // lanes_of(first.dtype)) * (parts > 1)
    launch(_map_and_sum, function, first.dtype, sources, targets, (rows, columns, parts, chunk_size), sums, work=work)
    return Summed(strided(sums, (parts, count, columns), (8 * chunk_size, 8 * columns, 8)))


@formula
def identity(x: Any) -> Any:
    return x


@formula
def add(left: Any, right: Any) -> Any:
    return left + right


@formula
def multiply(left: Any, right: Any) -> Any:
    return left * right


def assign(target: np.ndarray, source: Operand) -> np.ndarray:
    """`target[...] = source`, as a kernel."""
    update(identity, (target,), source)
    return target


def converted(source: np.ndarray | Summed, dtype: DTypeLike) -> np.ndarray:
    """A contiguous copy."""
    shape = source.terms.shape[1:] if isinstance(source, Summed) else source.shape
    return assign(empty(shape, dtype), source)
