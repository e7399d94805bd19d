"""Weighted means, quantiles and covariances."""

import functools
from typing import Any

import numpy as np

from .. import primitives as p
from ..array import Array
from ..graph import FLOAT64, INT
from ..operands import (
    HALF,
    NAN,
    ONE,
    ZERO,
    as_array,
    complex_of,
    floating,
    given,
    is_complex,
    node_of,
    own,
    parts,
    unshared,
)
from ..stand_in import implement, implements, not_covered
from .products import conjugated
from .reductions import axes_of, merged


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = floating(a)
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        return (mean, np.full_like(mean, own(a.size / max(mean.size, 1)))) if returned else mean
    weights = given(weights) if np.ndim(weights) else floating(weights)
    if weights.shape != a.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        axes = axes_of(a, axis)
        if np.shape(weights) != tuple(a.shape[each] for each in axes):
            raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
        weights = np.expand_dims(weights.transpose(np.argsort(axes)), tuple(x for x in range(a.ndim) if x not in axes))
    total, message = weights.sum(axis, keepdims=keepdims), "Weights sum to zero, can't be normalized"
    if isinstance(total, Array):
        total = Array(p.checked(total.node, (total == ZERO).node, ZeroDivisionError, message))
    elif not np.all(total):
        raise ZeroDivisionError(message)
    mean = (a * weights).sum(axis, keepdims=keepdims) / total
    return (mean, np.full_like(mean, total)) if returned else mean


# Hyndman and Fan's alpha and beta
_CONTINUOUS = {"linear": (1, 1), "hazen": (0.5, 0.5), "weibull": (0, 0), "interpolated_inverted_cdf": (0, 1)}
_CONTINUOUS |= {"median_unbiased": (1 / 3, 1 / 3), "normal_unbiased": (3 / 8, 3 / 8)}
_ROUNDED = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _quantile(
    skips_nan: bool,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    if method not in (*_CONTINUOUS, *_ROUNDED, "midpoint"):
        not_covered(f"a quantile by the method {method!r}")
    a = as_array(a) if method in _ROUNDED else floating(a)
    fractions, message = Array(node_of(q, FLOAT64)).ravel(), "Quantiles must be in the range [0, 1]"
    if isinstance(q := given(q), Array):
        fractions = Array(p.checked(fractions.node, (~(abs(fractions - HALF) <= HALF)).node, ValueError, message))
    elif not np.all((q >= 0) & (q <= 1)):
        raise ValueError(message)
    axes = axes_of(a, axis)
    rows = merged(a, axes)
    rows = np.sort(rows) if rows.shape[-1] else np.full_like(rows, NAN, shape=(*rows.shape[:-1], 1))
    count = (~np.isnan(rows)).sum(-1, keepdims=True) if skips_nan else own(rows.shape[-1])
    alpha, beta = _CONTINUOUS.get(method, (1, 1))
    place = np.clip((count + own(1 - alpha - beta)) * fractions + own(alpha - 1), ZERO, np.maximum(count - ONE, ZERO))
    place = _ROUNDED.get(method, np.copy)(place.reshape((1,) * (rows.ndim - place.ndim) + place.shape))
    low, high = (np.take_along_axis(rows, rounded(place).astype(INT), -1) for rounded in (np.floor, np.ceil))
    share = (place - np.floor(place)).astype(a.dtype)
    found = (low + high) * HALF if method == "midpoint" else low + np.where(low == high, ZERO, (high - low) * share)
    if not skips_nan and a.dtype.kind == "f":
        found = np.where(np.isnan(rows[..., -1:]), NAN, found)
    shape = [1 if each in axes else size for each, size in enumerate(a.shape)] if keepdims else rows.shape[:-1]
    return unshared((np.moveaxis(found, -1, 0) if np.ndim(q) else found).reshape((*np.shape(q), *shape)))


def _percentile(skips_nan: bool, a: Any, q: Any, axis: Any = None, **settings: Any) -> Any:
    return _quantile(skips_nan, a, given(q) / 100, axis, **settings)


def _median(skips_nan: bool, a: Any, axis: Any = None, **settings: Any) -> Any:
    return _quantile(skips_nan, a, HALF, axis, method="midpoint", **settings)


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    def by_observation(x: Any, is_by_rows: bool) -> Any:
        if np.ndim(x := given(x)) > 2:
            raise ValueError(f"np.cov takes vectors or matrices, not shape {x.shape}")
        return np.reshape(x, (-1, 1)) if np.ndim(x) < 2 else x.T if is_by_rows else x

    tables = [by_observation(m, rowvar)]
    if y is not None:
        tables.append(by_observation(y, rowvar or np.shape(y)[:1] == (1,)))
    table = floating(np.concatenate(tables, 1, dtype=dtype))
    ddof = own(int(not bias)) if ddof is None else ddof
    if fweights is None and aweights is None:
        weighted = centred = table - table.mean(0)
        freedom = len(table) - ddof
    else:
        reliability = ONE if aweights is None else given(aweights)
        weights = reliability * (ONE if fweights is None else given(fweights))
        centred = table - average(table, 0, weights)
        weighted = centred * weights[:, None]
        freedom = weights.sum() - ddof * (weights * reliability).sum() / weights.sum()
    return (centred.T @ conjugated(weighted) / np.maximum(freedom, ZERO)).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariances = cov(x, y, rowvar, dtype=dtype)
    if not covariances.ndim:
        return covariances / covariances
    spreads = np.sqrt(np.diagonal(covariances).real)
    found = covariances / spreads[:, None] / spreads
    real, imag = (np.clip(part, own(-1), ONE) for part in parts(found))
    return complex_of(real, imag) if is_complex(found) else real


for _plain, _skipping, _function in (
    (np.quantile, np.nanquantile, _quantile),
    (np.percentile, np.nanpercentile, _percentile),
    (np.median, np.nanmedian, _median),
):
    implement({_plain: functools.partial(_function, False), _skipping: functools.partial(_function, True)})
