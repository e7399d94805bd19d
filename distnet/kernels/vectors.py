"""Loads, stores and operations on whole vector registers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from .runtime.processor import IS_X86, LINE_BYTES, lanes_of
from .runtime.tracing import Variable, allocate, loop, otherwise, when
from .runtime.values import Pointer, Value, as_value, builder, call, llvm_type, maximum, minimum, stored_dtype, where

__all__ = [
    "Count",
    "broadcast",
    "chunks",
    "first_lanes",
    "fold",
    "in_order",
    "lane_numbers",
    "lanes",
    "largest_lane",
    "load",
    "load_as",
    "maximum",
    "minimum",
    "prefetch",
    "prefetch_to_write",
    "stack_array",
    "store",
    "sum_lanes",
    "transpose",
    "where",
    "whole_or_masked",
]

_INT32 = ir.IntType(32)
# The lanes to touch: all if None; those of a mask, which is a vector of bools; or so many, at the price of a branch.
type Count = Value | int | None


def lanes(pointer: Pointer) -> int:
    """How many of the pointer's elements fill a vector."""
    return lanes_of(pointer.dtype)


def broadcast(pointer: Pointer, number: Any) -> Value:
    """`number` in every lane of a vector of the pointer's type."""
    return as_value(number).astype(pointer.dtype).splat(lanes(pointer))


def lane_numbers(width: int) -> Value:
    return Value(ir.Constant(ir.VectorType(_INT32, width), list(range(width))), np.dtype(np.int32), width)


def chunks(start: Value | int, stop: Value, width: int) -> Iterator[tuple[Value, Value | None]]:
    """`for at, count in chunks(...)` emits its body twice: in a loop over whole vectors, then with the rest's mask."""
    rest = (stop - start) & (width - 1)
    whole = stop - rest
    for at in loop(start, whole, width):
        yield at, None
    with when(rest > 0):
        yield whole, lane_numbers(width) < rest


def whole_or_masked(count: Value | int, width: int) -> Iterator[Value | None]:
    """`for mask in whole_or_masked(...)` emits its body twice, and runs the one that suits `count` lanes."""
    with when(as_value(count) >= width, likely=True):
        yield None
    with otherwise():
        yield lane_numbers(width) < count


def load(pointer: Pointer, offset: Value | int, count: Count = None, fill: Any = 0, width: int = 0) -> Value:
    """The vector at `offset`. Lanes beyond `count` are not read, and hold `fill`."""
    dtype, width, source = stored_dtype(pointer.dtype), width or lanes(pointer), pointer + offset
    address = source.cast(llvm_type(dtype, width))
    if count is None:
        return Value(builder().load(address, align=dtype.itemsize), dtype, width).astype(pointer.dtype)
    blank = as_value(fill).astype(dtype).splat(width)
    if isinstance(count, Value) and count.lanes:
        arguments = address, _INT32(dtype.itemsize), count.ir, blank.ir
        return blank.like(call(f"llvm.masked.load.{blank.suffix}.p0", blank.ir.type, *arguments)).astype(pointer.dtype)
    result = Variable(blank.astype(pointer.dtype))
    for mask in whole_or_masked(count, width):
        result.value = load(source, 0, mask, fill, width)
    return result.value


def store(pointer: Pointer, offset: Value | int, vector: Value, count: Count = None) -> None:
    """Write the lanes within `count` at `offset`, converted to the pointer's type."""
    vector, target = vector.astype(pointer.dtype).astype(stored_dtype(pointer.dtype)), pointer + offset
    address, alignment = target.cast(vector.ir.type), pointer.dtype.itemsize
    if count is None:
        builder().store(vector.ir, address, align=alignment)
    elif isinstance(count, Value) and count.lanes:
        call(f"llvm.masked.store.{vector.suffix}.p0", ir.VoidType(), vector.ir, address, _INT32(alignment), count.ir)
    else:
        for mask in whole_or_masked(count, vector.lanes):
            store(target, 0, vector, mask)


def load_as(like: Pointer, pointer: Pointer, offset: Value | int, count: Count) -> Value:
    """Load and convert to a full vector of the type that `like` points to."""
    return load(pointer, offset, count, width=lanes(like)).astype(like.dtype)


def prefetch_to_write(pointer: Pointer, offset: Value | int) -> None:
    prefetch(pointer, offset, write=True)


def prefetch(pointer: Pointer, offset: Value | int, write: bool = False, locality: int = 3) -> None:
    """Start fetching a cache line. Any address is safe."""
    address = (pointer + offset).cast(ir.IntType(8))
    call("llvm.prefetch.p0", ir.VoidType(), address, _INT32(int(write)), _INT32(locality), _INT32(1))


def in_order(vector: Value) -> Value:
    """Have it computed before any later load. LLVM would gather the loads, and run out of registers."""
    signature = ir.FunctionType(vector.ir.type, [vector.ir.type])
    return vector.like(builder().asm(signature, "", "=v,0" if IS_X86 else "=w,0", [vector.ir], side_effect=True))


def stack_array(dtype: np.dtype, size: int) -> Pointer:
    element = llvm_type(stored_dtype(dtype))
    space = allocate(ir.ArrayType(element, size))
    space.align = LINE_BYTES
    return Pointer(builder().bitcast(space, element.as_pointer()), dtype)


def first_lanes(vector: Value, count: Count) -> Value:
    """The vector with zeros beyond `count`."""
    if count is None:
        return vector
    is_mask = isinstance(count, Value) and count.lanes
    return where(as_value(count) if is_mask else lane_numbers(vector.lanes) < minimum(count, vector.lanes), vector, 0)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(list(range(half))), vector.shuffle(list(range(half, 2 * half))))
    return Value(builder().extract_element(vector.ir, _INT32(0)), vector.dtype)


def sum_lanes(vector: Value) -> Value:
    return fold(vector, lambda left, right: left + right)


def largest_lane(vector: Value) -> Value:
    return fold(vector, maximum)


def _interleaved(rows: list[Value], unit: int, span: int) -> list[Value]:
    """Transpose squares of `span` lanes, made of units. Interleaving the two halves log2(n) times does it."""
    size, half = rows[0].lanes, len(rows) // 2
    places = np.arange(2 * size).reshape(2, size // span, 2, half, unit).transpose(2, 1, 3, 0, 4)
    for _ in range(half.bit_length()):
        rows = [rows[row].shuffle(picks.ravel().tolist(), rows[row + half]) for row in range(half) for picks in places]
    return rows


def transpose(rows: list[Value]) -> list[Value]:
    """A square of vectors: first within each 16 bytes, where shuffles are cheap, and then those as a whole."""
    size, part = len(rows), 16 // rows[0].dtype.itemsize
    rows = [row for top in range(0, size, part) for row in _interleaved(rows[top : top + part], 1, part)]
    for first in range(part if size > part else 0):
        rows[first::part] = _interleaved(rows[first::part], part, size)
    return rows
