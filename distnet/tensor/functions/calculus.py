"""Running sums and products, differences, quadrature, interpolation, polynomials and convolution."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from .. import primitives as p
from ..array import Array
from ..graph import BOOL
from ..operands import HALF, ONE, TWO, ZERO, floating, given, own, partwise, traced, unshared
from ..stand_in import implement, implements
from .joining import on_axis
from .products import conjugated
from .reductions import axes_of, summable


def cut(a: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return a[on_axis(axis, slice(start, stop))]


def running(combine: np.ufunc, a: Any, axis: int) -> Any:
    """Accumulate by any associative ufunc, in a logarithmic number of steps and with no division."""
    for level in range(max(a.shape[axis] - 1, 0).bit_length()):
        step = 1 << level
        a = np.concatenate([cut(a, axis, 0, step), combine(cut(a, axis, 0, -step), cut(a, axis, step, None))], axis)
    return unshared(a)


@partwise
def _running_sum(a: Array, axis: int) -> Array:
    if a.dtype == BOOL:
        return running(np.logical_or, a, axis)
    shape = (math.prod(a.shape[:axis]), a.shape[axis], math.prod(a.shape[axis + 1 :]))
    return Array(p.reshape(p.cumulate(p.reshape(a.node, shape)), a.shape))


def _cumulative(accumulate: Callable[[Any, int], Any], neutral: Any) -> tuple[Callable[..., Any], ...]:
    """The plain function, the one that skips NaN, and the array standard's."""

    def plain(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        a = summable(a, dtype)
        a = a.ravel() if axis is None or not a.ndim else a
        return accumulate(a, normalize_axis_index(axis or 0, a.ndim))

    def skipping(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        return plain(np.where(np.isnan(a), neutral, a), axis, dtype)

    def standard(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        result = plain(x, axis, dtype)
        return np.pad(result, {axis or 0: (1, 0)}, constant_values=neutral) if include_initial else result

    return plain, skipping, standard


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not n:
        return a
    axis = normalize_axis_index(axis, np.ndim(a))
    edge = tuple(1 if each == axis else size for each, size in enumerate(np.shape(a)))
    pieces = [given(x) for x in (prepend, a, append) if x is not None]
    a = np.concatenate([x if np.ndim(x) else np.broadcast_to(x, edge) for x in pieces], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == BOOL else np.subtract)(cut(a, axis, 1, None), cut(a, axis, None, -1))
    return a


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    return np.concatenate([x for x in (to_begin, diff(traced(ary).ravel()), to_end) if x is not None], None)


def _slopes(f: Any, spacing: Any, axis: int, edge_order: int) -> Any:
    size = f.shape[axis]
    if size <= edge_order:
        raise ValueError(f"np.gradient needs at least {edge_order + 1} elements along axis {axis}, not {size}")
    if np.ndim(spacing):
        if spacing.shape != (size,):
            raise ValueError(f"coordinates of shape {spacing.shape} do not match an axis of size {size}")
        steps = np.diff(spacing).reshape(-1, *[1] * (f.ndim - 1 - axis))
        before, after, first, last = steps[:-1], steps[1:], steps[:1], steps[-1:]
        slopes = diff(f, axis=axis) / steps
        inner = (after * cut(slopes, axis, None, -1) + before * cut(slopes, axis, 1, None)) / (before + after)
    else:
        first = last = spacing
        inner = (cut(f, axis, 2, None) - cut(f, axis, None, -2)) / (TWO * spacing)
    left, right = diff(cut(f, axis, 0, 2), axis=axis) / first, diff(cut(f, axis, -2, None), axis=axis) / last
    if edge_order == 2:  # a parabola's mean slope is the mean of those at its ends
        left, right = TWO * left - cut(inner, axis, 0, 1), TWO * right - cut(inner, axis, -1, None)
    return np.concatenate([left, inner, right], axis)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f, spacings = floating(f), [given(each) for each in varargs] or [ONE]
    axes = axes_of(f, axis)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    found = tuple(_slopes(f, spacing, each, edge_order) for spacing, each in zip(spacings, axes, strict=True))
    return found[0] if len(found) == 1 else found


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = traced(y)
    if x is not None and np.ndim(x := given(x)) == 1:
        dx = np.diff(x).reshape(-1, *[1] * (y.ndim - 1 - normalize_axis_index(axis, y.ndim)))
    elif x is not None:
        dx = np.diff(x, axis=axis)
    return (dx * (cut(y, axis, 1, None) + cut(y, axis, None, -1))).sum(axis) * HALF


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    steps, half = diff(floating(p), axis=axis), period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > ZERO), half, wrapped)
    jumps = np.where(abs(steps) < (half if discont is None else discont), ZERO, wrapped - steps)
    return p + np.cumulative_sum(jumps, axis=axis, include_initial=True)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    x, xp, fp = given(x), given(xp), given(fp)
    if np.ndim(xp) != 1 or np.shape(xp) != np.shape(fp) or not len(xp):
        raise ValueError(f"xp and fp must be vectors of one length, not of shapes {np.shape(xp)} and {np.shape(fp)}")
    if period is not None:
        period, left, right = abs(period), None, None
        order = np.argsort(xp % period)
        x, xp, fp = x % period, (xp % period)[order], (fp if isinstance(order, np.ndarray) else traced(fp))[order]
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
    last = own(len(xp) - 1)
    above = np.minimum(np.maximum(np.searchsorted(xp, traced(x), "right"), ONE), last)
    (x0, x1), (f0, f1) = ((each[above - ONE], each[above]) for each in map(traced, (xp, fp)))
    inner = np.where(x0 == x1, f1, f0 + (f1 - f0) * ((x - x0) / np.where(x0 == x1, ONE, x1 - x0)))
    inner = np.where(x > xp[-1], fp[-1] if right is None else right, inner)
    return floating(np.where(x < xp[0], fp[0] if left is None else left, inner))


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = given(x)
    first, *others = [*(p if isinstance(p, list | tuple) else given(p))] or [ZERO]
    value = np.zeros_like(x) + first
    for coefficient in others:
        value = value * x + coefficient
    return value


@implements(np.polyder)
def polyder(p: Any, m: int = 1) -> Any:
    if m < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    return polyder(p[:-1] * np.arange(len(p) - 1, 0, -1), m - 1) if m else p


@implements(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    count = len(x) if N is None else N
    powers = np.cumulative_prod(np.repeat(x[:, None], max(count - 1, 0), 1), axis=1, include_initial=True)[:, :count]
    return powers if increasing else powers[:, ::-1]


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, *, w: Any = None) -> Any:
    powers, y = vander(floating(x), deg + 1), given(y)
    if w is not None:
        powers, y = powers * given(w)[:, None], (y.T * w).T
    scale = np.linalg.norm(powers, axis=0)
    return (np.linalg.lstsq(powers / scale, y, rcond)[0].T / scale).T


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = sorted((np.atleast_1d(given(x)) for x in (a, v)), key=len, reverse=True)
    if a.ndim != 1 or v.ndim != 1 or not len(v):
        raise ValueError(f"np.convolve takes two vectors that are not empty, not shapes {a.shape} and {v.shape}")
    margins: dict[str, Any] = {"full": len(v) - 1, "same": (len(v) // 2, (len(v) - 1) // 2), "valid": 0}
    if mode not in margins:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    return sliding_window_view(np.pad(a, margins[mode]), len(v)) @ v[::-1]


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = given(a), conjugated(given(v))
    return convolve(a, v[::-1], mode) if len(a) >= len(v) else convolve(v, a[::-1], mode)[::-1]


implement(dict(zip((np.cumsum, np.nancumsum, np.cumulative_sum), _cumulative(_running_sum, ZERO), strict=True)))
_PRODUCTS = _cumulative(lambda a, axis: running(np.multiply, a, axis), ONE)
implement(dict(zip((np.cumprod, np.nancumprod, np.cumulative_prod), _PRODUCTS, strict=True)))
