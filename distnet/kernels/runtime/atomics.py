"""What kernels need to work with other threads and processes."""

from llvmlite import ir

from . import processor
from .tracing import BOOL, INDEX, Pointer, Value, as_value, builder, call, otherwise, when


def read_shared(words: Pointer, index: Value | int) -> Value:
    """Read a word, and after it all that its writer wrote before `write_shared`."""
    return Value(builder().load_atomic((words + index).ir, "acquire", 8), INDEX)


def write_shared(words: Pointer, index: Value | int, value: Value | int) -> None:
    builder().store_atomic(as_value(value).ir, (words + index).ir, "release", 8)


def claim(words: Pointer, index: Value | int, expected: int, value: Value | int) -> Value:
    """Replace the word if it holds `expected`, and say whether it did."""
    outcome = builder().cmpxchg((words + index).ir, as_value(expected).ir, as_value(value).ir, "acq_rel", "acquire")
    return Value(builder().extract_value(outcome, 1), BOOL)


def relax(spins: Value, spins_before_yield: Value | int) -> None:
    """One turn of a loop that waits."""
    with when(spins < spins_before_yield):
        if processor.IS_X86:
            call("llvm.x86.sse2.pause", ir.VoidType())
    with otherwise():
        call("sched_yield", ir.IntType(32))
