"""Functions of whole vectors and matrices that NumPy itself runs, and their derivatives.

One with several results stacks them as the rows of one matrix.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import primitives as p
from .graph import Node
from .maps import chain
from .primitives import swap_last_axes as transposed


class Routine(NamedTuple):
    evaluate: Callable[..., Any]
    # (the result's gradient, the result, *inputs) -> the inputs' gradients
    rule: Callable[..., Sequence[Node | None]] | None = None


def on_matrices(name: str, *inputs: Node, shape: tuple[int, ...] | None = None) -> Node:
    """A routine on stacks of matrices. Each result has this `shape`, or that of the last input."""
    leading = inputs[0].shape[:-2]
    whole = inputs[-1].shape if shape is None else (*leading, *shape)
    return p.routine(name, inputs, len(leading), whole, inputs[0].dtype)


def unstacked(x: Node, *heights: int) -> list[Node]:
    edges = itertools.pairwise(itertools.accumulate(heights, initial=0))
    return [p.select(x, p.along(x.ndim - 2, range(*pair), x.ndim)) for pair in edges]


def last_writers(indices: np.ndarray, places: np.ndarray) -> np.ndarray:
    """For each row's `places`, where in that row of `indices` it is last named, or -1."""
    writers = np.full(places.shape, -1)
    np.maximum.at(writers, (np.arange(len(indices))[:, None], indices), np.arange(indices.shape[1]))
    return writers


def _product(*matrices: Node) -> Node:
    return functools.reduce(p.matmul, matrices)


def _negated(x: Node) -> Node:
    return p.apply("negative", x)


def _compared(name: str, size: int) -> Node:
    """Each element's column, compared with its row."""
    return p.apply(name, p.iota(size, 1, 2), p.iota(size, 0, 2))


def _times(g: Node, matrices: Node) -> Node:
    return chain(p.reshape(g, (*g.shape, 1, 1)), matrices)


def _solve(g: Node, y: Node, a: Node, _b: Node) -> Sequence[Node]:
    back = on_matrices("solve", transposed(a), g)
    return _negated(p.matmul(back, transposed(y))), back


def _cofactors(a: np.ndarray) -> np.ndarray:
    """From the singular values, so that they are right where there is no inverse."""
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(is_finite, a, 0))
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.where(
        is_finite, np.sign(np.linalg.det(u @ vh))[..., None, None] * (u * others[..., None, :]) @ vh, np.nan
    )


def _cofactors_rule(g: Node, y: Node, a: Node) -> Sequence[Node]:
    inverse = transposed(on_matrices("inv", a))
    trace = p.reduce("sum", p.multiply(g, y), (g.ndim - 2, g.ndim - 1))
    return [p.subtract(p.multiply(trace, inverse), _product(inverse, transposed(g), y))]


def _cholesky(g: Node, y: Node, _a: Node) -> Sequence[Node]:
    inner, size, inverse = p.matmul(transposed(y), g), y.shape[-1], on_matrices("inv", y)
    lower = p.where(_compared("less", size), inner, p.where(_compared("equal", size), p.multiply(inner, 0.5), 0))
    return [_product(transposed(inverse), lower, inverse)]


def _over_gaps(x: Node, values: Node) -> Node:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal and where `x` is."""
    is_diagonal = _compared("equal", x.shape[-1])
    return chain(
        p.where(is_diagonal, 0, x), p.divide(1, p.where(is_diagonal, 1, p.subtract(values, transposed(values))))
    )


def _eigh(a: np.ndarray, triangle: Any) -> np.ndarray:
    values, vectors = np.linalg.eigh(a, triangle)
    return np.concatenate([values[..., None, :], vectors], -2)


def _eigh_rule(g: Node, y: Node, _a: Node) -> Sequence[Node]:
    size = y.shape[-1]
    (values, vectors), (by_values, by_vectors) = unstacked(y, 1, size), unstacked(g, 1, size)
    inner = p.where(_compared("equal", size), by_values, _over_gaps(p.matmul(transposed(vectors), by_vectors), values))
    return [_product(vectors, inner, transposed(vectors))]


def _svd(a: np.ndarray) -> np.ndarray:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return np.concatenate([u, s[..., None, :], vh.mT], -2)


def _svd_rule(g: Node, y: Node, a: Node) -> Sequence[Node]:
    (u, s, v), (by_u, by_s, by_v) = (unstacked(x, a.shape[-2], 1, a.shape[-1]) for x in (y, g))

    def side(basis: Node, by_basis: Node) -> Node:
        inner = p.matmul(transposed(basis), by_basis)
        turned = p.matmul(basis, p.multiply(_over_gaps(p.subtract(inner, transposed(inner)), p.multiply(s, s)), s))
        if basis.shape[-2] == basis.shape[-1]:
            return turned
        return p.add(turned, chain(p.subtract(by_basis, p.matmul(basis, inner)), p.divide(1, s)))

    left = p.add(p.multiply(u, by_s), side(u, by_u))
    return [p.add(p.matmul(left, transposed(v)), p.matmul(u, transposed(side(v, by_v))))]


def _qr_rule(g: Node, y: Node, a: Node) -> Sequence[Node]:
    (q, r), (by_q, by_r) = (unstacked(x, *a.shape[-2:]) for x in (y, g))
    inner = p.subtract(p.matmul(r, transposed(by_r)), p.matmul(transposed(by_q), q))
    mirrored = p.where(_compared("less", r.shape[-1]), inner, transposed(inner))
    return [transposed(on_matrices("solve", r, transposed(p.add(by_q, p.matmul(q, mirrored)))))]


def _pinv_rule(g: Node, y: Node, a: Node, _cutoff: Node) -> Sequence[Node | None]:
    back, by_back = transposed(y), transposed(g)
    left, right = p.matmul(by_back, p.matmul(y, back)), p.matmul(back, p.matmul(y, by_back))
    outside = p.add(
        p.subtract(left, p.matmul(a, p.matmul(y, left))), p.subtract(right, p.matmul(right, p.matmul(y, a)))
    )
    return p.subtract(outside, p.matmul(back, p.matmul(g, back))), None


ROUTINES: dict[str, Routine] = {
    "argsort": Routine(lambda x: np.argsort(x, stable=True)),
    "last_writers": Routine(last_writers),
    "solve": Routine(np.linalg.solve, _solve),
    "inv": Routine(np.linalg.inv, lambda g, y, a: [_negated(_product(transposed(y), g, transposed(y)))]),
    "det": Routine(np.linalg.det, lambda g, y, a: [_times(g, on_matrices("cofactors", a))]),
    "cofactors": Routine(_cofactors, _cofactors_rule),
    "det_sign": Routine(lambda a: np.linalg.slogdet(a).sign),
    "log_det": Routine(
        lambda a: np.linalg.slogdet(a).logabsdet, lambda g, y, a: [_times(g, transposed(on_matrices("inv", a)))]
    ),
    "cholesky": Routine(np.linalg.cholesky, _cholesky),
    "eigh_L": Routine(lambda a: _eigh(a, "L"), _eigh_rule),
    "eigh_U": Routine(lambda a: _eigh(a, "U"), _eigh_rule),
    "svd": Routine(_svd, _svd_rule),
    "qr": Routine(lambda a: np.concatenate(np.linalg.qr(a), -2), _qr_rule),
    "pinv": Routine(lambda a, cutoff: np.linalg.pinv(a, cutoff), _pinv_rule),
}
