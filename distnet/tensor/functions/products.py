"""Matrix products and their kin."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .. import primitives as p
from ..array import Array
from ..graph import FLOAT64, Node
from ..operands import given, is_complex, nodes_of, traced
from ..stand_in import UFUNCS, implement, implements


def _stacked_product(left: Node, right: Node) -> Node:
    leading = left.shape[:-2] if right.ndim == 2 else np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if math.prod(right.shape[:-2]) == 1:
        return p.with_axes(p.matmul(left, p.reshape(right, right.shape[-2:])), len(leading) + 2)
    if math.prod(left.shape[:-2]) == 1:  # one matrix for the whole stack need not be copied
        return p.swap_last_axes(_stacked_product(p.swap_last_axes(right), p.swap_last_axes(left)))
    return p.matmul(*(p.broadcast(x, (*leading, *x.shape[-2:])) for x in (left, right)))


def _matmul(a: Any, b: Any) -> Array:
    left, right = nodes_of(a, b)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[max(-2, -right.ndim)]:
        raise ValueError(f"matmul: shapes {left.shape} and {right.shape} do not match")
    matrices = [p.with_axes(left, 2), right if right.ndim > 1 else p.reshape(right, (right.size, 1))]
    product = _stacked_product(*(x if x.is_float else p.cast(x, FLOAT64) for x in matrices))
    *leading, rows, columns = product.shape
    shape = (*leading, *[rows] * (left.ndim > 1), *[columns] * (right.ndim > 1))
    return Array(p.cast(p.reshape(product, shape), left.dtype))


def conjugated(x: Any) -> Any:
    return np.conjugate(x) if is_complex(x) else x


@implements(np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1, keepdims: bool = False) -> Any:
    a, b = np.moveaxis(given(x1), axis, -1), np.moveaxis(given(x2), axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: shapes {np.shape(x1)} and {np.shape(x2)} do not match on axis {axis}")
    result = np.einsum("...i,...i->...", conjugated(a), b)
    return np.expand_dims(result, axis) if keepdims else result


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = (x if hasattr(x, "ndim") else np.asarray(x) for x in map(given, (a, b)))
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    if (summed := [a.shape[axis] for axis in left]) != [b.shape[axis] for axis in right]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match on the axes {left} and {right}")
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    rows, columns, size = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    return (a.reshape(*rows, size) @ b.reshape(size, math.prod(columns))).reshape((*rows, *columns))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = given(a), given(b)
    if not np.ndim(a) or not np.ndim(b):
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    a, b = given(a), given(b)
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = given(a), given(b)
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (ndim - np.ndim(x)) + np.shape(x) for x in (a, b))
    product = np.reshape(a, [n for size in left for n in (size, 1)]) * np.reshape(
        b, [n for size in right for n in (1, size)]
    )
    return product.reshape([first * second for first, second in zip(left, right, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = np.moveaxis(given(a), axisa, -1), np.moveaxis(given(b), axisb, -1)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"a cross product takes vectors of 3 elements, not {a.shape[-1]} and {b.shape[-1]}")
    components = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(components, axisc if components[0].ndim else 0)


def _outer(a: Any, b: Any) -> Any:
    return np.ravel(given(a))[:, None] * np.ravel(given(b))


def _matvec(matrix: Any, vector: Any) -> Any:
    matrix, vector = given(matrix), given(vector)
    return vector @ matrix.T if np.ndim(matrix) == 2 else (matrix @ vector[..., None])[..., 0]


UFUNCS.update(
    matmul=_matmul,
    vecdot=vecdot,
    matvec=_matvec,
    vecmat=lambda vector, matrix: _matvec(given(matrix).mT, conjugated(given(vector))),
)
implement(
    {
        np.outer: _outer,
        np.linalg.outer: lambda x1, x2: np.einsum("i,j->ij", x1, x2),
        np.vdot: lambda a, b: vecdot(np.ravel(given(a)), np.ravel(given(b))),
        np.linalg.matmul: lambda x1, x2: traced(x1) @ x2,
        np.linalg.multi_dot: lambda arrays: functools.reduce(np.dot, map(given, arrays)),
    }
)
