"""Users' values as nodes, and the type that an operation on them has.

The model's type rules: whatever meets a value of that type takes it, and constants take the type of what they meet.
Data in float64 keeps its digits until then.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import primitives as p
from .array import Array
from .complex_array import Complex
from .errors import refusal
from .graph import BOOL, FLOAT32, FLOAT64, INT, Node
from .stand_in import StandIn
from .trace import running_trace


class _OwnInt(int):
    pass


class _OwnFloat(float):
    pass


def own(number: float) -> Any:
    """A number of distnet's own formulas. It becomes a literal, where a user's number becomes an input."""
    return _OwnInt(number) if isinstance(number, int) else _OwnFloat(number)


ZERO, HALF, ONE, TWO, INFINITY, NAN = map(own, (0, 0.5, 1, 2, np.inf, np.nan))
_KINDS = {bool: "b", int: "i", float: "f", _OwnInt: "i", _OwnFloat: "f"}


def holds_stand_in(value: Any) -> bool:
    return isinstance(value, StandIn) or (isinstance(value, list | tuple) and any(map(holds_stand_in, value)))


def given(value: Any) -> Any:
    """A stand-in, a Python number, or an ordinary array of numbers."""
    if type(value) in _KINDS or isinstance(value, StandIn):
        return value
    if isinstance(value, list | tuple) and holds_stand_in(value):
        return np.stack([given(item) for item in value])
    if (stand_in := running_trace("a traced array").known_stand_in(value)) is not None:
        return stand_in
    if np.ma.is_masked(value):
        raise refusal("a masked array has no meaning here; use its .filled(0) and np.where with its .mask")
    if (array := np.asarray(value)).dtype.kind not in "fiubc":
        advice = "; use its .toarray(), or np.add.at with its indices" if hasattr(value, "toarray") else ""
        raise refusal(f"a traced array cannot be combined with {type(value).__name__} of type {array.dtype}{advice}")
    return array


def operand(value: Any) -> Any:
    """What is `given`, which must not be complex."""
    if type(value) is Array or type(value) in _KINDS:
        return value
    if (value := given(value)).dtype.kind == "c":
        raise refusal("this operation takes real numbers; apply it to .real, .imag or abs() of the complex value")
    return value


def is_complex(value: Any) -> bool:
    if type(value) is Array or type(value) in _KINDS:
        return False
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    return isinstance(value, complex) or (hasattr(value, "dtype") and value.dtype.kind == "c")


def parts(value: Any) -> tuple[Any, Any]:
    """The real and the imaginary part, in one shape."""
    if is_complex(value := given(value)):
        return value.real, value.imag
    return value, Array(p.zeros_like(value.node)) if isinstance(value, Array) else np.zeros(np.shape(value))


def complex_of(real: Any, imag: Any) -> Any:
    nodes = nodes_of(real, imag, as_float=True)
    shape = np.broadcast_shapes(nodes[0].shape, nodes[1].shape)
    return Complex(*(Array(p.broadcast(node, shape)) for node in nodes))


def partwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extend a function that is linear in its first argument to complex values."""

    @functools.wraps(function)
    def extended(a: Any, *arguments: Any, **settings: Any) -> Any:
        if isinstance(a := traced(a), Complex):
            return Complex(function(a.real, *arguments, **settings), function(a.imag, *arguments, **settings))
        return function(a, *arguments, **settings)

    return extended


def _kind(value: Any) -> str:
    return _KINDS.get(type(value)) or value.dtype.kind.replace("u", "i")


def common_type(values: Sequence[Any], as_float: bool = False, widest: bool = False) -> np.dtype:
    """Of `operand`s. An operation that only moves values takes the `widest` type, and so loses no digit."""
    model = running_trace("a traced array").dtype
    if floats := {value.dtype for value in values if isinstance(value, Array) and value.dtype.kind == "f"}:
        return model if model in floats and not widest else FLOAT64 if FLOAT64 in floats else FLOAT32
    kinds = set(map(_kind, values))
    if as_float or "f" in kinds:
        traced = [value for value in values if isinstance(value, Array)]
        return model if traced and all(value.dtype == BOOL for value in traced) else FLOAT64
    return INT if "i" in kinds else BOOL


def node_of(value: Any, dtype: np.dtype | None = None) -> Node:
    """Any real value as a node, in `dtype` or else in its own."""
    value = operand(value)
    if isinstance(value, Array):
        return value.node if dtype is None else p.cast(value.node, dtype)
    trace = running_trace("a traced array")
    if dtype is None:
        dtype = trace.dtype if getattr(value, "dtype", None) == FLOAT32 else common_type([value])
    return p.literal(value, dtype) if type(value) in (_OwnInt, _OwnFloat) else trace.constant(value, dtype)


def nodes_of(*values: Any, as_float: bool = False, widest: bool = False) -> list[Node]:
    """The values as nodes of one type."""
    first = values[0]
    if type(first) is Array and first.dtype.kind == "f":  # the common case, and the same as below
        nodes = [value.node for value in values if type(value) is Array and value.dtype == first.dtype]
        if len(nodes) == len(values):
            return nodes
    operands = [operand(value) for value in values]
    dtype = common_type(operands, as_float, widest)
    return [node_of(value, dtype) for value in operands]


def as_array(value: Any) -> Array:
    value = operand(value)
    return value if isinstance(value, Array) else Array(node_of(value))


def traced(value: Any) -> Any:
    """Any value as a stand-in, real or complex."""
    if isinstance(value, StandIn) or isinstance(value := given(value), StandIn):
        return value
    return complex_of(*parts(value)) if is_complex(value) else Array(node_of(value))


def floating(value: Any) -> Any:
    """A stand-in whose integers have become floats."""
    value = traced(value)
    return value if value.dtype.kind in "fc" else Array(nodes_of(value, as_float=True)[0])


@partwise
def unshared(a: Array) -> Array:
    """The same values in an array of their own, as NumPy returns wherever it makes no view."""
    return Array(a.node)


def model_type(dtype: Any) -> np.dtype:
    """The type of a new array for which none is named: a constant has the model's."""
    model = running_trace("a traced array").dtype
    return {"f": model, "c": np.result_type(model, np.complex64)}.get(np.dtype(dtype).kind, np.dtype(dtype))


def traced_type(dtype: Any) -> np.dtype:
    """The type that stands for one that the user names."""
    dtype = np.dtype(dtype)
    if dtype in (FLOAT32, FLOAT64, BOOL):
        return dtype
    if dtype.kind == "i" and dtype.itemsize >= 4:
        return INT
    raise refusal(f"traced arrays are float32, float64, int64 or bool, not {dtype}; use one of those")
