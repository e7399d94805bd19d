"""Norms, and the linear algebra of stacks of small matrices."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from .. import primitives as p
from ..array import Array
from ..errors import TraceError
from ..graph import Node
from ..operands import ONE, ZERO, complex_of, floating, given, is_complex, node_of, nodes_of, own, traced, unshared
from ..routines import on_matrices, unstacked
from ..stand_in import implements, not_covered
from .reductions import axes_of, squared_size
from .taking import offsets
from .ufuncs import root


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = floating(x)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors")
    if ord == 2:
        return root(squared_size(x).sum(axis, keepdims=keepdims))
    sizes = abs(x)
    if ord == math.inf:
        return sizes.max(axis, keepdims=keepdims, initial=ZERO)
    if ord == -math.inf:
        return sizes.min(axis, keepdims=keepdims)
    if ord == 0:
        return (sizes != ZERO).astype(sizes.dtype).sum(axis, keepdims=keepdims)
    return (sizes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    if x.ndim < 2:
        raise ValueError(f"an array of shape {x.shape} holds no matrix")
    if ord in ("fro", "f", None):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord not in ("nuc", 2, -2, 1, -1, math.inf, -math.inf):
        raise ValueError("Invalid norm order for matrices.")
    sizes = svdvals(x) if ord in ("nuc", 2, -2) else abs(floating(x)).sum(-2 if abs(ord) == 1 else -1)
    found = sizes.sum(-1) if ord == "nuc" else sizes.max(-1, initial=ZERO) if ord > 0 else sizes.min(-1)
    return found[..., None, None] if keepdims else found


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_of(x, axis)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    found = matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord)
    return np.expand_dims(found, axes) if keepdims else found


def _matrices(a: Any, are_square: bool = True) -> Node:
    shape = np.shape(a)
    if len(shape) < 2 or (are_square and shape[-1] != shape[-2]):
        raise LinAlgError(f"an array of shape {shape} is no stack of {'square ' * are_square}matrices")
    return node_of(floating(a))


def _identity(a: Any) -> Any:
    return np.full_like(a, offsets(*a.shape[-2:]) == ZERO)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = given(a), given(b)
    if np.ndim(b) == 1:
        return solve(a, b[:, None])[..., 0]
    size = _matrices(a.real).shape[-1]
    if np.ndim(b) < 2 or b.shape[-2] != size:
        raise ValueError(
            f"solve: shapes {a.shape} and {np.shape(b)} do not match; give a stack of vectors as b[..., None]"
        )
    if is_complex(a):  # as a real system of twice the size
        both = solve(np.block([[a.real, -a.imag], [a.imag, a.real]]), np.concatenate([b.real, b.imag], -2))
        return complex_of(both[..., :size, :], both[..., size:, :])
    if is_complex(b):
        return complex_of(solve(a, b.real), solve(a, b.imag))
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Array(
        on_matrices("solve", *(p.broadcast(x, (*leading, *x.shape[-2:])) for x in nodes_of(a, b, as_float=True)))
    )


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    return solve(a, _identity(a.real)) if is_complex(a) else Array(on_matrices("inv", _matrices(a)))


def _expanded(a: Any, rows: range, columns: list[int]) -> Any:
    """A determinant, expanded along its first row."""
    if len(rows) == 1:
        return a[..., rows[0], columns[0]]
    terms = [a[..., rows[0], each] * _expanded(a, rows[1:], [x for x in columns if x != each]) for each in columns]
    return functools.reduce(operator.sub, terms[1::2], functools.reduce(operator.add, terms[::2]))


@implements(np.linalg.det)
def det(a: Any) -> Any:
    if 1 <= (size := _matrices(a.real).shape[-1]) <= 3:  # which compiles, and has all derivatives everywhere
        return unshared(_expanded(floating(a), range(size), list(range(size))))
    return Array(on_matrices("det", _matrices(a), shape=()))


def _symmetric(a: Any, triangle: str) -> Node:
    """NumPy reads one triangle, so only that has a gradient."""
    node = _matrices(a)
    distances = offsets(*node.shape[-2:])
    return p.where((distances <= ZERO if triangle == "L" else distances >= ZERO).node, node, p.swap_last_axes(node))


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Any:
    lower = on_matrices("cholesky", _symmetric(a, "U" if upper else "L"))
    return Array(p.swap_last_axes(lower) if upper else lower)


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    if (triangle := UPLO.upper()) not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    size = (node := _symmetric(a, triangle)).shape[-1]
    values, vectors = map(Array, unstacked(on_matrices(f"eigh_{triangle}", node, shape=(size + 1, size)), 1, size))
    return EighResult(values[..., 0, :], vectors)


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    rows, columns = (node := _matrices(a, are_square=False)).shape[-2:]
    if full_matrices and compute_uv and rows != columns:
        not_covered("np.linalg.svd of a matrix that is not square, unless full_matrices=False")
    stacked = on_matrices("svd", node, shape=(rows + 1 + columns, min(rows, columns)))
    u, s, v = map(Array, unstacked(stacked, rows, 1, columns))
    return SVDResult(u, s[..., 0, :], unshared(v.mT)) if compute_uv else s[..., 0, :]


@implements(np.linalg.svdvals)
def svdvals(x: Any) -> Any:
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    rows, columns = (node := _matrices(a, are_square=False)).shape[-2:]
    if rows < columns or mode not in ("reduced", "r", "complete" if rows == columns else "r"):
        not_covered(f"np.linalg.qr in the mode {mode!r} for a matrix of shape {(rows, columns)}")
    q, r = map(Array, unstacked(on_matrices("qr", node, shape=(rows + columns, columns)), rows, columns))
    return np.triu(r) if mode == "r" else QRResult(q, np.triu(r))


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, *, rtol: Any = 1e-15) -> Any:
    node = _matrices(a, are_square=False)
    cutoff = _rounding(node) if rcond is None and rtol is None else rtol if rcond is None else rcond
    cutoffs = p.broadcast(node_of(cutoff, node.dtype), node.shape[:-2])
    return Array(on_matrices("pinv", node, cutoffs, shape=node.shape[:-3:-1]))


def _rounding(a: Any) -> Any:
    return own(float(np.finfo(a.dtype).eps) * max(a.shape[-2:]))


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Any:
    values = svdvals(a := np.atleast_2d(floating(A)))
    if tol is None:
        tol = values.max(-1, initial=ZERO) * (_rounding(a) if rtol is None else rtol)
    return (values > np.expand_dims(tol, -1)).sum(-1)


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    a, b = floating(a), given(b)
    if a.ndim != 2 or np.ndim(b) not in (1, 2) or len(a) != len(b):
        raise LinAlgError(f"lstsq: shapes {a.shape} and {np.shape(b)} do not match")
    rcond = _rounding(a) if rcond is None else np.where(rcond < 0, np.finfo(a.dtype).eps, rcond)
    x, rank = pinv(a, rcond) @ b, matrix_rank(a, rtol=rcond)
    residuals = np.atleast_1d(squared_size(a @ x - b).sum(0))[: None if len(a) > a.shape[1] else 0]
    message = "np.linalg.lstsq has no residuals where the columns are dependent; compute ((a @ x - b) ** 2).sum(0)"
    return x, Array(p.checked(residuals.node, (rank < own(a.shape[1])).node, TraceError, message)), rank, svdvals(a)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    _matrices(a.real)
    if (n := operator.index(n)) <= 1:
        return a if n == 1 else matrix_power(inv(a), -n) if n else _identity(a)
    half = matrix_power(a @ a, n // 2)
    return half @ a if n % 2 else half


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        ratio = (values := svdvals(x))[..., 0] / values[..., -1]
        return ONE / ratio if p == -2 else ratio
    return matrix_norm(x, ord=p) * matrix_norm(inv(traced(x)), ord=p)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return eigh(a, UPLO).eigenvalues


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    return SlogdetResult(*(Array(on_matrices(name, _matrices(a), shape=())) for name in ("det_sign", "log_det")))
