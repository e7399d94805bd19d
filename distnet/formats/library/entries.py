"""The functions that C and Fortran call. They choose a variant and a workspace, and report errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from ...kernels.runtime.atomics import read_shared, write_shared
from ...kernels.runtime.processor import LINE_BYTES
from ...kernels.runtime.tracing import (
    Pointer,
    Value,
    Variable,
    allocate,
    builder,
    call,
    otherwise,
    when,
    where,
)
from .functions import WORD, body_of, declared, return_if, status_of, word_of
from .interface import NEGATIVE_ROWS, WRONG_PROCESSOR, Procedure
from .pool import borrowed, static_words
from .processors import Variant, first_supported
from .variant import symbol_of

_INT, _INT32 = ir.IntType(32), np.dtype(np.int32)
_ADDRESS = ir.IntType(8).as_pointer()
_ALL_EXCEPTIONS_MASKED, _STANDARD_ERROR = 0x1F80, 2


class Entries:
    def __init__(self, name: str, variants: list[Variant], workspace_bytes: int, messages: Sequence[str]) -> None:
        self.module, self.exported = ir.Module(), set[str]()
        self.module.triple, self.module.data_layout = variants[0].triple, str(variants[0].machine().target_data)
        self._name, self._variants, self._workspace_bytes = name, variants, workspace_bytes
        self._message = self._lookup("message", [f"{name}: {each}" for each in (*messages, "no such status")])
        self._chosen = self._choice()
        with body_of(self._exported("instructions", _ADDRESS)):
            names = self._lookup("variant", [*(each.name for each in variants), "none"])
            builder().ret(builder().inttoptr(status_of(names, [status_of(self._chosen, [])]).ir, _ADDRESS))
        with body_of(self._exported("message", _ADDRESS, _INT)) as words:
            builder().ret(builder().inttoptr(status_of(self._message, words).ir, _ADDRESS))

    def _exported(self, ending: str, returns: ir.Type, *arguments: ir.Type) -> ir.Function:
        self.exported.add(symbol := f"{self._name}_{ending}")
        return ir.Function(self.module, ir.FunctionType(returns, arguments), symbol)

    def _text(self, text: str) -> Value:
        content = bytearray(text.encode(errors="replace") + b"\0")
        kind = ir.ArrayType(ir.IntType(8), len(content))
        array = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("text"))
        array.global_constant, array.initializer = True, kind(content)
        return word_of(array)

    def _lookup(self, symbol: str, texts: Sequence[str]) -> ir.Function:
        """From a place to a text's address. The last text stands for all other places."""
        with body_of(function := declared(self.module, f"{symbol}.text", 1)) as (wanted,):
            for place, text in enumerate(texts[:-1]):
                return_if(wanted == place, self._text(text))
            builder().ret(self._text(texts[-1]).ir)
        return function

    def _choice(self) -> ir.Function:
        """Threads that ask at once for the first time all find, and write, the same."""
        with body_of(function := declared(self.module, "choice", 0)):
            known = static_words(self.module, "choice.known", 1)
            with when(read_shared(known, 0) == 0, likely=False):
                write_shared(known, 0, first_supported(self._variants) + 1)
            builder().ret((read_shared(known, 0) - 1).ir)
        return function

    @contextmanager
    def _without_traps(self) -> Iterator[None]:
        """Unused lanes and unchosen branches raise exceptions, which a solver built to trap on them must not see."""
        if self._variants[0].architecture != "x86_64":
            flags = call("llvm.aarch64.get.fpsr", WORD)
            yield
            call("llvm.aarch64.set.fpsr", ir.VoidType(), flags)
            return
        saved, masked = (Pointer(allocate(_INT), _INT32) for _ in range(2))
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), saved.ir)
        with when(saved[0] & _ALL_EXCEPTIONS_MASKED != _ALL_EXCEPTIONS_MASKED, likely=False):
            masked[0] = saved[0] | _ALL_EXCEPTIONS_MASKED
            call("llvm.x86.sse.ldmxcsr", ir.VoidType(), masked.ir)
        yield
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved.ir)

    def _dispatcher(self, procedure: Procedure) -> ir.Function:
        count = len(procedure.arguments) + 2
        with body_of(function := declared(self.module, f"any.{procedure.name}", count)) as (*arrays, rows, workspace):
            chosen, status = status_of(self._chosen, []), Variable(0)
            return_if(rows <= 0, where(rows < 0, NEGATIVE_ROWS, 0))
            return_if(chosen == len(self._variants), WRONG_PROCESSOR)

            def run(memory: Value) -> None:
                for place, variant in enumerate(self._variants):
                    with when(chosen == place):
                        callee = declared(self.module, symbol_of(variant, procedure), count)
                        status.value = status_of(callee, [*arrays, rows, memory])

            with self._without_traps():
                with when(workspace != 0):
                    run(workspace + (LINE_BYTES - 1) & -LINE_BYTES)
                with otherwise(), borrowed(self.module, self._workspace_bytes) as memory:
                    run(memory)
            builder().ret(status.value.ir)
        return function

    def add(self, procedure: Procedure) -> None:
        dispatcher, arrays, name = self._dispatcher(procedure), [_ADDRESS] * len(procedure.arguments), procedure.name
        with body_of(self._exported(name, _INT, *arrays, WORD)) as words:
            builder().ret(status_of(dispatcher, [*words, 0]).astype(_INT32).ir)
        with body_of(self._exported(f"{name}_in", _INT, *arrays, WORD, _ADDRESS)) as words:
            builder().ret(status_of(dispatcher, words).astype(_INT32).ir)
        subroutine = self._exported(f"{name}_fortran", ir.VoidType(), *arrays, _INT, _ADDRESS, _ADDRESS)
        with body_of(subroutine) as (*words, status_address, workspace):
            status = status_of(dispatcher, [*words, workspace])
            with when(status_address != 0):
                Pointer.at(status_address, _INT32)[0] = status
            with otherwise(), when(status != 0):
                self._abort(status_of(self._message, [status]))
            builder().ret_void()

    def _abort(self, message: Value) -> None:
        """As Fortran's own statements do when they are given no status to set."""
        for text in (message, self._text("\n")):
            start = builder().inttoptr(text.ir, _ADDRESS)
            call("write", WORD, _INT(_STANDARD_ERROR), start, call("strlen", WORD, start))
        call("abort", ir.VoidType())
