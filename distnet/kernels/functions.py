"""Elementary functions for formulas, accurate to a few units in the last place. NaN stays NaN.

`sigmoid`, `softplus` and `normal_distribution` give zero for results near the denormal range, which is slow.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from .runtime.processor import VECTOR_BYTES
from .runtime.tracing import Value, Variable, builder, call, libm, loop, when
from .vectors import load, maximum, minimum, stack_array, store, where

# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = {4: 0.693359375, 8: 0.6931471803691238}
_LN2_LOW = {4: -2.1219444005469057e-4, 8: 1.9082149292705877e-10}
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")
_LARGEST_REDUCED_ANGLE = 2.0**20


def any_lane(condition: Value) -> Value:
    if not condition.lanes:
        return condition
    bits = builder().bitcast(condition.ir, ir.IntType(condition.lanes))
    return Value(builder().icmp_unsigned("!=", bits, bits.type(0)), condition.dtype)


def by_lane(name: str, *operands: Value) -> Value:
    """A function of the C library. The calls are in a loop, which compiles sooner than one for each lane."""
    dtype, lanes = operands[0].dtype, operands[0].lanes
    if not lanes:
        return libm(name, *operands)
    spaces = [stack_array(dtype, lanes) for _ in operands]
    for space, operand in zip(spaces, operands, strict=True):
        store(space, 0, operand)
    for lane in loop(0, lanes):
        spaces[0][lane] = libm(name, *(space[lane] for space in spaces))
    return load(spaces[0], 0, width=lanes)


def _bits(x: Value) -> Value:
    return x.view(f"i{x.dtype.itemsize}")


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Horner's rule for the even and the odd powers: two chains of half the length, which the processor overlaps."""
    square = x * x
    even, odd = (
        functools.reduce(lambda total, term: square * total + term, reversed(coefficients[first::2]))
        for first in range(2)
    )
    return x * odd + even


def _reduced_exponential(x: Value, bias: int, extra: Value | None = None) -> tuple[Value, Value]:
    """`(bits, rest)` with `exp(x + extra) = 2**k * (1 + rest)`, where the low bits hold `k + bias`."""
    size = x.dtype.itemsize
    rounder = 1.5 * 2.0 ** np.finfo(x.dtype).nmant + bias  # adding it rounds to an integer
    shifted = x * math.log2(math.e) + rounder
    exponent = shifted - rounder
    remainder = x - exponent * _LN2_HIGH[size] - exponent * _LN2_LOW[size]
    remainder = remainder if extra is None else remainder + extra
    taylor = [1 / math.factorial(power) for power in range(2, 8 if size == 4 else 14)]
    return _bits(shifted), remainder * remainder * _polynomial(remainder, taylor) + remainder


def _split_exponential(x: Value, extra: Value | None = None, halvings: int = 0) -> tuple[Value, Value]:
    """`(scale, rest)` with `exp(x + extra) = 2**halvings * scale * (1 + rest)`, where `scale` is a normal number."""
    limits = np.finfo(x.dtype)
    bits, rest = _reduced_exponential(x, limits.maxexp - 1 - halvings, extra)
    return (bits << limits.nmant).view(x.dtype), rest


def exp(x: Value) -> Value:
    limits, bias = np.finfo(x.dtype), 2 * np.finfo(x.dtype).maxexp - 2
    lowest = math.log(limits.smallest_subnormal) - math.log(2)
    bits, rest = _reduced_exponential(minimum(maximum(x, lowest), math.log(limits.max) + 1), bias)
    mantissa = where(x < lowest, 0, rest + 1)  # an underflow would be slow
    if VECTOR_BYTES == 64 and x.lanes:  # only AVX-512 has an instruction for it
        twos = (bits - int(np.array(1.5 * 2.0**limits.nmant + bias, x.dtype).view(bits.dtype))).astype(np.int32)
        return x.like(call(f"llvm.ldexp.{x.suffix}.{twos.suffix}", x.ir.type, mantissa.ir, twos.ir))
    # The power of two comes in halves, each of which is a normal number.
    half = bits >> 1
    first, second = ((part << limits.nmant).view(x.dtype) for part in (half, bits - half))
    return mantissa * first * second


def expm1(x: Value) -> Value:
    limits = np.finfo(x.dtype)
    half, rest = _split_exponential(minimum(maximum(x, -40), math.log(limits.max) + 0.1), halvings=1)
    return where(abs(x) < float(limits.eps) / 4, x, (half * rest + (half - 0.5)) * 2)


def exp_nonpositive(x: Value, extra: Value | None = None) -> Value:
    """exp(x + extra) for x <= 0 and a small `extra`. Results near the denormal range become zero."""
    lowest = math.ceil(math.log(np.finfo(x.dtype).tiny)) + 1
    scale, rest = _split_exponential(maximum(x, lowest), extra)
    return where(x < lowest, 0, scale * rest + scale)


def tanh(x: Value) -> Value:
    scale, rest = _split_exponential(minimum(2 * abs(x), 40))
    grown = scale * rest + (scale - 1)  # exp(2|x|) - 1 without cancellation
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    small = exp_nonpositive(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), by log(1 + u) = 2 atanh(u / (2 + u))."""
    small = exp_nonpositive(-abs(x))
    ratio = small / (1 + 0.5 * small)
    series = [1 / (4**term * (2 * term + 1)) for term in range(8 if x.dtype.itemsize == 4 else 17)]
    return maximum(x, 0) + ratio * _polynomial(ratio * ratio, series)


def _twice_atanh_tail(s: Value) -> Value:
    """2 atanh(s) / s - 2, for |s| < 0.172."""
    square = s * s
    return square * _polynomial(square, [2 / (2 * term + 3) for term in range(4 if s.dtype.itemsize == 4 else 10)])


def _log_near(x: Value, correction: Value | None = None) -> Value:
    """log(x) + correction, for a correction far below the last place of x."""
    size, limits = x.dtype.itemsize, np.finfo(x.dtype)
    is_denormal = x < float(limits.tiny)
    bits = _bits(where(is_denormal, x * 2.0**limits.nmant, x))
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(f"i{size}"))) >> limits.nmant
    excess = (bits - (exponent << limits.nmant)).view(x.dtype) - 1  # of a mantissa between √½ and √2
    twos = exponent.astype(np.int32).astype(x.dtype)
    twos = where(is_denormal, twos - limits.nmant, twos)
    s = excess / (excess + 2)
    small = twos * _LN2_LOW[size] if correction is None else twos * _LN2_LOW[size] + correction
    result = twos * _LN2_HIGH[size] + (excess + (small - s * (excess - _twice_atanh_tail(s))))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, x - math.inf, math.nan))


def log(x: Value) -> Value:
    return _log_near(x)


def log1p(x: Value) -> Value:
    rounded = x + 1
    return where(rounded == 1, x, _log_near(rounded, (x - (rounded - 1)) / rounded))


def power(base: Value, exponent: Value) -> Value:
    """For float32, exp(exponent * log(base)) in float64 has digits to spare."""
    if base.dtype.itemsize == 8:
        return by_lane("pow", base, exponent)
    size = abs(base)
    result = exp(log(size.astype(np.float64)) * exponent.astype(np.float64)).astype(base.dtype)
    result = where((exponent == 0) | (base == 1) | ((size == 1) & (abs(exponent) == math.inf)), 1, result)
    is_whole, half = exponent.intrinsic("floor") == exponent, exponent * 0.5
    result = where(is_whole & (half.intrinsic("floor") != half), result.intrinsic("copysign", base), result)
    return where((base < 0) & (size < math.inf) & ~is_whole, math.nan, result)


def _pieces_of_pi(count: int) -> list[float]:
    """All but the last have 32 bits, so that their products with a count of quarter turns are exact."""
    pieces, left = [], _PI
    for piece in range(count - 1):
        pieces.append(round(left * 2 ** (30 + 32 * piece)) / 2 ** (30 + 32 * piece))
        left -= Fraction(pieces[-1])
    return [*pieces, float(left)]


def _wave(x: Value, name: str) -> Value:
    """±sin(x - turns π), where `turns` is whole for the sine, and ends in a half for the cosine."""
    is_double, wide = x.dtype.itemsize == 8, x.astype(np.float64)
    rounder, lag = 1.5 * 2.0**52, 0.5 * (name == "cos")
    shifted = (wide * (1 / math.pi) + lag if lag else wide * (1 / math.pi)) + rounder
    turns = shifted - rounder - lag
    for piece in _pieces_of_pi(4 if is_double else 2):
        wide -= turns * piece
    sign_bit = _bits(shifted).astype(_bits(x).dtype) << (8 * x.dtype.itemsize - 1)
    angle = (_bits(wide.astype(x.dtype)) ^ sign_bit).view(x.dtype)
    square = angle * angle
    taylor = [(-1) ** term / math.factorial(2 * term + 1) for term in range(1, 11 if is_double else 7)]
    near = angle * square * _polynomial(square, taylor) + angle
    result, is_far = Variable(near if lag else where(x == 0, x, near)), abs(x) > _LARGEST_REDUCED_ANGLE
    with when(any_lane(is_far), likely=False):
        result.value = where(is_far, by_lane(name, x), result.value)
    return result.value


def sin(x: Value) -> Value:
    return _wave(x, "sin")


def cos(x: Value) -> Value:
    return _wave(x, "cos")


@functools.cache
def _tail_series(degree: int, farthest: float) -> tuple[float, float, list[float]]:
    """The normal tail is exp(-x²/2) t P(t) with t = 4 / (4 + x). This interpolates P, in `slope * t + offset`."""

    def smooth_part(t: float) -> float:
        z = (4 / t - 4) / math.sqrt(2)
        return 0.5 * math.erfc(z) * math.exp(z * z) * (1 + math.fma(z, z, -z * z)) / t

    nearest = 4 / (4 + farthest)
    slope, offset = 2 / (1 - nearest), -(1 + nearest) / (1 - nearest)
    nodes = np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    values = [smooth_part((node - offset) / slope) for node in nodes.tolist()]
    return slope, offset, np.linalg.solve(np.vander(nodes, increasing=True), values).tolist()


def _normal_tail(size: Value) -> tuple[Value, Value]:
    """The probability beyond `size` >= 0, and exp(-size²/2)."""
    degree, farthest = (10, 13.2) if size.dtype.itemsize == 4 else (24, 37.6)
    slope, offset, series = _tail_series(degree, farthest)
    size = minimum(size, farthest + 1)
    # The leading half of the bits has an exact square; rounding the whole square would cost many digits.
    leading = (_bits(size) & -(2 << np.finfo(size.dtype).nmant // 2 + size.dtype.itemsize // 8)).view(size.dtype)
    bell = exp_nonpositive(-0.5 * leading * leading, 0.5 * (leading - size) * (leading + size))
    t = 4 / (4 + size)
    return bell * (t * _polynomial(t * slope + offset, series)), bell


def normal_distribution(x: Value) -> tuple[Value, Value]:
    """The standard normal's cumulative probability and density."""
    tail, bell = _normal_tail(abs(x))
    return where(x < 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))


def erf(x: Value) -> Value:
    terms = range(9 if x.dtype.itemsize == 4 else 16)
    taylor = [(-1) ** n * 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1)) for n in terms]
    far = 1 - 2 * _normal_tail(abs(x) * math.sqrt(2))[0]
    return where(abs(x) < 0.8, x * _polynomial(x * x, taylor), far.intrinsic("copysign", x))


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def sign(x: Value) -> Value:
    """-1, 0 or 1."""
    return where(x > 0, 1, where(x < 0, -1, x))


def flush_tiny(x: Value) -> Value:
    """Zero in place of a decaying average that is about to become denormal, and slow."""
    return where(abs(x) < 16 * float(np.finfo(x.dtype).tiny), 0, x)
