"""Plain Python that writes LLVM code.

A kernel's function runs once, when it is compiled. Its arguments are `Value`s and `Pointer`s whose operators
emit instructions. So Python's `for` unrolls and its `if` specializes, while `loop` and `when` act at run time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from .values import (
    BOOL,
    INDEX,
    Pointer,
    Value,
    as_value,
    builder,
    call,
    constant,
    emitting,
    libm,
    llvm_type,
    maximum,
    minimum,
    quotient,
    unify,
    where,
)

__all__ = [
    "BOOL",
    "INDEX",
    "Pointer",
    "Value",
    "Variable",
    "allocate",
    "as_value",
    "builder",
    "call",
    "constant",
    "emitting",
    "invoke",
    "libm",
    "llvm_type",
    "loop",
    "maximum",
    "minimum",
    "otherwise",
    "outline",
    "quotient",
    "repeat_while",
    "set_bits",
    "share",
    "unify",
    "when",
    "where",
]

_WORD = llvm_type(INDEX)
ENTRY = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD, _WORD])  # arguments, part, parts


class Variable:
    """A value or a pointer that changes inside `loop` or `when`. It keeps its type, and lives in a register."""

    def __init__(self, initial: Any) -> None:
        self._initial = initial if isinstance(initial, Pointer) else as_value(initial)
        self._slot = allocate(self._initial.ir.type)
        self.value = self._initial

    @property
    def value(self) -> Any:
        return self._initial.like(builder().load(self._slot))

    @value.setter
    def value(self, value: Any) -> None:
        if isinstance(self._initial, Value):
            value = as_value(value).astype(self._initial.dtype).splat(self._initial.lanes)
        builder().store(value.ir, self._slot)


def allocate(kind: ir.Type) -> ir.Value:
    """Stack space, taken once on entry to the function however often this line runs.

    A function with an `allocator` decides for itself where the space lies.
    """
    entry = ir.IRBuilder()
    entry.position_at_start(builder().function.entry_basic_block)
    slot = vars(builder().function).get("allocator", ir.IRBuilder.alloca)(entry, kind)
    builder().position_at_end(builder().block)
    return slot


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`for index in loop(start, stop, step)` emits its body once, as a loop at run time. The step is positive."""
    first = as_value(start).astype(INDEX)
    with when(first < stop):
        before, body = builder().block, builder().append_basic_block()
        builder().branch(body)
        builder().position_at_end(body)
        index = first.like(builder().phi(first.ir.type))
        yield index
        following, end = index + step, builder().append_basic_block()
        index.ir.add_incoming(first.ir, before)
        index.ir.add_incoming(following.ir, builder().block)
        builder().cbranch((following < stop).ir, body, end)
        builder().position_at_end(end)


def set_bits(word: Value) -> Iterator[Value]:
    """`for place in set_bits(word)` emits its body once, as a loop over the ones, lowest first."""
    left = Variable(word)
    for _ in repeat_while(lambda: left.value != 0):
        yield word.like(call(f"llvm.cttz.{word.suffix}", word.ir.type, left.value.ir, ir.IntType(1)(1)))
        left.value &= left.value - 1


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat_while(lambda: ...)` emits its body once, as a `while` at run time."""
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(end)


@contextmanager
def when(condition: Value | bool, likely: bool | None = None) -> Iterator[None]:
    """`with when(condition):` emits an `if` at run time."""
    body, end = builder().append_basic_block(), builder().append_basic_block()
    branch = builder().cbranch(as_value(condition).astype(BOOL).ir, body, end)
    if likely is not None:
        branch.set_weights([99, 1] if likely else [1, 99])
    builder().position_at_end(body)
    yield
    builder().branch(end)
    builder().position_at_end(end)
    end.skipping_branch = branch


@contextmanager
def otherwise() -> Iterator[None]:
    """`with otherwise():` straight after the block of a `when` emits its `else`."""
    end, body = builder().block, builder().append_basic_block()
    if end.instructions or "skipping_branch" not in vars(end):
        raise SyntaxError("otherwise() must come straight after the block of a when()")
    vars(end).pop("skipping_branch").replace_usage(end, body)
    builder().position_at_end(body)
    yield
    builder().branch(end)
    builder().position_at_end(end)


def share(task: Any, count: Any, multiple: Any = 1) -> tuple[Value, Value]:
    """The range of `count` items that falls to `task`, a `(part, parts)`, cut at a multiple of `multiple`."""
    part, parts = task
    groups = quotient(count + (multiple - 1), multiple)
    return quotient(groups * part, parts) * multiple, minimum(count, quotient(groups * (part + 1), parts) * multiple)


def outline(function: Callable[..., None], *arguments: Any) -> None:
    """Emit `function(*arguments)` as a call to a function of its own, which gets all the registers.

    Arguments other than values, pointers and tuples of them are compiled in. Calls that agree in those share the code.
    """
    module, passed = builder().module, list(_leaves(arguments))
    callees = vars(module).setdefault("outlined", {})
    key = function, _replaced(arguments, ((type(x), x.dtype, x.ir.type) for x in passed))
    if key not in callees:
        signature = ir.FunctionType(ir.VoidType(), [x.ir.type for x in passed])
        callee = callees[key] = ir.Function(module, signature, module.get_unique_name("outlined"))
        callee.linkage = "internal"
        callee.attributes.add("noinline")
        callee.attributes.add("nounwind")
        with emitting(ir.IRBuilder(callee.append_basic_block())):
            function(*_replaced(arguments, (x.like(inner) for x, inner in zip(passed, callee.args, strict=True))))
            builder().ret_void()
    builder().call(callees[key], [x.ir for x in passed])


def invoke(address: Value, *arguments: Any) -> None:
    """Call another kernel's `code`, which all its callers share. Leave out the arguments that it has compiled in."""
    words = [x.address if isinstance(x, Pointer) else as_value(x).view(INDEX) for x in _leaves(arguments, int)]
    record = Pointer(builder().bitcast(allocate(ir.ArrayType(_WORD, len(words))), _WORD.as_pointer()), INDEX)
    for place, word in enumerate(words):
        record[place] = word
    call_entry(address, record, 0, 1)


def call_entry(address: Value, arguments: Pointer, part: Value | int, parts: Value | int) -> None:
    function = builder().inttoptr(address.ir, ENTRY.as_pointer())
    builder().call(function, [arguments.ir, as_value(part).ir, as_value(parts).ir])


def _leaves(item: Any, *also: type) -> Iterator[Any]:
    if isinstance(item, tuple):
        for member in item:
            yield from _leaves(member, *also)
    elif isinstance(item, (Value, Pointer, *also)):
        yield item


def _replaced(item: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(item, tuple):
        return tuple_like(item, [_replaced(member, leaves) for member in item])
    return next(leaves) if isinstance(item, Value | Pointer) else item


def tuple_like(model: tuple[Any, ...], members: list[Any]) -> Any:
    """A named tuple keeps its names."""
    return tuple.__new__(type(model), members)
