"""The ufuncs of `scipy.special` that follow from those in `maps`."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import primitives as p
from ..array import Array
from ..operands import HALF, INFINITY, NAN, ONE, TWO, ZERO, floating, own
from ..stand_in import FUNCTIONS, UFUNCS, not_covered
from .ufuncs import alike, mapped


def _times_log(x: Any, logarithm: Any, y: Any) -> Any:
    """0 where `x` is, whatever the logarithm."""
    return np.where(np.isnan(y), y, mapped("strong_multiply", x, logarithm))


def _relative_entropy(x: Any, y: Any) -> Any:
    edge = np.where(np.isnan(x + y), NAN, np.where((x == ZERO) & (y >= ZERO), ZERO, INFINITY))
    return np.where((x > ZERO) & (y > ZERO), x * np.log(x / y), edge)


def _logit(x: Any) -> Any:
    centred = TWO * x - ONE
    return np.where(abs(centred) < HALF, np.log1p(centred) - np.log1p(-centred), np.log(x / (ONE - x)))


def _exprel(x: Any) -> Any:
    series = np.polyval([own(1 / math.factorial(n)) for n in range(15, 0, -1)], x)
    return np.where(abs(x) < HALF, series, np.expm1(x) / x)


def _log_beta(a: Any, b: Any) -> Any:
    """In float64, since its terms nearly cancel."""
    wide = [x.astype(float, copy=False) for x in (a, b)]
    return (mapped("gammaln", wide[0]) + mapped("gammaln", wide[1]) - mapped("gammaln", wide[0] + wide[1])).astype(
        a.dtype
    )


def _beta(a: Any, b: Any) -> Any:
    return mapped("gammasgn", a) * mapped("gammasgn", b) * mapped("gammasgn", a + b) * np.exp(_log_beta(a, b))


def _box_cox(logarithm: Any, power: Any) -> Any:
    at_edge = np.where(power == ZERO, logarithm, np.expm1(power * logarithm) / power)
    return np.where(np.isinf(logarithm), at_edge, logarithm * _exprel(power * logarithm))


def _huber(delta: Any, r: Any) -> Any:
    return np.where(delta < ZERO, INFINITY, np.where(abs(r) <= delta, HALF * r * r, delta * (abs(r) - HALF * delta)))


def _pseudo_huber(delta: Any, r: Any) -> Any:
    value = r * r / (np.sqrt(ONE + np.square(r / delta)) + ONE)
    return np.where(delta < ZERO, INFINITY, np.where(delta == ZERO, ZERO, value))


def _orthogonal(first: Callable[[Any], Any], factors: Callable[[int], tuple[float, float, float]]) -> Any:
    """Polynomials with `P[k + 1] = (a * x + b) * P[k] - c * P[k - 1]`, where `a, b, c = factors(k)`."""

    def evaluate(n: Any, x: Any) -> Any:
        degrees, x = np.asarray(n), floating(x)
        if degrees.dtype.kind not in "iu" or (degrees < 0).any():
            not_covered("an orthogonal polynomial whose degree is no whole number from 0")
        values = [np.ones_like(x), first(x)]
        for k in range(1, degrees.max(initial=0)):
            a, b, c = map(own, factors(k))
            values.append((a * x + b) * values[-1] - c * values[-2])
        return np.choose(degrees, values) if degrees.ndim else values[operator.index(degrees)]

    return evaluate


_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "expit": lambda x: mapped("sigmoid", x),
    "log_expit": lambda x: -mapped("softplus", -x),
    "logit": _logit,
    "exp10": lambda x: mapped("power", own(10), x),
    "exprel": _exprel,
    "cosm1": lambda x: own(-2) * np.square(np.sin(x * HALF)),
    "xlogy": lambda x, y: _times_log(x, np.log(y), x + y),
    "xlog1py": lambda x, y: _times_log(x, np.log1p(y), x + y),
    "entr": lambda x: -_relative_entropy(x, np.ones_like(x)),
    "rel_entr": _relative_entropy,
    "kl_div": lambda x, y: _relative_entropy(x, y) - x + y,
    "huber": _huber,
    "pseudo_huber": _pseudo_huber,
    "boxcox": lambda x, lmbda: _box_cox(np.log(x), lmbda),
    "boxcox1p": lambda x, lmbda: _box_cox(np.log1p(x), lmbda),
    "loggamma": lambda x: np.where(x < ZERO, NAN, mapped("gammaln", x)),
    "betaln": _log_beta,
    "beta": _beta,
}


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*alike(*operands))


UFUNCS.update({name: _on_floats(function) for name, function in _ON_FLOATS.items()})
UFUNCS.update(
    eval_legendre=_orthogonal(np.copy, lambda k: ((2 * k + 1) / (k + 1), 0, k / (k + 1))),
    eval_chebyt=_orthogonal(np.copy, lambda k: (2, 0, 1)),
    eval_chebyu=_orthogonal(lambda x: TWO * x, lambda k: (2, 0, 1)),
    eval_hermite=_orthogonal(lambda x: TWO * x, lambda k: (2, 0, 2 * k)),
    eval_hermitenorm=_orthogonal(np.copy, lambda k: (1, 0, k)),
    eval_laguerre=_orthogonal(lambda x: ONE - x, lambda k: (-1 / (k + 1), (2 * k + 1) / (k + 1), k / (k + 1))),
)
FUNCTIONS[np.i0] = UFUNCS["i0"]


def _less_peak(x: Any, axis: Any) -> tuple[Any, Any]:
    peak = Array(p.apply("stop_gradient", np.max(x := floating(x), axis, keepdims=True).node))
    finite = np.where(np.isfinite(peak), peak, ZERO)
    return x - finite, finite


def _softmax(x: Any, axis: Any = None) -> Any:
    return (powers := np.exp(_less_peak(x, axis)[0])) / powers.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    return (shifted := _less_peak(x, axis)[0]) - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    shifted, peak = _less_peak(a if b is None else np.where(floating(b) == ZERO, -np.inf, a), axis)
    total = (np.exp(shifted) if b is None else b * np.exp(shifted)).sum(axis, keepdims=keepdims)
    logarithm = np.log(abs(total) if return_sign else total) + peak.reshape(total.shape)
    return (logarithm, np.sign(total)) if return_sign else logarithm


# SciPy converts their input before NumPy can dispatch, so only `adapting` reaches them.
NO_UFUNCS: dict[str, Callable[..., Any]] = {"softmax": _softmax, "log_softmax": _log_softmax, "logsumexp": _logsumexp}
