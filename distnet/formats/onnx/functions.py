"""Elementwise functions in terms of those that ONNX has. To add one, add a line to a table."""

import functools
import math
from collections.abc import Callable, Sequence

from ...kernels.functions import _tail_series
from ...tensor import primitives as p
from ...tensor.graph import BOOL, FLOAT32, FLOAT64, INT, Node
from ...tensor.primitives import add, apply, cast, divide, multiply, subtract, where

type Definition = Callable[..., Node]

absolute, negative, exp, log, sqrt, square, less, equal, either, both = (
    functools.partial(apply, name)
    for name in "absolute negative exp log sqrt square less equal bitwise_or bitwise_and".split()  # noqa: SIM905
)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    start = p.literal(coefficients[-1], x.dtype)
    return functools.reduce(lambda total, term: add(multiply(total, x), term), coefficients[-2::-1], start)


def _with_sign(size: Node, x: Node) -> Node:
    return where(less(x, 0), negative(size), size)


def _log1p(x: Node) -> Node:
    rounded = add(x, 1)
    corrected = multiply(log(rounded), divide(x, subtract(rounded, 1)))
    return where(either(equal(rounded, 1), equal(x, math.inf)), x, corrected)


def _arctan(x: Node) -> Node:
    """The float32 angle, plus the tangent of what it misses."""
    size = absolute(x)
    is_steep = less(1, size)
    slope = where(is_steep, divide(1, size), size)
    guess = cast(apply("arctan", cast(slope, FLOAT32)), x.dtype)
    tangent = apply("tan", guess)
    angle = add(guess, divide(subtract(slope, tangent), add(1, multiply(slope, tangent))))
    return _with_sign(where(is_steep, subtract(math.pi / 2, angle), angle), x)


def _arctan2(a: Node, b: Node) -> Node:
    up, along = absolute(a), absolute(b)
    angle = apply("arctan", where(equal(up, along), cast(less(0, up), a.dtype), divide(up, along)))
    return apply("copysign", where(apply("signbit", b), subtract(math.pi, angle), angle), a)


def _arcsinh(x: Node) -> Node:
    size = absolute(x)
    near = apply("log1p", add(size, divide(square(x), add(1, sqrt(add(1, square(x)))))))
    return _with_sign(where(less(1e9, size), add(log(size), math.log(2)), near), x)


def _arccosh(x: Node) -> Node:
    excess = subtract(x, 1)
    return apply("log1p", add(excess, multiply(sqrt(excess), sqrt(add(x, 1)))))


def _normal_tail(size: Node) -> Node:
    """The probability beyond `size` >= 0, by the series that the kernels use."""
    slope, offset, series = _tail_series(24, 37.6)
    t = divide(4, add(4, apply("minimum", size, 39)))
    return multiply(
        exp(multiply(square(size), -0.5)), multiply(t, _polynomial(add(multiply(t, slope), offset), series))
    )


def _ndtr(x: Node) -> Node:
    tail = _normal_tail(absolute(x))
    return where(less(x, 0), tail, subtract(1, tail))


def _erf(x: Node) -> Node:
    taylor = [(-1) ** n * 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1)) for n in range(16)]
    far = _with_sign(subtract(1, apply("erfc", absolute(x))), x)
    return where(less(absolute(x), 0.8), multiply(x, _polynomial(square(x), taylor)), far)


def _remainder(a: Node, b: Node) -> Node:
    rest = apply("fmod", a, b)
    return where(both(apply("not_equal", rest, 0), apply("bitwise_xor", less(rest, 0), less(b, 0))), add(rest, b), rest)


def _floor_divide(a: Node, b: Node) -> Node:
    return where(equal(b, 0), divide(a, b), apply("rint", divide(subtract(a, apply("remainder", a, b)), b)))


def _whole_floor_divide(a: Node, b: Node) -> Node:
    is_zero = equal(b, 0)
    return where(is_zero, 0, divide(subtract(a, apply("remainder", a, b)), where(is_zero, 1, b)))


def _common_bits(a: Node, b: Node) -> Node:
    """Opset 17 has no operators on bits, so each is taken by a division. The last is the sign."""

    def bits(x: Node) -> Node:
        return apply("remainder", divide(p.reshape(apply("remainder", x, 1 << 62), (*x.shape, 1)), weights), 2)

    def is_high(x: Node) -> Node:
        return less(1, apply("remainder", apply("floor_divide", x, 1 << 61), 4))

    weights = apply("power", 2, p.iota(62))
    shared = multiply(bits(a), bits(b))
    low = p.reshape(p.matmul(p.with_axes(shared, max(2, shared.ndim)), p.reshape(weights, (62, 1))), shared.shape[:-1])
    high = multiply(cast(both(is_high(a), is_high(b)), INT), 1 << 62)
    return add(add(low, high), multiply(cast(both(less(a, 0), less(b, 0)), INT), -(1 << 63)))


def _same(x: Node) -> Node:
    return x


_OF_ANY: dict[str, Definition] = {
    "identity": _same,
    "stop_gradient": _same,
    "not_equal": lambda a, b: apply("invert", equal(a, b)),
    "square": lambda x: multiply(x, x),
}
_OF_BOOLEANS: dict[str, Definition] = {
    "where": lambda c, a, b: either(both(c, a), both(apply("invert", c), b)),
    "less": lambda a, b: both(apply("invert", a), b),
    "less_equal": lambda a, b: either(apply("invert", a), b),
    **dict.fromkeys(("add", "maximum"), either),
    **dict.fromkeys(("multiply", "minimum"), both),
    "absolute": _same,
}
_OF_INTEGERS: dict[str, Definition] = {
    **dict.fromkeys(("floor", "ceil", "trunc"), _same),
    "fmod": lambda a, b: _with_sign(apply("remainder", absolute(a), absolute(b)), a),
    "floor_divide": _whole_floor_divide,
    "relu": lambda x: apply("maximum", x, 0),
    "invert": lambda x: subtract(-1, x),
    "left_shift": lambda a, b: multiply(a, apply("power", 2, b)),
    "right_shift": lambda a, b: apply("floor_divide", a, apply("power", 2, apply("minimum", b, 62))),
    "bitwise_and": _common_bits,
    "bitwise_or": lambda a, b: subtract(add(a, b), both(a, b)),
    "bitwise_xor": lambda a, b: subtract(add(a, b), multiply(both(a, b), 2)),
}
_OF_FLOATS: dict[str, Definition] = {
    "trunc": lambda x: _with_sign(apply("floor", absolute(x)), x),
    "signbit": lambda x: either(less(x, 0), less(divide(1, x), 0)),
    "copysign": lambda a, b: multiply(absolute(a), where(apply("signbit", b), -1, p.literal(1, a.dtype))),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "cbrt": lambda x: _with_sign(apply("power", absolute(x), 1 / 3), x),
    "expm1": lambda x: multiply(apply("tanh", multiply(x, 0.5)), add(exp(x), 1)),
    "log1p": _log1p,
    "arctan2": _arctan2,
    "erfc": lambda x: cast(multiply(_ndtr(multiply(cast(x, FLOAT64), -math.sqrt(2))), 2), x.dtype),
    "ndtr": lambda x: multiply(add(apply("erf", divide(x, math.sqrt(2))), 1), 0.5),
    "normal_density": lambda x: divide(exp(multiply(multiply(x, x), -0.5)), math.sqrt(2 * math.pi)),
    "strong_multiply": lambda a, b: where(either(equal(a, 0), equal(b, 0)), 0, multiply(a, b)),
    "gate": lambda x, y: where(less(0, y), x, 0),
}
# ONNX has these, but onnxruntime runs them in float32 alone, or with too few digits.
_OF_FLOAT64: dict[str, Definition] = {
    "tan": lambda x: divide(apply("sin", x), apply("cos", x)),
    "arctan": _arctan,
    "arcsin": lambda x: apply("arctan", divide(x, sqrt(multiply(subtract(1, x), add(1, x))))),
    "arccos": lambda x: multiply(apply("arctan", sqrt(divide(subtract(1, x), add(1, x)))), 2),
    "sinh": lambda x: multiply(apply("tanh", x), apply("cosh", x)),
    "cosh": lambda x: multiply(add(exp(x), exp(negative(x))), 0.5),
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda x: multiply(subtract(apply("log1p", x), apply("log1p", negative(x))), 0.5),
    "erf": _erf,
    "ndtr": _ndtr,
    "sigmoid": lambda x: divide(1, add(1, exp(negative(x)))),
    "softplus": lambda x: add(apply("maximum", x, 0), apply("log1p", exp(negative(absolute(x))))),
}
_BY_TYPE = {BOOL: _OF_BOOLEANS, INT: _OF_INTEGERS, FLOAT32: _OF_FLOATS, FLOAT64: _OF_FLOATS | _OF_FLOAT64}


def map_definition(node: Node, *operands: Node) -> Node | None:
    if node.setting == "leaky_relu" and (node.dtype == FLOAT64 or operands[1].op != "literal"):
        return where(less(operands[0], 0), multiply(*operands), operands[0])
    define = _BY_TYPE.get(operands[-1].dtype, {}).get(node.setting) or _OF_ANY.get(node.setting)
    return define(*operands) if define else None
