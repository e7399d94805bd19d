"""The code for one instruction set. Kernels are shaped for a processor as they are imported, so each needs a process.

The process reads its task from standard input, and writes what it made to standard output.
"""

import io
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ...tensor.graph import Node
from .emission import Emitter
from .graphs import with_bodies
from .interface import Plan, Procedure
from .processors import Variant


class Made(NamedTuple):
    bitcode: bytes
    workspace_bytes: int
    shared: set[str]  # the digests of the arrays that the code expects to be linked with
    tables: dict[str, bytes]  # those of them that it was not given


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A node gets a new serial number, in step with those that the other process makes."""
        is_node = isinstance(item, Node)
        return (Node, (item.op, item.inputs, item.setting, item.shape, item.dtype)) if is_node else NotImplemented


def symbol_of(variant: Variant, procedure: Procedure) -> str:
    return f"{variant.name}.{procedure.name}"


def made_in_another_process(variant: Variant, plans: Sequence[Plan], stored: dict[str, bytes]) -> Made:
    nodes = [node for plan in plans for outputs in plan.blocks.values() for node in with_bodies(outputs)]
    _Pickler(task := io.BytesIO()).dump((nodes, variant, plans, stored))  # the nodes come first, to keep their order
    settings = {
        "DISTNET_CPU_TRIPLE": variant.triple,
        "DISTNET_CPU_NAME": variant.cpu,
        "DISTNET_CPU_FEATURES": variant.features,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
    }
    command = sys.executable, "-P", "-c", f"import {__name__} as variant; variant.serve()"
    process = subprocess.run(command, input=task.getvalue(), capture_output=True, env=os.environ | settings)
    if process.returncode:
        details = process.stderr.decode(errors="replace")
        raise RuntimeError(f"compiling for {variant.name} ended with status {process.returncode}:\n{details}")
    return pickle.loads(process.stdout)


def serve() -> None:
    _, variant, plans, stored = pickle.load(sys.stdin.buffer)
    emitter = Emitter(dict(stored))
    for plan in plans:
        emitter.add(symbol_of(variant, plan.procedure), plan)
    # One object file will hold all variants, so each function names its own processor.
    settings = {"target-cpu": variant.cpu, "target-features": variant.features, "tune-cpu": "generic"}
    for function in emitter.module.functions:
        if not function.is_declaration:
            function.attributes.update(f'"{key}"="{value}"' for key, value in settings.items())
    module = llvm.parse_assembly(str(emitter.module))
    module.verify()
    specialize(module, variant)
    tables = {digest: emitter.stored[digest] for digest in emitter.shared - stored.keys()}
    pickle.dump(Made(module.as_bitcode(), emitter.workspace_bytes, emitter.shared, tables), sys.stdout.buffer)


def specialize(module: llvm.ModuleRef, variant: Variant) -> None:
    """Carry constant arguments through the kernels, which come vectorized and unrolled."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_always_inliner_pass()
    for _ in range(2):
        passes.add_ipsccp_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_sroa_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(variant.machine(), llvm.create_pipeline_tuning_options()))
