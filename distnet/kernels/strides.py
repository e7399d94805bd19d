"""Read and write vectors along an axis of any stride. Distances here are in bytes."""

from typing import Literal, NamedTuple

import numpy as np
from llvmlite import ir

from .runtime.tracing import Pointer, Value, builder, call, constant, llvm_type
from .runtime.values import BYTE, INDEX, minimum, stored_dtype
from .vectors import lane_numbers

type Spacing = Literal["repeated", "adjacent", "apart"]
_UNALIGNED = ir.IntType(32)(1)


def spacing_of(stride: int, dtype: np.dtype) -> Spacing:
    return "repeated" if stride == 0 else "adjacent" if stride == dtype.itemsize else "apart"


def moved(pointer: Pointer, distance: Value | int) -> Pointer:
    first_byte = Pointer(pointer.cast(llvm_type(BYTE)), BYTE) + distance
    return Pointer(first_byte.cast(llvm_type(stored_dtype(pointer.dtype))), pointer.dtype)


def first_of(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return lane_numbers(lanes) < minimum(count, lanes)


class Line(NamedTuple):
    """Evenly spaced elements. With no lanes, `read` and `write` move one number."""

    first: Pointer
    stride: Value
    spacing: Spacing

    def at(self, index: Value | int) -> Pointer:
        if self.spacing == "apart":
            return moved(self.first, self.stride * index)
        return self.first + (index if self.spacing == "adjacent" else 0)

    def read(self, index: Value | int, lanes: int, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not read."""
        start = self.at(index)
        if not lanes or self.spacing == "repeated":
            return start[0].splat(lanes)
        kind = llvm_type(stored_dtype(start.dtype), lanes)
        zeros = Value(kind(None), stored_dtype(start.dtype), lanes)
        if self.spacing == "apart":
            name, source = f"gather.{zeros.suffix}.v{lanes}p0", self._addresses(start, lanes)
        elif mask is None:
            return zeros.like(builder().load(start.cast(kind), align=1)).astype(start.dtype)
        else:
            name, source = f"load.{zeros.suffix}.p0", start.cast(kind)
        loaded = call(f"llvm.masked.{name}", kind, source, _UNALIGNED, _bits(mask, lanes), zeros.ir)
        return zeros.like(loaded).astype(start.dtype)

    def write(self, index: Value | int, value: Value, mask: Value | None = None) -> None:
        start, lanes = self.at(index), value.lanes
        value = value.astype(start.dtype).astype(stored_dtype(start.dtype))
        if lanes and self.spacing == "apart":
            name, target = f"scatter.{value.suffix}.v{lanes}p0", self._addresses(start, lanes)
        elif mask is None:
            builder().store(value.ir, start.cast(value.ir.type), align=1)
            return
        else:
            name, target = f"store.{value.suffix}.p0", start.cast(value.ir.type)
        call(f"llvm.masked.{name}", ir.VoidType(), value.ir, target, _UNALIGNED, _bits(mask, lanes))

    def _addresses(self, start: Pointer, lanes: int) -> ir.Value:
        numbers = lane_numbers(lanes).astype(INDEX) * self.stride + start.address
        return builder().inttoptr(numbers.ir, ir.VectorType(start.ir.type, lanes))


def _bits(mask: Value | None, lanes: int) -> ir.Value:
    return (constant(True, bool).splat(lanes) if mask is None else mask).ir
