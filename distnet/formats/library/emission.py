"""Write recorded steps as LLVM code: direct calls of the kernels, with constant arguments."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from ...kernels.runtime.cache import Code
from ...kernels.runtime.compiler import define, new_module, read_arguments
from ...kernels.runtime.tracing import (
    BOOL,
    INDEX,
    Pointer,
    Value,
    Variable,
    constant,
    llvm_type,
    loop,
    repeat_while,
)
from .folding import GIVEN, STORED
from .functions import body_of, declared, return_if, status_of, word_of
from .interface import Plan, Procedure
from .recorder import Address, Call, Recorder, Step, Stop, whole_lines

_LARGEST_ON_STACK = 1024  # bytes of one array; OpenMP's threads have small stacks
_LARGEST_INLINED_TABLE = 256  # bytes. The optimizer can read these; all variants share one copy of the others.
_MOST_INLINED_CALLS = 32
_ELEMENT_BYTES = {llvm_type(np.dtype(code)): np.dtype(code).itemsize for code in "bhiqfd"}


class Emitter:
    """The module of one variant."""

    def __init__(self, stored: dict[str, bytes]) -> None:
        self.module, self.stored = new_module(), stored
        self.shared: set[str] = set()  # the digests of what the module declares, and does not hold
        self._rooms: dict[Code, int] = {}  # the bytes of each kernel's large arrays
        self.workspace_bytes = 0

    def add(self, symbol: str, plan: Plan) -> None:
        """`status symbol(*arguments, rows, workspace)`, which runs the largest block that fits until no row is left."""
        procedure = plan.procedure
        with body_of(declared(self.module, symbol, len(procedure.arguments) + 2)) as (*arrays, rows, workspace):
            done = Variable(0)
            for size, outputs in plan.blocks.items():
                (recorder := Recorder(self.stored)).record(procedure, size, outputs)
                block = self._block(f"{symbol}.{size}", procedure, recorder, is_inlined=size == 1)
                for _ in repeat_while(lambda size=size: rows - done.value >= size):  # type: ignore[misc]
                    pairs = zip(arrays, procedure.arguments, strict=True)
                    status = status_of(block, [*(start + done.value * x.row_bytes for start, x in pairs), workspace])
                    return_if(status != 0, status)
                    done.value += size

    def _block(self, symbol: str, procedure: Procedure, recorder: Recorder, is_inlined: bool) -> ir.Function:
        """For one row, a kernel spends much of its time on decisions that inlining lets the compiler make."""
        function, calls_to_inline = declared(self.module, symbol, len(procedure.arguments) + 1), list[ir.Instruction]()
        function.linkage = "internal"

        def address(where: Address, turns: Sequence[Value]) -> Value:
            kind, *which = where.base
            base = arrays[which[0]] if kind == GIVEN else self._table(which[0]) if kind == STORED else workspace
            moves = (turn * stride for turn, stride in zip(turns, where.strides, strict=False) if stride)
            return (Pointer.at(base, BOOL) + sum(moves, where.offset)).address

        def word(item: int | Code | Address, turns: Sequence[Value]) -> Value | int:
            if isinstance(item, Code):
                return self._invoked(item)
            return address(item, turns) if isinstance(item, Address) else item

        def emit(steps: Sequence[Step], turns: Sequence[Value]) -> None:
            for step in steps:
                if isinstance(step, Call):
                    words = [workspace + recorder.scratch_bytes, *(word(item, turns) for item in step.words)]
                    calls_to_inline.append(status_of(self._kernel(step), words).ir)
                    self.workspace_bytes = max(self.workspace_bytes, recorder.scratch_bytes + self._rooms[step.code])
                elif isinstance(step, Stop):
                    return_if(Pointer.at(address(step.flag, turns), BOOL)[0], step.status)
                else:
                    for turn in loop(0, step.count):
                        Pointer.at(address(step.turn, ()), INDEX)[0] = turn
                        emit(step.body, (*turns, turn))

        with body_of(function) as (*arrays, workspace):
            emit(recorder.steps, ())
        if is_inlined and len(calls_to_inline) <= _MOST_INLINED_CALLS:
            for call in calls_to_inline:
                call.attributes.add("alwaysinline")
        return function

    def _kernel(self, call: Call) -> ir.Function:
        """`kernel(room, *words)` does all of the work, and keeps its large arrays in `room`."""
        code = call.code
        function = declared(self.module, f"{code.symbol}.whole", 1 + len(call.words))

        def allocator(entry: ir.IRBuilder, kind: ir.Type) -> ir.Value:
            size = kind.count * _ELEMENT_BYTES[kind.element] if isinstance(kind, ir.ArrayType) else 0
            if size <= _LARGEST_ON_STACK:
                return entry.alloca(kind)
            start, self._rooms[code] = self._rooms[code], self._rooms[code] + whole_lines(size)
            return entry.inttoptr(entry.add(function.args[0], constant(start).ir), kind.as_pointer())

        if function.is_declaration:
            function.linkage, function.allocator, self._rooms[code] = "internal", allocator, 0
            with body_of(function) as (_, *words):
                code.function((constant(0), constant(1)), *read_arguments(iter(words), code.signature))
        return function

    def _invoked(self, code: Code) -> Value:
        if code.symbol not in self.module.globals:
            define(self.module, code.function, code.signature, code.symbol).linkage = "internal"
        return word_of(self.module.globals[code.symbol])

    def _table(self, digest: str) -> Value:
        symbol, content = f"{STORED}.{digest}", self.stored[digest]
        if symbol not in self.module.globals:
            table = ir.GlobalVariable(self.module, ir.ArrayType(ir.IntType(8), len(content)), symbol)
            table.global_constant, table.align = True, whole_lines(1)
            if len(content) <= _LARGEST_INLINED_TABLE:
                table.linkage, table.initializer = "private", table.value_type(bytearray(content))
            else:
                self.shared.add(digest)
        return word_of(self.module.globals[symbol])
