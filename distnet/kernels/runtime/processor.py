"""The processor that kernels are compiled for. DISTNET_CPU_NAME and DISTNET_CPU_FEATURES can name another.

With DISTNET_CPU_TRIPLE it may be of another architecture. Kernels can then be traced, as for a library, but not run.
"""

import os

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import DTypeLike

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

TRIPLE: str = os.environ.get("DISTNET_CPU_TRIPLE") or llvm.get_process_triple()
NAME: str = os.environ.get("DISTNET_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get(
    "DISTNET_CPU_FEATURES", "" if NAME == "generic" else llvm.get_host_cpu_features().flatten()
)
IS_X86 = TRIPLE.startswith("x86_64")


def _has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


VECTOR_BYTES = 64 if _has("avx512f") else 32 if _has("avx") else 16
VECTOR_REGISTERS = 16 if IS_X86 and VECTOR_BYTES < 64 else 32
HAS_BFLOAT16 = VECTOR_BYTES == 64 and _has("avx512bf16")
INSTRUCTIONS = (
    {64: "AVX-512", 32: "AVX2" if _has("avx2") else "AVX", 16: "SSE2"}[VECTOR_BYTES] if IS_X86 else "128-bit vectors"
)
LINE_BYTES = 64


def lanes_of(dtype: DTypeLike) -> int:
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def target_machine() -> llvm.TargetMachine:
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=NAME, features=FEATURES, opt=3, codemodel="jitdefault", jit=True
    )
