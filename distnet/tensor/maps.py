"""The elementwise functions, and their derivatives. A NumPy or SciPy ufunc of the same name can be traced.

To add one, add a line. It runs through NumPy until `kernels.fused` has code for it.
"""

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .errors import refusal
from .graph import Node
from .primitives import add, apply, cast, divide, literal, multiply, subtract, where

type Rule = Callable[..., Node]  # (the result's gradient, the result, *operands) -> one operand's gradient


class Map(NamedTuple):
    evaluate: Callable[..., Any]
    rules: tuple[Rule | None, ...] = ()  # one for each operand; none where the slope is zero
    takes_integers: bool = False  # else they become floats


def chain(gradient: Node, slope: Node | float) -> Node:
    """The chain rule. A zero beats NaN, so what `np.where` left out adds nothing."""
    return apply("strong_multiply", gradient, slope)


def slope(formula: Callable[..., Node | float]) -> Rule:
    return lambda gradient, y, *operands: chain(gradient, formula(y, *operands))


def _same(gradient: Node, *_: Node) -> Node:
    return gradient


def _negated(gradient: Node, *_: Node) -> Node:
    return apply("negative", gradient)


def _square(x: Node) -> Node:
    return apply("square", x)


def _inverse_root(x: Node) -> Node:
    return divide(1, apply("sqrt", x))


def _bell(x: Node, width: float, height: float) -> Node:
    return multiply(apply("exp", multiply(_square(x), -width)), height)


def _if_winner(gradient: Node, wins: Node, a: Node, b: Node) -> Node:
    """Equal operands share the gradient."""
    return where(wins, gradient, where(apply("equal", a, b), multiply(gradient, 0.5), 0))


def _extreme(name: str, beats: Callable[[Node, Node], Node]) -> Map:
    rules = (lambda g, _, a, b: _if_winner(g, beats(a, b), a, b), lambda g, _, a, b: _if_winner(g, beats(b, a), a, b))
    return Map(getattr(np, name), rules, True)


def _special(name: str) -> Callable[..., Any]:
    """SciPy is imported only by a program that was written with it."""
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)


def _no_slope(*_: Node) -> Node:
    raise refusal("distnet has no derivative by the order of this special function; wrap that in dn.stop_gradient")


def _bessel(name: str, below: float, above: float, own: Callable[[Node], Node | float] | None = None) -> Map:
    """Its slope is a sum of the orders below and above, and of itself where it is scaled."""

    def formula(y: Node, order: Node, x: Node) -> Node:
        neighbours = (multiply(apply(name, add(order, step), x), weight) for step, weight in ((-1, below), (1, above)))
        return add(add(*neighbours), multiply(y, own(x))) if own else add(*neighbours)

    return Map(_special(name), (_no_slope, slope(formula)))


def _of_one_order(name: str) -> Map:
    """Such as "i1e", whose slope is that of "ive" of order 1."""
    general, order = f"{name[0]}v{name[2:]}", int(name[1])

    def rule(gradient: Node, y: Node, x: Node) -> Node:
        return MAPS[general].rules[1](gradient, y, literal(order, x.dtype), x)  # type: ignore[misc]

    return Map(_special(name), (rule,))


def _gamma_density(a: Node, x: Node) -> Node:
    return apply("exp", subtract(chain(subtract(a, 1), apply("log", x)), add(x, apply("gammaln", a))))


def _from_math(function: Callable[[float], float]) -> Callable[..., Any]:
    return np.vectorize(function, otypes=[float])


def _polygamma(order: np.ndarray, x: np.ndarray) -> Any:
    return _special("polygamma")(np.asarray(order, int), x)


def _mix(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Output number `counter` of the SplitMix64 generator that starts at `key`."""
    x = key.astype(np.uint64) + (counter.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))).astype(np.int64)


def _uniform(row_key: np.ndarray, column: np.ndarray) -> np.ndarray:
    """24 random bits, by two rounds of MurmurHash3's finalizer."""

    def scrambled(x: np.ndarray) -> np.ndarray:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
        return x ^ (x >> np.uint32(16))

    bits = scrambled(scrambled((column + row_key).astype(np.uint32)) ^ (row_key >> 32).astype(np.uint32))
    return np.maximum(bits >> np.uint32(8), 0.5) * 2.0**-24


_ROOT_PI = math.sqrt(math.pi)
_WHOLE = ("floor", "ceil", "trunc", "sign", "floor_divide", "less", "less_equal", "equal", "not_equal")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")
_OF_INTEGERS = ("gcd", "lcm", "bitwise_count")

MAPS: dict[str, Map] = {
    **{name: Map(getattr(np, name), (), True) for name in (*_WHOLE, *_BITWISE, *_OF_INTEGERS)},
    "rint": Map(np.rint),
    "signbit": Map(np.signbit),
    "spacing": Map(np.spacing),
    "nextafter": Map(np.nextafter, (_same, None)),
    "binary_exponent": Map(lambda x: np.frexp(x)[1]),
    "add": Map(np.add, (_same, _same), True),
    "subtract": Map(np.subtract, (_same, _negated), True),
    "negative": Map(np.negative, (_negated,), True),
    "multiply": Map(np.multiply, (slope(lambda y, a, b: b), slope(lambda y, a, b: a)), True),
    "divide": Map(
        np.divide, (slope(lambda y, a, b: divide(1, b)), lambda g, y, a, b: _negated(chain(chain(g, divide(1, b)), y)))
    ),
    "remainder": Map(np.remainder, (_same, slope(lambda y, a, b: _negated(apply("floor_divide", a, b)))), True),
    "fmod": Map(np.fmod, (_same, slope(lambda y, a, b: apply("rint", divide(subtract(y, a), b)))), True),
    "power": Map(
        np.power,
        (
            slope(lambda y, a, b: chain(b, apply("power", a, subtract(b, 1)))),
            slope(lambda y, a, b: chain(y, apply("log", a))),
        ),
        True,
    ),
    "maximum": _extreme("maximum", lambda a, b: apply("less", b, a)),
    "minimum": _extreme("minimum", lambda a, b: apply("less", a, b)),
    "copysign": Map(np.copysign, (slope(lambda y, a, b: multiply(apply("sign", a), apply("sign", y))), None)),
    "absolute": Map(np.absolute, (slope(lambda y, x: apply("sign", x)),), True),
    "square": Map(np.square, (slope(lambda y, x: add(x, x)),), True),
    "sqrt": Map(np.sqrt, (slope(lambda y, x: divide(0.5, y)),)),
    "cbrt": Map(np.cbrt, (slope(lambda y, x: divide(1 / 3, _square(y))),)),
    "exp": Map(np.exp, (slope(lambda y, x: y),)),
    "expm1": Map(np.expm1, (slope(lambda y, x: apply("exp", x)),)),
    "log": Map(np.log, (slope(lambda y, x: divide(1, x)),)),
    "log1p": Map(np.log1p, (slope(lambda y, x: divide(1, add(x, 1))),)),
    "sin": Map(np.sin, (slope(lambda y, x: apply("cos", x)),)),
    "cos": Map(np.cos, (slope(lambda y, x: _negated(apply("sin", x))),)),
    "tan": Map(np.tan, (slope(lambda y, x: add(1, _square(y))),)),
    "arcsin": Map(np.arcsin, (slope(lambda y, x: _inverse_root(subtract(1, _square(x)))),)),
    "arccos": Map(np.arccos, (slope(lambda y, x: _negated(_inverse_root(subtract(1, _square(x))))),)),
    "arctan": Map(np.arctan, (slope(lambda y, x: divide(1, add(1, _square(x)))),)),
    "arctan2": Map(
        np.arctan2,
        (
            slope(lambda y, a, b: chain(b, divide(1, add(_square(a), _square(b))))),
            slope(lambda y, a, b: chain(a, divide(-1, add(_square(a), _square(b))))),
        ),
    ),
    "sinh": Map(np.sinh, (slope(lambda y, x: apply("cosh", x)),)),
    "cosh": Map(np.cosh, (slope(lambda y, x: apply("sinh", x)),)),
    "tanh": Map(np.tanh, (slope(lambda y, x: subtract(1, _square(y))),)),
    "arcsinh": Map(np.arcsinh, (slope(lambda y, x: _inverse_root(add(_square(x), 1))),)),
    "arccosh": Map(np.arccosh, (slope(lambda y, x: _inverse_root(subtract(_square(x), 1))),)),
    "arctanh": Map(np.arctanh, (slope(lambda y, x: divide(1, subtract(1, _square(x)))),)),
    # SciPy's
    "erf": Map(_from_math(math.erf), (slope(lambda y, x: _bell(x, 1, 2 / _ROOT_PI)),)),
    "erfc": Map(_from_math(math.erfc), (slope(lambda y, x: _bell(x, 1, -2 / _ROOT_PI)),)),
    "ndtr": Map(
        _from_math(lambda x: 0.5 * math.erfc(-x / math.sqrt(2))),
        (slope(lambda y, x: apply("normal_density", x)),),
    ),
    "erfinv": Map(_special("erfinv"), (slope(lambda y, x: _bell(y, -1, _ROOT_PI / 2)),)),
    "ndtri": Map(_special("ndtri"), (slope(lambda y, x: _bell(y, -0.5, math.sqrt(2 * math.pi))),)),
    "erfcinv": Map(_special("erfcinv"), (slope(lambda y, x: _bell(y, -1, -_ROOT_PI / 2)),)),
    "erfcx": Map(_special("erfcx"), (slope(lambda y, x: subtract(multiply(add(x, x), y), 2 / _ROOT_PI)),)),
    "dawsn": Map(_special("dawsn"), (slope(lambda y, x: subtract(1, multiply(add(x, x), y))),)),
    "log_ndtr": Map(
        _special("log_ndtr"),
        (slope(lambda y, x: divide(math.sqrt(2) / _ROOT_PI, apply("erfcx", multiply(x, -math.sqrt(0.5))))),),
    ),
    "expi": Map(_special("expi"), (slope(lambda y, x: divide(apply("exp", x), x)),)),
    "exp1": Map(_special("exp1"), (slope(lambda y, x: divide(apply("exp", _negated(x)), _negated(x))),)),
    "jv": _bessel("jv", 0.5, -0.5),
    "yv": _bessel("yv", 0.5, -0.5),
    "iv": _bessel("iv", 0.5, 0.5),
    "kv": _bessel("kv", -0.5, -0.5),
    "ive": _bessel("ive", 0.5, 0.5, lambda x: _negated(apply("sign", x))),
    "kve": _bessel("kve", -0.5, -0.5, lambda x: 1),
    **{name: _of_one_order(name) for name in ("j0", "j1", "y0", "y1", "i0", "i1", "k0", "k1")},
    **{name: _of_one_order(name) for name in ("i0e", "i1e", "k0e", "k1e")},
    "gamma": Map(_special("gamma"), (slope(lambda y, x: multiply(y, apply("psi", x))),)),
    "gammasgn": Map(_special("gammasgn")),
    "gammainc": Map(_special("gammainc"), (_no_slope, slope(lambda y, a, x: _gamma_density(a, x)))),
    "gammaincc": Map(_special("gammaincc"), (_no_slope, slope(lambda y, a, x: _negated(_gamma_density(a, x))))),
    "gammaln": Map(_special("gammaln"), (slope(lambda y, x: apply("psi", x)),)),
    "psi": Map(_special("psi"), (slope(lambda y, x: apply("polygamma", 1, x)),)),
    "polygamma": Map(_polygamma, (None, slope(lambda y, order, x: apply("polygamma", add(order, 1), x)))),
    # distnet's own
    "identity": Map(np.asarray, (_same,), True),
    "stop_gradient": Map(np.asarray, (), True),
    "cast": Map(np.asarray, (lambda g, y, x: cast(g, x.dtype),), True),
    "where": Map(np.where, (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)), True),
    "strong_multiply": Map(
        lambda a, b: np.where((a == 0) | (b == 0), 0, a * b), (slope(lambda y, a, b: b), slope(lambda y, a, b: a))
    ),
    "normal_density": Map(
        lambda x: np.exp(-0.5 * np.square(x)) / math.sqrt(2 * math.pi), (slope(lambda y, x: _negated(chain(y, x))),)
    ),
    "sigmoid": Map(lambda x: np.exp(-np.logaddexp(0, -x)), (slope(lambda y, x: multiply(y, subtract(1, y))),)),
    "softplus": Map(lambda x: np.logaddexp(0, x), (slope(lambda y, x: apply("sigmoid", x)),)),
    "relu": Map(lambda x: np.maximum(x, 0), (lambda g, y, x: apply("gate", g, y),)),
    "gate": Map(lambda x, y: np.where(y > 0, x, 0), (lambda g, _, x, y: apply("gate", g, y), None)),
    # Its slope is no negative number, so the result has the sign of x, and x need not be kept.
    "leaky_relu": Map(
        lambda x, leak: np.where(x < 0, x * leak, x),
        (lambda g, y, x, leak: where(apply("less", 0, y), g, multiply(g, leak)), None),
    ),
    "mix": Map(_mix, (), True),
    "uniform": Map(_uniform, (), True),
}
