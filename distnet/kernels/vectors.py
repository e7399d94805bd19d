"""Loads, stores and operations on whole vector registers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from .runtime.processor import LINE_BYTES, lanes_of
from .runtime.tracing import Pointer, Value, Variable, allocate, builder, call, constant, llvm_type, traced
from .runtime.values import as_value, maximum, minimum, stored_dtype, where

_INT32 = ir.IntType(32)


@traced
def lanes(pointer: Any) -> Any:
    """How many of the pointer's elements fill a vector."""
    return constant(lanes_of(pointer.dtype))


@traced
def shifted(pointer: Any, offset: Any) -> Any:
    return pointer + offset


@traced
def broadcast(pointer: Any, number: Any) -> Any:
    """`number` in every lane of a vector of the pointer's type."""
    return as_value(number).astype(pointer.dtype).splat(lanes_of(pointer.dtype))


def lane_numbers(width: int) -> Value:
    return Value(ir.Constant(ir.VectorType(_INT32, width), list(range(width))), np.dtype(np.int32), width)


def _whole_or_masked(count: Any, width: int, whole: Callable[[], None], masked: Callable[[Any], None]) -> None:
    if count is None:
        whole()
        return
    count = as_value(count)
    with builder().if_else((count >= width).ir, likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            masked((lane_numbers(width) < count).ir)


@traced
def load(pointer: Any, offset: Any, count: Any = None, fill: Any = 0, width: int = 0) -> Any:
    """The vector at `offset`. Lanes from `count` on are not read, and hold `fill`."""
    width = width or lanes_of(pointer.dtype)
    blank = as_value(fill).astype(stored_dtype(pointer.dtype)).splat(width)
    address, alignment = (pointer + offset).cast(blank.ir.type), pointer.dtype.itemsize
    result = Variable(blank)

    def whole() -> None:
        result.value = blank.like(builder().load(address, align=alignment))

    def masked(mask: ir.Value) -> None:
        name = f"llvm.masked.load.{blank.suffix}.p0"
        result.value = blank.like(call(name, blank.ir.type, address, _INT32(alignment), mask, blank.ir))

    _whole_or_masked(count, width, whole, masked)
    return result.value.astype(pointer.dtype)


@traced
def store(pointer: Any, offset: Any, vector: Any, count: Any = None) -> None:
    """Write the first `count` lanes at `offset`, converted to the pointer's type."""
    vector = vector.astype(pointer.dtype).astype(stored_dtype(pointer.dtype))
    address, alignment = (pointer + offset).cast(vector.ir.type), pointer.dtype.itemsize

    def whole() -> None:
        builder().store(vector.ir, address, align=alignment)

    def masked(mask: ir.Value) -> None:
        name = f"llvm.masked.store.{vector.suffix}.p0"
        call(name, ir.VoidType(), vector.ir, address, _INT32(alignment), mask)

    _whole_or_masked(count, vector.lanes, whole, masked)


@traced
def load_as(like: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """Load and convert to a full vector of the type that `like` points to."""
    return load(pointer, offset, count, width=lanes_of(like.dtype)).astype(like.dtype)


@traced
def prefetch_to_write(pointer: Any, offset: Any) -> None:
    prefetch(pointer, offset, write=True)


@traced
def prefetch(pointer: Any, offset: Any, write: bool = False, locality: int = 3) -> None:
    """Start fetching a cache line. Any address is safe."""
    address = (pointer + offset).cast(ir.IntType(8))
    call("llvm.prefetch.p0", ir.VoidType(), address, _INT32(int(write)), _INT32(locality), _INT32(1))


def stack_array(dtype: np.dtype, size: int) -> Pointer:
    space = allocate(ir.ArrayType(llvm_type(stored_dtype(dtype)), size))
    space.align = LINE_BYTES
    return Pointer(builder().bitcast(space, llvm_type(stored_dtype(dtype)).as_pointer()), dtype)


for _function in (where, maximum, minimum):
    traced(_function)


@traced
def first_lanes(vector: Any, count: Any) -> Any:
    """The vector with zeros from lane `count` on."""
    return where(lane_numbers(vector.lanes) < minimum(count, vector.lanes), vector, 0)


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(list(range(half))), vector.shuffle(list(range(half, 2 * half))))
    return Value(builder().extract_element(vector.ir, _INT32(0)), vector.dtype)


@traced
def sum_lanes(vector: Any) -> Any:
    return _fold(vector, lambda left, right: left + right)


@traced
def largest_lane(vector: Any) -> Any:
    return _fold(vector, maximum)


def transpose(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors: interleaving the two halves log2(n) times does it."""
    size, half = len(rows), len(rows) // 2
    low = [lane // 2 + size * (lane % 2) for lane in range(size)]
    high = [pick + half for pick in low]
    for _ in range(size.bit_length() - 1):
        rows = [rows[row].shuffle(picks, rows[row + half]) for row in range(half) for picks in (low, high)]
    return rows
