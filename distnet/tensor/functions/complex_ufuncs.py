"""The ufuncs on complex numbers, in terms of their real and imaginary parts."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..operands import HALF, ONE, TWO, ZERO, complex_of, given, is_complex, parts, traced
from ..stand_in import UFUNCS
from . import products, ufuncs  # noqa: F401  (their real forms must be in the table first)


def _additive(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def combined(a: Any, b: Any) -> Any:
        a, b = given(a), given(b)
        imag = combine(a.imag if is_complex(a) else ZERO, b.imag) if is_complex(b) else a.imag
        return complex_of(combine(a.real, b.real), imag)

    return combined


def _bilinear(times: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def product(a: Any, b: Any) -> Any:
        a, b = given(a), given(b)
        if not is_complex(a):
            return complex_of(times(a, b.real), times(a, b.imag))
        if not is_complex(b):
            return complex_of(times(a.real, b), times(a.imag, b))
        real = times(a.real, b.real) - times(a.imag, b.imag)
        return complex_of(real, times(a.real, b.imag) + times(a.imag, b.real))

    return product


def _divide(a: Any, b: Any) -> Any:
    if not is_complex(b := given(b)):
        return complex_of(*(part / b for part in parts(a)))
    b = traced(b)
    scale = ufuncs.constant(np.maximum(abs(b.real), abs(b.imag)))  # so that no square overflows
    b = b / scale
    return a * np.conjugate(b) / ((np.square(b.real) + np.square(b.imag)) * scale)


def _exp(z: Any) -> Any:
    size = np.exp(z.real)
    return complex_of(size * np.cos(z.imag), size * np.sin(z.imag))


def _expm1(z: Any) -> Any:
    real = np.expm1(z.real) * np.cos(z.imag) - TWO * np.square(np.sin(z.imag * HALF))
    return complex_of(real, np.exp(z.real) * np.sin(z.imag))


def _sqrt(z: Any) -> Any:
    is_right, side = z.real >= ZERO, np.copysign(ONE, z.imag)
    larger = ufuncs.root((abs(z) + np.where(is_right, z.real, -z.real)) * HALF)
    smaller = np.where(larger == ZERO, ZERO, z.imag / (TWO * larger))
    return complex_of(np.where(is_right, larger, side * smaller), np.where(is_right, smaller, side * larger))


def _power(base: Any, exponent: Any) -> Any:
    base = base if is_complex(base := traced(base)) else complex_of(base, ZERO)
    is_number = isinstance(exponent, int | float | np.integer)
    if not is_number or exponent % 1 or abs(exponent) >= 100:
        return np.where(base == ZERO, given(exponent) == ZERO, np.exp(given(exponent) * np.log(base)))
    if (exponent := int(exponent)) <= 1:
        return base.copy() if exponent == 1 else ONE / _power(base, -exponent) if exponent else np.ones_like(base)
    half = _power(base * base, exponent // 2)
    return half * base if exponent % 2 else half


def _tanh(z: Any) -> Any:
    real, imag = np.tanh(z.real), np.tan(z.imag)
    return complex_of(real, imag) / complex_of(ONE, real * imag)


def _turned(function: np.ufunc) -> Callable[..., Any]:
    """`-1j * function(1j * z)`"""
    return lambda z: complex_of((w := function(complex_of(-z.imag, z.real))).imag, -w.real)


def _equal(a: Any, b: Any) -> Any:
    a, b = given(a), given(b)
    return (a.real == b.real) & (a.imag == b.imag)


COMPLEX_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": _additive(operator.add),
    "subtract": _additive(operator.sub),
    "multiply": _bilinear(operator.mul),
    "matmul": _bilinear(operator.matmul),
    "divide": _divide,
    "power": _power,
    "negative": lambda z: complex_of(-z.real, -z.imag),
    "conjugate": lambda z: complex_of(z.real, -z.imag),
    "rint": lambda z: complex_of(np.rint(z.real), np.rint(z.imag)),
    "square": lambda z: z * z,
    "absolute": lambda z: np.hypot(z.real, z.imag),
    "sign": lambda z: np.where(z == ZERO, ZERO, z / abs(z)),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: TWO**z,
    "expm1": _expm1,
    "log": lambda z: complex_of(np.log(abs(z)), np.angle(z)),
    "log1p": lambda z: np.log(z + ONE),
    "sinh": lambda z: complex_of(np.sinh(z.real) * np.cos(z.imag), np.cosh(z.real) * np.sin(z.imag)),
    "cosh": lambda z: complex_of(np.cosh(z.real) * np.cos(z.imag), np.sinh(z.real) * np.sin(z.imag)),
    "tanh": _tanh,
    "sin": _turned(np.sinh),
    "cos": lambda z: np.cosh(complex_of(-z.imag, z.real)),
    "tan": _turned(np.tanh),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "isinf": lambda z: np.isinf(z.real) | np.isinf(z.imag),
    "isfinite": lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
}


def _either(on_real: Callable[..., Any], on_complex: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: (on_complex if is_complex(operands) else on_real)(*operands)


UFUNCS.update({name: _either(UFUNCS[name], function) for name, function in COMPLEX_UFUNCS.items()})
