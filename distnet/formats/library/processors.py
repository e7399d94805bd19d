"""The instruction sets that a library can hold code for, and how it tells which of them a processor has."""

import re
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from ...kernels.runtime.tracing import Value, Variable, builder, when

_INT32, _UINT32 = ir.IntType(32), np.dtype(np.uint32)


class Variant(NamedTuple):
    """On x86 it needs these bits: of CPUID's leaf 1 in ECX, of its leaf 7 in EBX, and of XCR0."""

    name: str
    architecture: str
    cpu: str
    features: str
    bits: tuple[int, int, int] = (0, 0, 0)

    @property
    def triple(self) -> str:
        own = llvm.get_process_triple()
        return own if _architecture_of(own) == self.architecture else f"{self.architecture}-unknown-linux-gnu"

    def baseline(self) -> Variant:
        """What every processor of its architecture runs."""
        return [each for each in _VARIANTS if each.architecture == self.architecture][-1]

    def machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=3, reloc="pic", codemodel="small")


def _bits(*places: int) -> int:
    return sum(1 << place for place in places)


_AVX2, _FMA_AND_AVX = "+avx,+avx2,+fma,+bmi,+bmi2", _bits(12, 23, 28)  # and POPCNT, which AVX implies
_AVX512 = f"{_AVX2},+avx512f,+avx512dq,+avx512bw,+avx512vl"
_BMI_AND_AVX2, _AVX512_BITS = _bits(3, 5, 8), _bits(16, 17, 30, 31)
_VARIANTS = (  # the fastest first
    Variant("avx512", "x86_64", "x86-64", _AVX512, (_FMA_AND_AVX, _BMI_AND_AVX2 | _AVX512_BITS, 0b11100110)),
    Variant("avx2", "x86_64", "x86-64", _AVX2, (_FMA_AND_AVX, _BMI_AND_AVX2, 0b110)),
    Variant("sse2", "x86_64", "x86-64", "+sse2"),
    Variant("aarch64", "aarch64", "generic", "+neon"),
)
_HAS_XGETBV = _bits(27)


def _architecture_of(triple: str) -> str:
    return re.sub("^arm64$", "aarch64", triple.partition("-")[0])


def variants_for(processor: Any) -> list[Variant]:
    own = _architecture_of(llvm.get_process_triple())
    names = [own] if processor is None else list(processor) if isinstance(processor, tuple | list) else [processor]
    known = list(dict.fromkeys(name for each in _VARIANTS for name in (each.architecture, each.name)))
    if not names or any(name not in known for name in names):
        raise ValueError(f"processor must be one of {known}, or a list of them, not {processor or names!r}")
    chosen = [each for each in _VARIANTS if each.name in names or each.architecture in names]
    if len({each.architecture for each in chosen}) > 1:
        raise ValueError(f"an object file is for one architecture, unlike {processor!r}; export a library for each")
    if chosen[0].architecture != own and any(chosen[0].bits):  # LLVM assembles CPUID only for its own machine
        raise ValueError(f"on {own}, export for x86 with processor='sse2'; {processor!r} needs an x86 machine")
    return chosen


def _instruction(text: str, results: str, **operands: int) -> list[Value]:
    registers = results.split()
    kind = ir.FunctionType(ir.LiteralStructType([_INT32] * len(registers)), [_INT32] * len(operands))
    constraints = ",".join([*(f"={{{name}}}" for name in registers), *(f"{{{name}}}" for name in operands)])
    found = builder().asm(kind, text, constraints, [*map(_INT32, operands.values())], True)
    return [Value(builder().extract_value(found, place), _UINT32) for place in range(len(registers))]


def first_supported(variants: list[Variant]) -> Value:
    """Emits the code that finds the place of the first variant that can run, or else their count."""
    if not any(variants[0].bits):
        return Variable(0).value
    llvm.initialize_native_asmparser()
    highest, basic, extended = (_instruction("cpuid", "eax ebx ecx edx", eax=leaf, ecx=0) for leaf in (0, 1, 7))
    saved_registers = Variable(basic[2] & 0)
    with when((highest[0] >= 7) & (basic[2] & _HAS_XGETBV != 0)):
        saved_registers.value = _instruction("xgetbv", "eax edx", ecx=0)[0]
    words, found = (basic[2], extended[1], saved_registers.value), Variable(len(variants))
    for place, variant in reversed(list(enumerate(variants))):
        first, second, third = (~word & bits for word, bits in zip(words, variant.bits, strict=True))
        with when(first | second | third == 0):
            found.value = place
    return found.value
