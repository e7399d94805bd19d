"""Numbers, vectors and pointers whose operators emit LLVM instructions."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

BOOL, BYTE, INDEX, DOUBLE = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int64), np.dtype(np.float64)
_builders: list[ir.IRBuilder] = []


@contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    _builders.append(into)
    try:
        yield
    finally:
        _builders.pop()


def builder() -> ir.IRBuilder:
    return _builders[-1]


@functools.cache
def llvm_type(dtype: np.dtype, lanes: int = 0) -> ir.Type:
    if dtype.kind not in "biuf" or dtype.char in "eg" or not dtype.isnative:
        raise TypeError(f"kernels compute with bools, integers, float32 and float64, not with {dtype}")
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def call(name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a function of the C library."""
    module = builder().module
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return builder().call(function, arguments)


def _arithmetic(floating: str, signed: str, unsigned: str = "", swap: bool = False) -> Any:
    def operate(self: Value, other: Any) -> Value:
        left, right = unify(other, self) if swap else unify(self, other)
        if not signed and left.dtype.kind != "f":
            left, right = left.astype(DOUBLE), right.astype(DOUBLE)
        if left.dtype.kind == "f":
            # Fused multiply-add is the only liberty taken: NaN and infinity keep their meaning.
            return left.like(getattr(builder(), floating)(left.ir, right.ir, flags=["contract"]))
        name = unsigned if unsigned and left.dtype.kind == "u" else signed
        return left.like(getattr(builder(), name)(left.ir, right.ir))

    return operate


def _comparison(sign: str) -> Any:
    def compare(self: Value, other: Any) -> Value:
        left, right = unify(self, other)
        floating = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned")
        return Value(getattr(builder(), name)(sign, left.ir, right.ir), BOOL, left.lanes)

    return compare


@dataclass(eq=False)
class Value:
    """A number in a register, or a vector of `lanes` numbers."""

    ir: Any
    dtype: np.dtype
    lanes: int = 0

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")
    __array_ufunc__ = None  # so that NumPy's numbers leave the operation to this class

    def __floordiv__(self, other: Any) -> Value:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Value:
        return _divide(other, self)[0]

    def __mod__(self, other: Any) -> Value:
        return _divide(self, other)[1]

    def __rmod__(self, other: Any) -> Value:
        return _divide(other, self)[1]

    def __neg__(self) -> Value:
        return self.like(builder().fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; use where() or when()")

    @property
    def suffix(self) -> str:
        """The type as LLVM spells it in an intrinsic's name."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def like(self, instruction: ir.Value) -> Value:
        return Value(instruction, self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Any) -> Value:
        operands = [operand.ir for operand in unify(self, *others)]
        return self.like(call(f"llvm.{name}.{self.suffix}", self.ir.type, *operands))

    def view(self, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        return Value(builder().bitcast(self.ir, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def astype(self, dtype: DTypeLike) -> Value:
        source, target = self.dtype, np.dtype(dtype)
        if source == target or llvm_type(source) == llvm_type(target):
            return Value(self.ir, target, self.lanes)
        if target == BOOL:
            return self != 0
        widens = target.itemsize > source.itemsize or source == BOOL
        if source.kind == "f":
            name = {"i": "fptosi", "u": "fptoui"}.get(target.kind, "fpext" if widens else "fptrunc")
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunc" if not widens else "sext" if source.kind == "i" else "zext"
        converted = getattr(builder(), name)(self.ir, llvm_type(target, self.lanes))
        return Value(converted, target, self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        blank = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        first = builder().insert_element(blank, self.ir, ir.IntType(32)(0))
        return Value(first, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, picks: list[int], other: Value | None = None) -> Value:
        """Pick lanes by number; those of `other` count on from this vector's."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks)
        picked = builder().shuffle_vector(self.ir, (self if other is None else other).ir, mask)
        return Value(picked, self.dtype, len(picks))


def constant(number: Any, dtype: DTypeLike = INDEX) -> Value:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return Value(llvm_type(dtype)(float(dtype.type(number))), dtype)
    return Value(llvm_type(dtype)(int(bool(number) if dtype == BOOL else number)), dtype)


def as_value(number: Any) -> Value:
    """A `Value` as it is, and a Python number as a bool, an int64 or a float64."""
    if isinstance(number, Value):
        return number
    is_bool, is_float = isinstance(number, bool | np.bool), isinstance(number, float | np.floating)
    return constant(number, BOOL if is_bool else DOUBLE if is_float else INDEX)


def _rank(value: Value) -> tuple[int, int]:
    return value.lanes, 16 if value.dtype.kind == "f" else 0 if value.dtype == BOOL else value.dtype.itemsize


def unify(*operands: Any) -> list[Value]:
    """Give all operands one type: a vector's before a number's, then the first float's, then the widest integer's.

    Python numbers take that type, except that a Python float turns integers into float64.
    """
    lead = max([x for x in operands if isinstance(x, Value)] or map(as_value, operands), key=_rank)
    has_float = any(isinstance(x, float | np.floating) for x in operands)
    dtype = DOUBLE if has_float and lead.dtype.kind != "f" else lead.dtype
    return [(x.astype(dtype) if isinstance(x, Value) else constant(x, dtype)).splat(lead.lanes) for x in operands]


def where(condition: Value, if_true: Any, if_false: Any) -> Any:
    """Choose between two numbers, vectors or pointers, or between two tuples of them."""
    if isinstance(if_true, tuple):
        return tuple(where(condition, *pair) for pair in zip(if_true, if_false, strict=True))
    if isinstance(if_true, Pointer):
        return if_true.like(builder().select(condition.ir, if_true.ir, if_false.ir))
    if_true, if_false = unify(if_true, if_false)
    width = max(condition.lanes, if_true.lanes)
    chosen = builder().select(condition.ir, if_true.splat(width).ir, if_false.splat(width).ir)
    return Value(chosen, if_true.dtype, width)


def maximum(value: Any, floor: Any) -> Any:
    """The larger of the two. A NaN in `value` stays."""
    value, floor = unify(value, floor)
    return where(value < floor, floor, value)


def minimum(value: Any, ceiling: Any) -> Any:
    """The smaller of the two. A NaN in `value` stays."""
    value, ceiling = unify(value, ceiling)
    return where(value > ceiling, ceiling, value)


def _divide(dividend: Any, divisor: Any) -> tuple[Value, Value]:
    """NumPy's `divmod` for integers: it rounds down, and gives zeros where the processor would trap."""
    left, right = unify(dividend, divisor)
    if left.dtype.kind == "f":
        raise TypeError("in a kernel, // and % take integers")
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        return left >> (divisor.bit_length() - 1), left & (divisor - 1)
    if left.dtype.kind != "i":
        whole = quotient(left, maximum(right, 1))
        return where(right == 0, (0, 0), (whole, left - whole * right))
    traps = (right == 0) | (right == -1)
    whole = where(traps, left * right, left.like(builder().sdiv(left.ir, where(traps, 1, right).ir)))
    rest = where(traps, 0, left - whole * right)
    return where((rest != 0) & ((rest ^ right) < 0), (whole - 1, rest + right), (whole, rest))


def quotient(dividend: Any, divisor: Any) -> Value:
    """`dividend // divisor` in one instruction, where neither is negative and the divisor is not zero."""
    left, right = unify(dividend, divisor)
    return left.like(builder().udiv(left.ir, right.ir))


def libm(name: str, *arguments: Any) -> Value:
    """A function of floats from the C library, such as `"log"` or `"atan2"`, called for each lane."""
    first, *_ = operands = unify(*arguments)
    name, element = name + "f" * (first.dtype.itemsize == 4), llvm_type(first.dtype)
    if not first.lanes:
        return first.like(call(name, element, *(x.ir for x in operands)))
    result = first.ir
    for lane in map(ir.IntType(32), range(first.lanes)):
        number = call(name, element, *(builder().extract_element(x.ir, lane) for x in operands))
        result = builder().insert_element(result, number, lane)
    return first.like(result)


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """A bool is a bit in a register and a byte in memory."""
    return BYTE if dtype == BOOL else dtype


@dataclass
class Pointer:
    """An array's first element. Offsets count elements, and nothing checks them."""

    ir: Any
    dtype: np.dtype

    @classmethod
    def at(cls, address: Value, dtype: np.dtype) -> Pointer:
        return cls(builder().inttoptr(address.ir, llvm_type(stored_dtype(dtype)).as_pointer()), dtype)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, llvm_type(INDEX)), INDEX)

    def like(self, instruction: ir.Value) -> Pointer:
        return Pointer(instruction, self.dtype)

    def __add__(self, offset: Value | int) -> Pointer:
        if not isinstance(offset, Value) and offset == 0:
            return self
        return self.like(builder().gep(self.ir, [as_value(offset).astype(INDEX).ir]))

    def __getitem__(self, offset: Value | int) -> Value:
        return Value(builder().load((self + offset).ir, align=1), stored_dtype(self.dtype)).astype(self.dtype)

    def __setitem__(self, offset: Value | int, number: Any) -> None:
        stored = as_value(number).astype(self.dtype).astype(stored_dtype(self.dtype))
        builder().store(stored.ir, (self + offset).ir, align=1)

    def __iter__(self) -> Iterator[Value]:
        raise TypeError("a pointer has no length; use loop()")

    def cast(self, to: ir.Type) -> ir.Value:
        return builder().bitcast(self.ir, to.as_pointer())
