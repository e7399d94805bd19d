"""Elementary functions for formulas, accurate to a few units in the last place. NaN stays NaN."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .runtime.tracing import Value
from .vectors import maximum, minimum, where

# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = {4: 0.693359375, 8: 0.6931471803691238}
_LN2_LOW = {4: -2.1219444005469057e-4, 8: 1.9082149292705877e-10}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Any:
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """`(scale, rest)` with `exp(x) = scale * (1 + rest)`, for x whose result is a normal number."""
    size, limits = x.dtype.itemsize, np.finfo(x.dtype)
    # Adding this rounds to an integer and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2.0**limits.nmant + (limits.maxexp - 1)
    shifted = x * math.log2(math.e) + rounder
    exponent = shifted - rounder
    remainder = x - exponent * _LN2_HIGH[size] - exponent * _LN2_LOW[size]
    taylor = [1 / math.factorial(power) for power in range(2, 8 if size == 4 else 14)]
    scale = (shifted.view(f"i{size}") << limits.nmant).view(x.dtype)
    return scale, remainder * remainder * _polynomial(remainder, taylor) + remainder


def exp_nonpositive(x: Any) -> Any:
    """exp(x) for x <= 0. Results near the denormal range, which is slow, become zero."""
    lowest = math.ceil(math.log(np.finfo(x.dtype).tiny)) + 1
    scale, rest = _split_exponential(maximum(x, lowest))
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


def normal_distribution(x: Value) -> tuple[Value, Value]:
    """The standard normal's cumulative probability and density.

    The tail is exp(-x²/2) t P(t) with t = 4 / (4 + |x|), where P is smooth enough to interpolate.
    """
    degree, farthest = (9, 13.0) if x.dtype.itemsize == 4 else (22, 37.0)

    def smooth_part(t: float) -> float:
        z = (4 / t - 4) / math.sqrt(2)
        return 0.5 * math.erfc(z) * math.exp(z * z) / t

    domain = (4 / (4 + farthest), 1)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth_part), degree, domain)
    offset, slope = fit.mapparms()
    t = 4 / (4 + minimum(abs(x), farthest))
    bell = exp_nonpositive(-0.5 * x * x)
    tail = bell * t * _polynomial(t * slope + offset, list(np.polynomial.chebyshev.cheb2poly(fit.coef)))
    return where(x < 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def sign(x: Value) -> Value:
    """-1, 0 or 1."""
    return where(x > 0, 1, where(x < 0, -1, x))


def flush_tiny(x: Value) -> Value:
    """Zero in place of a decaying average that is about to become denormal, and slow."""
    return where(abs(x) < 16 * float(np.finfo(x.dtype).tiny), 0, x)
