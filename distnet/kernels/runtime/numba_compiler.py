"""Compile a kernel with Numba into object code that needs neither Numba nor Python to run."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.np.numpy_support import as_dtype

from . import processor, tracing
from .arguments import FLOAT, INTEGER
from .tracing import Pointer, Value

_OPTIONS = {"error_model": "numpy", "forceinline": True}
_C_LIBRARY = {"log", "logf", "memcpy", "memmove", "memset", "sched_yield", "sqrt", "sqrtf"}
_OPERATORS = ("add", "iadd", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge", "or_")
# Numba's convention puts the result and the exception first. Its own C wrapper calls into Python.
_C_ENTRY = """
declare i32 @numba_entry(ptr, ptr, ptr, i64, i64)
define void @SYMBOL(ptr %arguments, i64 %part, i64 %parts) {
  %result = alloca ptr
  %exception = alloca ptr
  %status = call i32 @numba_entry(ptr %result, ptr %exception, ptr %arguments, i64 %part, i64 %parts)
  ret void
}
"""


class VectorType(types.Type):
    def __init__(self, dtype: np.dtype, lanes: int) -> None:
        self.element, self.lanes = dtype, lanes
        super().__init__(f"vector({dtype}, {lanes})")


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, tracing.llvm_type(kind.element, kind.lanes))


def _wrap(kind: Any, value: ir.Value) -> Any:
    """What a traced function sees for a value of Numba's type `kind`."""
    if isinstance(kind, types.BaseTuple):
        kinds: Any = kind
        return tuple(_wrap(item, tracing.builder().extract_value(value, index)) for index, item in enumerate(kinds))
    if isinstance(kind, VectorType):
        return Value(value, kind.element, kind.lanes)
    if isinstance(kind, types.CPointer):
        return Pointer(value, as_dtype(kind.dtype))
    if isinstance(kind, types.Function):
        return kind.typing_key
    return None if kind == types.none else Value(value, as_dtype(kind))


def _type_of(result: Any) -> Any:
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in result])
    if isinstance(result, Pointer):
        return types.CPointer(numba.from_dtype(result.dtype))
    if isinstance(result, Value):
        scalar = numba.from_dtype(result.dtype)
        return VectorType(result.dtype, result.lanes) if result.lanes else scalar
    if result is None:
        return types.none
    return _context().typing_context.resolve_value_type(result)


def _unwrap(result: Any) -> ir.Value:
    if isinstance(result, tuple):
        items = [_unwrap(item) for item in result]
        return _context().make_tuple(tracing.builder(), _type_of(result), items)
    return result.ir if isinstance(result, Value | Pointer) else _context().get_dummy_value()


def _context() -> Any:
    return numba.core.registry.cpu_target.target_context


def _teach(function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    """Make `function` a Numba intrinsic. A dry run of it gives its return type."""

    @functools.cache
    def return_type(kinds: tuple[Any, ...]) -> Any:
        arguments = [_context().get_value_type(kind) for kind in kinds]
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), arguments), "dry_run")
        with tracing.emitting(ir.IRBuilder(scratch.append_basic_block())):
            return _type_of(function(*map(_wrap, kinds, scratch.args)))

    class Template(numba.core.typing.templates.AbstractTemplate):
        key = function

        def generic(self, kinds: tuple[Any, ...], _keywords: Any) -> Any:
            if patterns and not any(isinstance(kind, VectorType) for kind in kinds):
                return None
            plain = tuple(map(types.unliteral, kinds))
            return return_type(plain)(*plain)

    def emit(_context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        with tracing.emitting(builder):
            return _unwrap(function(*map(_wrap, signature.args, arguments)))

    numba.core.typing.templates.infer_global(function, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        extending.lower_builtin(function, *pattern)(emit)


for _name in _OPERATORS:
    _teach(getattr(operator, _name), (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType))


def _read_arguments(record: Pointer, signature: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inverse of `launch._pack`: each array, integer and float is one 64-bit word."""
    words = iter(range(1 << 30))

    def read(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return tuple(map(read, kind))
        if isinstance(kind, np.dtype):
            address = tracing.llvm_type(kind).as_pointer()
            return Pointer(tracing.builder().inttoptr(record[next(words)].ir, address), kind)
        if kind is INTEGER or kind is FLOAT:
            return record[next(words)].view(kind.value)
        return kind

    return read(signature)


def compile_kernel(function: Callable[..., None], signature: tuple[Any, ...], symbol: str) -> bytes:
    """Object code that defines `void symbol(int64 *arguments, int64 part, int64 parts)`."""
    read = tracing.traced(lambda record: _read_arguments(record, signature))
    while tracing.TRACED:
        _teach(tracing.TRACED.pop())
    while tracing.INLINED:
        extending.register_jitable(**_OPTIONS)(tracing.INLINED.pop())
    _context().refresh()
    bare: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    body = numba.njit(**bare)(function)

    @numba.njit(types.void(types.CPointer(types.int64), types.int64, types.int64), **bare)
    def entry(record: Any, part: int, parts: int) -> None:
        body((part, parts), *read(record))

    compiled: Any = entry.overloads[entry.signatures[0]]
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    module.get_function(compiled.fndesc.mangled_name).name = "numba_entry"
    module.link_in(llvm.parse_assembly(_C_ENTRY.replace("SYMBOL", symbol)))
    return _standalone(module, symbol)


def _standalone(module: llvm.ModuleRef, symbol: str) -> bytes:
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    machine = processor.target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # An unresolved symbol would end the process when the code is loaded.
    needed = {value.name for value in module.functions if value.is_declaration}
    if foreign := {name for name in needed - _C_LIBRARY if not name.startswith("llvm.")}:
        raise RuntimeError(f"kernel {symbol} needs Python or Numba to run: it calls {sorted(foreign)}")
    return machine.emit_object(module)
