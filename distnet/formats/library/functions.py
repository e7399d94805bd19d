"""Write whole functions of LLVM code with `kernels.runtime.tracing`. Addresses and counts pass as 64-bit words."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from ...kernels.runtime.tracing import INDEX, Value, as_value, builder, emitting, llvm_type, when

WORD = llvm_type(INDEX)


def declared(module: ir.Module, symbol: str, words: int) -> ir.Function:
    """A function of so many 64-bit words, which returns a status."""
    return module.globals.get(symbol) or ir.Function(module, ir.FunctionType(WORD, [WORD] * words), symbol)


@contextmanager
def body_of(function: ir.Function) -> Iterator[list[Value]]:
    """Emit into a function, given its arguments as words. It returns 0 unless the block has returned."""
    function.attributes.add("nounwind")
    with emitting(ir.IRBuilder(function.append_basic_block())):
        yield [word_of(argument) for argument in function.args]
        if not builder().block.is_terminated:
            builder().ret(function.ftype.return_type(0))


def word_of(value: ir.Value) -> Value:
    convert = builder().ptrtoint if value.type.is_pointer else builder().sext
    return Value(convert(value, WORD), INDEX)


def status_of(function: ir.Function, words: Sequence[Value | int]) -> Value:
    return Value(builder().call(function, [as_value(word).ir for word in words]), INDEX)


def return_if(condition: Value, status: Value | int) -> None:
    with when(condition, likely=False):
        builder().ret(as_value(status).ir)
        builder().position_at_end(builder().append_basic_block())
