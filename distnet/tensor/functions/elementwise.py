"""Functions of each element that are no ufuncs: choosing, clipping, rounding, comparing and converting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import primitives as p
from ..array import Array
from ..errors import refusal
from ..graph import BOOL
from ..operands import (
    INFINITY,
    ONE,
    ZERO,
    common_type,
    complex_of,
    floating,
    given,
    holds_stand_in,
    is_complex,
    model_type,
    node_of,
    nodes_of,
    own,
    parts,
    partwise,
    traced,
    traced_type,
)
from ..stand_in import implement, implements
from .ufuncs import truth


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    if is_complex(choices):
        return complex_of(*(where(condition, *pair) for pair in zip(*map(parts, choices), strict=True)))
    if holds_stand_in(choices := tuple(map(given, choices))):
        nodes = nodes_of(*choices)
    else:
        nodes = [node_of(choice, model_type(common_type(choices))) for choice in choices]
    return Array(p.where(node_of(condition, BOOL), *nodes))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return default


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *arguments: Any, **settings: Any) -> Any:
    if any(map(callable, funclist)):
        raise refusal(
            "np.piecewise gives each function a part of x whose size depends on data; use np.select or np.where"
        )
    conditions = [*condlist] if isinstance(condlist, list | tuple) else [condlist]
    default = funclist[-1] if len(funclist) == len(conditions) + 1 else 0
    chosen = select(conditions[::-1], funclist[: len(conditions)][::-1], default)
    return np.full_like(traced(x), chosen)


@implements(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    a, *options = np.broadcast_arrays(traced(a).astype(int, casting="safe"), *choices)
    last = own(len(options) - 1)
    a = {"raise": a, "wrap": a % own(len(options)), "clip": np.clip(a, ZERO, last)}[mode]
    a = Array(p.checked(a.node, ((a < ZERO) | (a > last)).node, ValueError, "invalid entry {} in choice array"))
    return np.take_along_axis(np.stack(options, -1), a[..., None], -1)[..., 0]


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    raised = traced(a) if low is None else np.maximum(traced(a), low)
    if high is None:
        return raised.copy() if low is None else raised
    return np.minimum(raised, high)


@implements(np.round, np.around)
@partwise
def round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind != "f" and decimals >= 0:
        return a.copy()
    scale = own(10.0 ** abs(decimals))
    rounded = np.rint(a / scale) * scale if decimals < 0 else np.rint(a * scale) / scale if decimals else np.rint(a)
    return rounded.astype(a.dtype, copy=False)


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if is_complex(x):
        result = complex_of(*(nan_to_num(part, True, nan, posinf, neginf) for part in parts(x)))
    elif x.dtype.kind == "f":
        largest = float(np.finfo(x.dtype).max)
        fills = [nan, own(largest) if posinf is None else posinf, own(-largest) if neginf is None else neginf]
        result = select([np.isnan(x), np.isposinf(x), np.isneginf(x)], fills, x)
    else:
        result = x.copy()
    if copy:
        return result
    x[...] = result
    return x


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = floating(a), given(b)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a1, a2 = traced(a1), traced(a2)
    return a1.shape == a2.shape and isclose(a1, a2, ZERO, ZERO, equal_nan).all()


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    found = (traced(element)[..., None] == np.ravel(given(test_elements))).any(-1)
    return ~found if invert else found


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = x * own(math.pi)
    # Near 0 the quotient's derivatives cancel to noise, and the series' do not.
    series = np.polyval([own((-1) ** n / math.factorial(2 * n + 1)) for n in range(8, -1, -1)], np.square(angle))
    return np.where(abs(angle) < ONE, series, np.sin(angle) / angle)


@implements(np.copy)
@partwise
def copy(a: Array, order: str = "K", subok: bool = False) -> Array:
    return Array(p.apply("identity", a.node))


@implements(np.astype, "ndarray.astype")
def astype(x: Any, dtype: Any, *, casting: Any = "unsafe", copy: bool = True) -> Any:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"Cannot cast array data from {x.dtype} to {np.dtype(dtype)} according to the rule {casting!r}")
    if x.dtype == dtype:
        return np.copy(x) if copy else x
    if np.dtype(dtype).kind == "c":
        return complex_of(*(astype(part, np.finfo(dtype).dtype) for part in parts(x)))
    if np.dtype(dtype) == BOOL:
        return truth(x)
    return Array(node_of(x.real, traced_type(dtype)))


def _imag(val: Any) -> Any:
    reason = "the imaginary part of a real array cannot be written; convert it with .astype(complex) first"
    return val.imag if is_complex(val) else Array(p.zeros_like(val.node), read_only=reason)


_TABLE: dict[Any, Callable[..., Any]] = {
    np.real: lambda val: val.real if is_complex(val) else val,
    np.imag: _imag,
    np.angle: lambda z, deg=False: np.arctan2(z.imag, z.real) * own(180 / math.pi if deg else 1.0),
    np.isreal: lambda x: x.imag == ZERO,
    np.iscomplex: lambda x: x.imag != ZERO,
    np.isposinf: lambda x: x == INFINITY,
    np.isneginf: lambda x: x == own(-math.inf),
    np.fix: np.trunc,
    np.allclose: lambda *arguments, **settings: isclose(*arguments, **settings).all(),
    np.array_equiv: lambda a1, a2: np.all(traced(a1) == a2),
    **dict.fromkeys(("ndarray.conj", "ndarray.conjugate"), lambda a: np.conjugate(a) if is_complex(a) else a),
}
implement(_TABLE)
