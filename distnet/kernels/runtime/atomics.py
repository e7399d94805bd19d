"""What kernels need to work with other threads and processes."""

from typing import Any

from llvmlite import ir

from . import processor
from .tracing import BOOL, INDEX, Pointer, Value, builder, call, traced

_WORD = ir.IntType(64)


@traced
def read_shared(words: Any, index: Any) -> Any:
    """Read a word, and after it all that its writer wrote before `write_shared`."""
    return Value(builder().load_atomic((words + index).ir, "acquire", 8), INDEX)


@traced
def write_shared(words: Any, index: Any, value: Any) -> None:
    builder().store_atomic(value.ir, (words + index).ir, "release", 8)


@traced
def claim(words: Any, index: Any, expected: Any, value: Any) -> Any:
    """Replace the word if it holds `expected`, and say whether it did."""
    outcome = builder().cmpxchg((words + index).ir, expected.ir, value.ir, "acq_rel", "acquire")
    return Value(builder().extract_value(outcome, 1), BOOL)


@traced
def pause() -> None:
    if processor.IS_X86:
        call("llvm.x86.sse2.pause", ir.VoidType())


@traced
def yield_core() -> None:
    call("sched_yield", ir.IntType(32))


@traced
def address_of(words: Any, index: Any) -> Any:
    return Value(builder().ptrtoint((words + index).ir, _WORD), INDEX)


@traced
def call_kernel(record_address: Any, header_words: Any, part: Any, parts: Any) -> None:
    record = Pointer(builder().inttoptr(record_address.ir, _WORD.as_pointer()), INDEX)
    entry = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD, _WORD])
    function = builder().inttoptr(record[0].ir, entry.as_pointer())
    builder().call(function, [(record + header_words).ir, part.ir, parts.ir])
