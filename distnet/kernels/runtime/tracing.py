"""Plain Python that writes LLVM code.

A `@traced` function runs once, while Numba compiles a kernel that calls it. Its arguments are
`Value`s and `Pointer`s whose operators emit instructions, so a Python loop in it unrolls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba learns of these on a cache miss only, so a warm start never imports it.
TRACED: list[Callable[..., Any]] = []
INLINED: list[Callable[..., Any]] = []
_builders: list[ir.IRBuilder] = []

BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)


def traced(function: Function) -> Function:
    """Let kernels call `function`, which computes with `Value`s."""
    TRACED.append(function)
    return function


def inlined(function: Function) -> Function:
    """Let kernels call `function`, which Numba compiles as it does them."""
    INLINED.append(function)
    return function


@contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    _builders.append(into)
    try:
        yield
    finally:
        _builders.pop()


def builder() -> ir.IRBuilder:
    return _builders[-1]


def llvm_type(dtype: np.dtype, lanes: int = 0) -> ir.Type:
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
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")

    def __neg__(self) -> Value:
        return self.like(builder().fneg(self.ir))

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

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
        if llvm_type(source) == llvm_type(target):
            return Value(self.ir, target, self.lanes)
        widens = target.itemsize > source.itemsize or source == BOOL
        if source.kind == "f":
            name = "fptosi" if target.kind != "f" else "fpext" if widens else "fptrunc"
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
    return Value(llvm_type(dtype)(float(number) if dtype.kind == "f" else int(number)), dtype)


def unify(*operands: Any) -> list[Value]:
    """Give all operands the type of the first vector among them, or else of the first `Value`."""
    lead = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    scalars = (x if isinstance(x, Value) else constant(x, lead.dtype) for x in operands)
    return [x.astype(lead.dtype).splat(lead.lanes) for x in scalars]


@dataclass
class Pointer:
    ir: Any
    dtype: np.dtype

    def __add__(self, offset: Value | int) -> Pointer:
        steps = offset.astype(INDEX) if isinstance(offset, Value) else constant(offset)
        return Pointer(builder().gep(self.ir, [steps.ir]), self.dtype)

    def __getitem__(self, offset: Value | int) -> Value:
        return Value(builder().load((self + offset).ir), self.dtype)

    def cast(self, to: ir.Type) -> ir.Value:
        return builder().bitcast(self.ir, to.as_pointer())


class Variable:
    """A value that changes inside `loop` or `when`. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._like, self._slot = initial.like, allocate(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._like(builder().load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


def allocate(kind: ir.Type) -> ir.Value:
    """Stack space, taken once on entry to the function however often this line runs."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder().function.entry_basic_block)
    slot = entry.alloca(kind)
    builder().position_at_end(builder().block)
    return slot


def loop(start: int, stop: Value) -> Iterator[Value]:
    """`for index in loop(start, stop)` emits its body once, as a loop at run time."""
    counter = Variable(constant(start))
    for _ in repeat_while(lambda: counter.value < stop):
        yield counter.value
        counter.value += 1


def set_bits(word: Value) -> Iterator[Value]:
    """`for place in set_bits(word)` emits its body once, as a loop over the ones, lowest first."""
    left = Variable(word)
    for _ in repeat_while(lambda: left.value != 0):
        yield word.like(call(f"llvm.cttz.{word.suffix}", word.ir.type, left.value.ir, ir.IntType(1)(1)))
        left.value &= left.value - 1


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(test).set_metadata("llvm.loop", _never_unroll(builder().module))
    builder().position_at_end(end)


def _never_unroll(module: ir.Module) -> ir.MDValue:
    """Unrolling a loop that already fills the registers spills them."""
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, hint)
    return identity


def outline(function: Callable[..., None], *arguments: Value | Pointer) -> None:
    """Emit `function(*arguments)` as a call to a function of its own, which gets all the registers."""
    module = builder().module
    signature = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
    callee = ir.Function(module, signature, module.get_unique_name("outlined"))
    callee.linkage = "internal"
    callee.attributes.add("noinline")
    with emitting(ir.IRBuilder(callee.append_basic_block())):
        function(*(replace(argument, ir=inner) for argument, inner in zip(arguments, callee.args, strict=True)))
        builder().ret_void()
    builder().call(callee, [argument.ir for argument in arguments])


def when(condition: Value) -> Any:
    """`with when(condition):` emits an `if` at run time."""
    return builder().if_then(condition.ir)
