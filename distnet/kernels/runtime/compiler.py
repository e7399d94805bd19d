"""Trace a kernel's function into LLVM code, and compile that into an object file."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from . import processor
from .arguments import FLOAT, INTEGER, Fixed
from .tracing import ENTRY, INDEX, Pointer, Value, builder, emitting, tuple_like

_machine = functools.cache(processor.target_machine)


def read_arguments(words: Iterator[Value], signature: tuple[Any, ...]) -> Any:
    """The inverse of `arguments.pack`."""

    def read(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return tuple_like(kind, [read(member) for member in kind])
        if isinstance(kind, np.dtype):
            return Pointer.at(next(words), kind)
        if kind is INTEGER or kind is FLOAT:
            return next(words).view(kind.value)
        return kind.value if isinstance(kind, Fixed) else kind

    return read(signature)


def new_module() -> ir.Module:
    module = ir.Module()
    module.triple, module.data_layout = processor.TRIPLE, str(_machine().target_data)
    return module


def define(module: ir.Module, function: Callable[..., None], signature: tuple[Any, ...], symbol: str) -> ir.Function:
    """Add `void symbol(int64 *arguments, int64 part, int64 parts)`."""
    entry = ir.Function(module, ENTRY, symbol)
    entry.attributes.add("nounwind")
    record, *task = entry.args
    with emitting(ir.IRBuilder(entry.append_basic_block())):
        words = (Pointer(record, INDEX)[index] for index in itertools.count())
        function(tuple(Value(x, INDEX) for x in task), *read_arguments(words, signature))
        builder().ret_void()
    return entry


def _trace(function: Callable[..., None], signature: tuple[Any, ...], symbol: str) -> ir.Module:
    define(module := new_module(), function, signature, symbol)
    # An unresolved symbol would end the process when the code is loaded.
    needed = (each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm."))
    if missing := [name for name in needed if not llvm.address_of_symbol(name)]:
        raise NameError(f"kernel {symbol} calls {missing}, which the C library lacks")
    return module


def _optimize(module: llvm.ModuleRef) -> None:
    """Kernels come vectorized, unrolled and inlined, so a few passes do all that the standard pipeline would."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))


def compile_kernel(function: Callable[..., None], signature: tuple[Any, ...], symbol: str) -> bytes:
    """Object code for what `define` adds."""
    module = llvm.parse_assembly(str(_trace(function, signature, symbol)))
    module.verify()
    _optimize(module)
    return _machine().emit_object(module)
