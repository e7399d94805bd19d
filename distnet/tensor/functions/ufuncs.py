"""The elementwise ufuncs on real numbers."""

import functools
import math
from typing import Any

import numpy as np

from .. import primitives as p
from ..array import Array
from ..errors import refusal
from ..graph import BOOL, INT
from ..maps import MAPS
from ..operands import HALF, INFINITY, ONE, TWO, ZERO, floating, given, node_of, nodes_of, own, traced
from ..stand_in import UFUNCS, implements, not_covered

_ON_BOOLEANS = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}
_ON_BOOLEANS |= dict.fromkeys(("absolute", "floor", "ceil", "trunc"), "identity")
_ON_BOOLEANS |= {name: name for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "equal", "not_equal")}
_NOT_ON_FLOATS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift", "gcd", "lcm"}


def mapped(name: str, *values: Any) -> Any:
    nodes = nodes_of(*values, as_float=not MAPS[name].takes_integers)
    if nodes[0].dtype == BOOL:
        if name in ("subtract", "negative"):
            raise TypeError("booleans have no `-`; use `^`, `~` or .astype(float)")
        if name in _ON_BOOLEANS:
            name = _ON_BOOLEANS[name]
        elif name != "identity":
            nodes = [p.cast(node, INT) for node in nodes]
    elif name in _NOT_ON_FLOATS and nodes[0].is_float:
        raise TypeError(f"{name} takes integers or booleans, not floats; put comparisons in brackets")
    return Array(p.apply(name, *nodes))


_POWERS: dict[float, Any] = {
    -2: lambda x: ONE / np.square(x),
    -1: lambda x: ONE / x,
    0: np.ones_like,
    0.5: np.sqrt,
    1: np.copy,
    2: np.square,
    3: lambda x: np.square(x) * x,
    4: lambda x: np.square(np.square(x)),
}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _power(base: Any, exponent: Any) -> Any:
    if not _is_number(exponent):
        return mapped("power", base, exponent)
    base = floating(base) if isinstance(exponent, float) else traced(base)
    if base.dtype.kind != "f" and exponent < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return _POWERS[exponent](base) if exponent in _POWERS and base.dtype != BOOL else mapped("power", base, exponent)


def _maximum(a: Any, b: Any) -> Any:
    for x, bound in ((a, b), (b, a)):
        if _is_number(bound) and bound == 0 and isinstance(x, Array) and x.dtype.kind == "f":
            return mapped("relu", x)
    return mapped("maximum", a, b)


def truth(x: Any) -> Any:
    x = traced(x)
    return Array(x.node) if x.dtype == BOOL else x != ZERO


def root(squares: Any) -> Any:
    """The square root of a sum of squares, whose derivatives are 0 where that is."""
    return np.where(squares == ZERO, ZERO, np.sqrt(squares))


def alike(*values: Any) -> list[Any]:
    return [Array(node) for node in nodes_of(*values, as_float=True)]


def constant(x: Any) -> Any:
    """`x`, through which no gradient flows."""
    return mapped("stop_gradient", x)


def _hypot(a: Any, b: Any) -> Any:
    a, b = alike(a, b)
    larger = constant(np.maximum(abs(a), abs(b)))  # so that no square overflows
    scale = np.where((larger > ZERO) & (larger < INFINITY), larger, ONE)
    return np.where(np.isinf(a) | np.isinf(b), INFINITY, scale * root(np.square(a / scale) + np.square(b / scale)))


def _logaddexp(a: Any, b: Any) -> Any:
    for x, other in ((a, b), (b, a)):
        if _is_number(other) and other == 0:
            return mapped("softplus", x)
    a, b = alike(a, b)
    larger, smaller = np.where(a > b, a, b), np.where(a > b, b, a)
    return larger + mapped("softplus", np.where(np.isinf(a) & (a == b), ZERO, smaller - larger))


def _skipping_nan(extreme: np.ufunc, a: Any, b: Any) -> Any:
    a, b = map(Array, nodes_of(a, b))
    return np.where(np.isnan(a), b, np.where(np.isnan(b), a, extreme(a, b)))


def _heaviside(x: Any, at_zero: Any) -> Any:
    x, at_zero = alike(x, at_zero)
    return np.where(x == ZERO, at_zero, (np.sign(x) + ONE) * HALF)


def _frexp(x: Any) -> Any:
    exponent = mapped("binary_exponent", x)
    return _ldexp(x, -exponent), exponent.astype(INT)


def _ldexp(x: Any, n: Any) -> Any:
    """In two steps, since the power alone may overflow."""
    x, n = alike(x, n)
    half = np.floor(n * HALF)
    return x * TWO**half * TWO ** (n - half)


def _scaled(factor: float) -> Any:
    return lambda x: floating(x) * own(factor)


_LOG_2 = own(math.log(2))
UFUNCS.update({name: functools.partial(mapped, name) for name in MAPS})
UFUNCS.update(
    power=_power,
    float_power=lambda a, b: floating(a) ** b,
    maximum=_maximum,
    fmax=functools.partial(_skipping_nan, np.maximum),
    fmin=functools.partial(_skipping_nan, np.minimum),
    greater=lambda a, b: mapped("less", b, a),
    greater_equal=lambda a, b: mapped("less_equal", b, a),
    logical_and=lambda a, b: truth(a) & truth(b),
    logical_or=lambda a, b: truth(a) | truth(b),
    logical_xor=lambda a, b: truth(a) ^ truth(b),
    logical_not=lambda x: ~truth(x),
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == INFINITY,
    isfinite=lambda x: abs(x) < INFINITY,
    positive=np.copy,
    conjugate=np.copy,
    fabs=lambda x: abs(floating(x)),
    reciprocal=lambda x: (ONE / x).astype(x.dtype, copy=False),
    divmod=lambda a, b: (mapped("floor_divide", a, b), mapped("remainder", a, b)),
    modf=lambda x: (np.copysign(np.where(np.isinf(x), ZERO, x - np.trunc(x)), x), np.trunc(floating(x))),
    heaviside=_heaviside,
    hypot=_hypot,
    exp2=lambda x: mapped("power", TWO, floating(x)),
    ldexp=_ldexp,
    frexp=_frexp,
    log2=lambda x: np.log(x) / _LOG_2,
    log10=lambda x: np.log(x) / own(math.log(10)),
    logaddexp=_logaddexp,
    logaddexp2=lambda a, b: _logaddexp(traced(a) * _LOG_2, traced(b) * _LOG_2) / _LOG_2,
    **dict.fromkeys(("deg2rad", "radians"), _scaled(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scaled(180 / math.pi)),
)


@implements("ufunc with settings")
def _with_settings(
    ufunc: np.ufunc, arguments: Any, outs: Any, where: Any = True, dtype: Any = None, **settings: Any
) -> Any:
    if ufunc.__name__ not in UFUNCS:
        not_covered(ufunc.__name__)
    casting = settings.pop("casting", "same_kind")
    if settings.pop("order", "K") not in "KC" or not settings.pop("subok", True) or casting in ("no", "equiv", "safe"):
        raise refusal(f"traced arrays have no choice of order, subok or casting; call {ufunc.__name__} without it")
    is_test = all(types.endswith("?") for types in ufunc.types if "O" not in types)
    if dtype is not None and not is_test:
        arguments = [traced(x).astype(dtype, casting=casting, copy=False) for x in arguments]
    results = UFUNCS[ufunc.__name__](*arguments, **settings)
    finished = []
    for result, out in zip(results if ufunc.nout > 1 else [results], outs or [None] * ufunc.nout, strict=True):
        if out is not None and casting == "unsafe":
            result = result.astype(out.dtype)
        if where is not True:
            mask = Array(node_of(where, BOOL))
            result = np.where(mask, result, np.zeros_like(result) if out is None else given(out))
        finished.append(result)
    return tuple(finished) if ufunc.nout > 1 else finished[0]
