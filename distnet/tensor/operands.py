"""Users' values as nodes, and the type that an operation on them has.

The model's type rules: whatever meets a value of that type takes it, and constants take the type of what they meet.
Data in float64 keeps its digits until then.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import primitives as p
from .array import Array, StandIn
from .errors import refusal
from .graph import BOOL, FLOAT32, FLOAT64, INT, Node
from .trace import running_trace

_KINDS = {bool: "b", int: "i", float: "f"}


def holds_stand_in(value: Any) -> bool:
    return isinstance(value, StandIn) or (isinstance(value, list | tuple) and any(map(holds_stand_in, value)))


def operand(value: Any) -> Any:
    """An `Array`, a Python number, or a real array of real numbers."""
    if type(value) in _KINDS or isinstance(value, Array):
        return value
    if isinstance(value, list | tuple) and holds_stand_in(value):
        return operand(np.stack([item if isinstance(item, StandIn) else as_array(item) for item in value]))
    if (stand_in := running_trace("a traced array").stand_ins.get(id(value))) is not None:
        return stand_in
    if np.ma.is_masked(value):
        raise refusal("a masked array has no meaning here; use its .filled(0) and np.where with its .mask")
    if isinstance(value, StandIn) or (array := np.asarray(value)).dtype.kind == "c":
        raise refusal("this operation takes real numbers; apply it to .real, .imag or abs() of the complex value")
    if array.dtype.kind not in "fiub":
        raise TypeError(f"a traced array cannot be combined with {type(value).__name__} of type {array.dtype}")
    return array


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
    return trace.constant(value, dtype)


def nodes_of(*values: Any, as_float: bool = False, widest: bool = False) -> list[Node]:
    """The values as nodes of one type."""
    operands = [operand(value) for value in values]
    dtype = common_type(operands, as_float, widest)
    return [node_of(value, dtype) for value in operands]


def as_array(value: Any) -> Array:
    value = operand(value)
    return value if isinstance(value, Array) else Array(node_of(value))


def traced_type(dtype: Any) -> np.dtype:
    """The type that stands for one that the user names."""
    dtype = np.dtype(dtype)
    if dtype in (FLOAT32, FLOAT64, BOOL):
        return dtype
    if dtype.kind == "i" and dtype.itemsize >= 4:
        return INT
    raise refusal(f"traced arrays are float32, float64, int64 or bool, not {dtype}")
