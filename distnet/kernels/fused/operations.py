"""The code for each name in a formula, with NumPy's meaning. To add a function, add a line to `OPERATIONS`."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .. import functions
from ..randomness import mix, uniform
from ..runtime.tracing import BOOL, Value, Variable, builder, maximum, minimum, repeat_while, where
from .formula import ROW_REDUCTIONS

_FLOATS, _INTEGER = ("float32", "float64"), ("int64",)
_NUMBERS, _BITS = (*_FLOATS, *_INTEGER), (*_INTEGER, "bool")
_ALL = (*_NUMBERS, "bool")


class Operation(NamedTuple):
    emit: Callable[..., Value]
    dtypes: tuple[str, ...] = _FLOATS
    cost: int = 1  # roughly, in vector instructions


def _is_float(x: Value) -> bool:
    return x.dtype.kind == "f"


def _rounded(instruction: str, other: Callable[..., Value], logical: Any = None) -> Callable[[Value, Value], Value]:
    """Never fused with a neighbour, so that a term has the same bits wherever it is used: `x * s - max(x * s) <= 0`."""

    def emit(left: Value, right: Value) -> Value:
        if _is_float(left):
            return left.like(getattr(builder(), instruction)(left.ir, right.ir))
        return (logical if left.dtype == BOOL else other)(left, right)

    return emit


_add = _rounded("fadd", operator.add, operator.or_)
_subtract = _rounded("fsub", operator.sub)
_multiply = _rounded("fmul", operator.mul, operator.and_)


def _extreme(intrinsic: str, other: Callable[..., Value]) -> Callable[[Value, Value], Value]:
    def emit(left: Value, right: Value) -> Value:
        if not _is_float(left):
            return other(left, right)
        # In this order the test for NaN does not wait for `left`, a running total.
        result = right.intrinsic(intrinsic, left)
        result.ir.fastmath.add("nsz")  # of two zeros, either will do
        return result

    return emit


_maximum, _minimum = _extreme("maximum", maximum), _extreme("minimum", minimum)


def cast(x: Value, dtype: DTypeLike) -> Value:
    if _is_float(x) and np.dtype(dtype).kind in "iu":
        return where(abs(x) < 2.0**63, x.astype(np.int64), -(2**63)).astype(dtype)
    return x.astype(dtype)


def _whole(intrinsic: str) -> Operation:
    return Operation(lambda x: x.intrinsic(intrinsic) if _is_float(x) else x, _ALL)


def _from_library(name: str) -> Operation:
    return Operation(functools.partial(functions.by_lane, name), cost=400)


def _fmod(x: Value, y: Value) -> Value:
    if _is_float(x):
        return functions.by_lane("fmod", x, y)
    rest = x % y
    return where((rest != 0) & ((rest ^ x) < 0), rest - y, rest)


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    if not _is_float(x):
        return x // y, x % y
    rest = _fmod(x, y)
    whole = _subtract(x, rest) / y
    whole, rest = where((rest != 0) & ((y < 0) != (rest < 0)), (whole - 1, rest + y), (whole, rest))
    floor = whole.intrinsic("floor")
    whole = where(whole - floor > 0.5, floor + 1, floor).intrinsic("copysign", x / y)
    return where(y == 0, x / y, whole), rest.intrinsic("copysign", y)


def _power(base: Value, exponent: Value) -> Value:
    """A negative power of an integer is rounded towards zero."""
    if _is_float(base):
        return functions.power(base, exponent)
    result, square, left = Variable(base * 0 + 1), Variable(base), Variable(abs(exponent).view(np.uint64))
    for _ in repeat_while(lambda: functions.any_lane(left.value != 0)):
        result.value = where(left.value & 1 != 0, result.value * square.value, result.value)
        square.value *= square.value
        left.value >>= 1
    return where((exponent < 0) & (abs(base) != 1), 0, result.value)


# The loop converts each result to its term's type, which is all that "cast" needs.
OPERATIONS = {
    "identity": Operation(lambda x: x, _ALL, 0),
    "cast": Operation(lambda x: x, _ALL),
    "where": Operation(lambda condition, x, y: where(condition.astype(BOOL), x, y), _ALL),
    "add": Operation(_add, _ALL),
    "subtract": Operation(_subtract, _NUMBERS),
    "multiply": Operation(_multiply, _ALL),
    "divide": Operation(operator.truediv, cost=8),
    "negative": Operation(operator.neg, _NUMBERS),
    "absolute": Operation(abs, _ALL),
    "sign": Operation(lambda x: functions.sign(x) + 0, _NUMBERS, 4),
    "square": Operation(lambda x: _multiply(x, x), _NUMBERS),
    "sqrt": Operation(functions.sqrt, cost=10),
    "maximum": Operation(_maximum, _ALL, 2),
    "minimum": Operation(_minimum, _ALL, 2),
    "floor": _whole("floor"),
    "ceil": _whole("ceil"),
    "rint": _whole("rint")._replace(dtypes=_NUMBERS),
    "trunc": _whole("trunc"),
    "floor_divide": Operation(lambda x, y: _divmod(x, y)[0], _NUMBERS, 400),
    "remainder": Operation(lambda x, y: _divmod(x, y)[1], _NUMBERS, 400),
    "fmod": Operation(_fmod, _NUMBERS, 400),
    "copysign": Operation(lambda x, y: x.intrinsic("copysign", y)),
    "signbit": Operation(lambda x: (x.view(f"i{x.dtype.itemsize}") if _is_float(x) else x) < 0, _ALL),
    "less": Operation(operator.lt, _ALL),
    "less_equal": Operation(operator.le, _ALL),
    "equal": Operation(operator.eq, _ALL),
    "not_equal": Operation(operator.ne, _ALL),
    "bitwise_and": Operation(operator.and_, _BITS),
    "bitwise_or": Operation(operator.or_, _BITS),
    "bitwise_xor": Operation(operator.xor, _BITS),
    "invert": Operation(operator.invert, _BITS),
    "left_shift": Operation(lambda x, y: where(y.view(np.uint64) < 64, x << (y & 63), 0), _INTEGER, 3),
    "right_shift": Operation(lambda x, y: x >> minimum(y.view(np.uint64), 63), _INTEGER, 2),
    "power": Operation(_power, _NUMBERS, 120),
    "exp": Operation(functions.exp, cost=18),
    "expm1": Operation(functions.expm1, cost=22),
    "log": Operation(functions.log, cost=30),
    "log1p": Operation(functions.log1p, cost=40),
    "sin": Operation(functions.sin, cost=30),
    "cos": Operation(functions.cos, cost=30),
    "tanh": Operation(functions.tanh, cost=26),
    "sigmoid": Operation(functions.sigmoid, cost=28),
    "softplus": Operation(functions.softplus, cost=36),
    "ndtr": Operation(lambda x: functions.normal_distribution(x)[0], cost=44),
    "normal_density": Operation(lambda x: functions.normal_distribution(x)[1], cost=26),  # free beside "ndtr"
    "erf": Operation(functions.erf, cost=54),
    "tan": _from_library("tan"),
    "arcsin": _from_library("asin"),
    "arccos": _from_library("acos"),
    "arctan": _from_library("atan"),
    "arctan2": _from_library("atan2"),
    "sinh": _from_library("sinh"),
    "cosh": _from_library("cosh"),
    "arcsinh": _from_library("asinh"),
    "arccosh": _from_library("acosh"),
    "arctanh": _from_library("atanh"),
    "cbrt": _from_library("cbrt"),
    "erfc": _from_library("erfc"),
    "gammaln": _from_library("lgamma"),
    "relu": Operation(lambda x: maximum(x, 0), _NUMBERS),
    "leaky_relu": Operation(lambda x, slope: where(x > 0, x, _multiply(x, slope)), cost=2),
    "gate": Operation(lambda gradient, y: where(y > 0, gradient, 0), _NUMBERS, 2),
    "strong_multiply": Operation(lambda x, y: where((x != 0) & (y != 0), _multiply(x, y), 0), _ALL, 3),
    "mix": Operation(mix, _INTEGER, 24),
    "uniform": Operation(functools.partial(uniform, np.dtype(np.float32)), cost=24),
}

COMBINATIONS = {"sum": _add, "prod": _multiply, "max": _maximum, "min": _minimum}


def identity_of(reduction: str, dtype: DTypeLike) -> float | int:
    """The reduction of no numbers."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.iinfo(dtype.name).min if reduction == "max" else np.iinfo(dtype.name).max
    lowest, highest = (0, 1) if dtype == BOOL else (-np.inf, np.inf)
    return lowest if reduction == "max" else highest


@functools.cache
def has_code(name: str, dtype: DTypeLike) -> bool:
    """Whether a formula may hold this term. For a comparison, `dtype` may be its operands' type."""
    dtype = np.dtype(dtype)
    if name == "input":
        return dtype.isnative and (dtype.kind in "iu" or dtype.name in _ALL)
    if name == "literal" or name in ROW_REDUCTIONS:
        return dtype.name in _ALL
    return name in OPERATIONS and dtype.name in OPERATIONS[name].dtypes
