"""Matrix products of strided views, which makes convolution a product too: no patch is copied."""

import math
from typing import Any, NamedTuple

import numpy as np

from .activations import relu
from .blocking import blocking_of, is_better_swapped
from .elementwise import add, assign, update
from .fetching import NOTHING
from .offsets import offsets
from .panels import Matrix, add_up, is_contiguous, packable, partial_sums
from .product_loops import Finish, activate_tile, dot_rows, multiply, pack_panels
from .runtime.arguments import FLOAT, INTEGER, Setting, setting
from .runtime.processor import lanes_of
from .runtime.tape import empty, is_shared_out, launch
from .runtime.tracing import INDEX
from .runtime.workspace import aligned_zeros
from .tile import WIDEST, result_dtype, tile_codes


class Packed(NamedTuple):
    """A right operand that has been copied into panels once, for many products."""

    panels: np.ndarray
    shape: tuple[int, int]
    dtype: np.dtype
    ndim: int = 2

    def as_matrix(self) -> Matrix:
        """A panel starts as many elements on as its first column times the depth."""
        return packable(self.panels[0])._replace(column_stride=self.shape[0])


def packed(right: np.ndarray) -> Packed:
    (depth, columns), width = right.shape, WIDEST * lanes_of(right.dtype)
    panels = assign(empty((-(-columns // width), depth, width), right.dtype), 0.0)
    launch(pack_panels, packable(right), panels, depth, columns, work=right.size // 4)
    return Packed(panels, (depth, columns), right.dtype)


def _launch(left: np.ndarray, right: Matrix | Packed, parts: np.ndarray, batch_axes: int, finish: Finish) -> None:
    """`parts` has one more axis than the result, in front."""
    right = right.as_matrix() if isinstance(right, Packed) else right
    one_right = right.base[(0,) * batch_axes]
    summed, columns, dtype = one_right.shape[:-1], parts.shape[-1], left.dtype
    count, rows = math.prod(left.shape[:batch_axes]), math.prod(parts.shape[1 + batch_axes : -1])
    depth = math.prod(summed)
    blocking = blocking_of(one_right, rows, -(-depth // len(parts)), left[(0,) * batch_axes])
    work = count * (rows + 8) * -(-columns // lanes_of(dtype)) * depth // 2
    launch(
        multiply,
        tile_codes(dtype, columns, None if is_shared_out(work) or rows > blocking.rows else rows),
        (left, offsets(left, slice(batch_axes, -len(summed))), offsets(left, slice(-len(summed), None))),
        right,
        (parts, offsets(parts, slice(1 + batch_axes, -1)), parts.strides[0] // parts.itemsize),
        (count, *(offsets(array, slice(batch_axes)) for array in (left, right.base, parts[0]))),
        (rows, columns, depth, len(parts)),
        blocking,
        finish,
        work=work,
    )


def product(
    left: np.ndarray,
    right: np.ndarray | Packed,
    out: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    activation: Any = None,
    slope: Setting = 0.0,
    accumulate: bool = False,
    coming: np.ndarray = NOTHING,
) -> np.ndarray:
    """`activation(tensordot(left, right, right.ndim - 1) + bias, slope)` for views with any strides.

    It is written to `out`, whose last axis must be contiguous, or with `accumulate` added to it.
    Operands from `precision.pairs` give float32. `coming` is from `fetching.announce`.
    """
    summed_axes, dtype = right.ndim - 1, result_dtype(left.dtype)
    if left.shape[-summed_axes:] != right.shape[:-1] or left.dtype != right.dtype:
        raise ValueError(f"cannot multiply {left.dtype} {left.shape} by {right.dtype} {right.shape}")
    if out is None:
        out, accumulate = empty((*left.shape[:-summed_axes], right.shape[-1]), dtype), False
    if out.size == 0:
        return out
    if out.dtype != dtype or not is_contiguous(out, -1):
        raise ValueError(f"a product needs an output of {dtype} whose last axis is contiguous")
    is_plain_sum = bias is None and activation is None
    if accumulate and not is_plain_sum:
        update(add, (out,), out, product(left, right, empty(out.shape, dtype), bias, activation, slope))
        return out
    if is_plain_sum and not accumulate and isinstance(right, np.ndarray) and is_better_swapped(left, right):
        return assign(out, product(right.T, left.T).T)
    parts = partial_sums(out, math.prod(right.shape[:-1])) if is_plain_sum else out[None]
    is_apart = activation not in (None, relu)
    activate = activate_tile.code(activation, (dtype, INDEX, INTEGER), INTEGER, FLOAT) if is_apart else 0
    bias = aligned_zeros(out.shape[-1:], dtype) if bias is None else bias
    matrix = right if isinstance(right, Packed) else packable(right)
    finish = Finish(bias, accumulate and len(parts) == 1, activate, setting(slope), activation is relu, coming)
    _launch(left, matrix, parts, 0, finish)
    return add_up(parts, out, accumulate)


def batched_product(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray | None = None,
    accumulate: bool = False,
    coming: np.ndarray = NOTHING,
) -> np.ndarray:
    """`np.matmul` of views with two axes or more and any strides, written to `out` or added to it."""
    (rows, depth), columns, dtype = left.shape[-2:], right.shape[-1], result_dtype(left.dtype)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2], () if out is None else out.shape[:-2])
    if out is None:
        out, accumulate = empty((*batch, rows, columns), dtype), False
    if (right.dtype, right.shape[-2], out.dtype, out.shape) != (left.dtype, depth, dtype, (*batch, rows, columns)):
        raise ValueError(f"{left.dtype} {left.shape} times {right.dtype} {right.shape} is not {out.dtype} {out.shape}")
    if out.size == 0:
        return out

    def over_batch(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, batch + array.shape[-2:])

    is_shared = all(size == 1 or stride == 0 for size, stride in zip(right.shape[:-2], right.strides, strict=False))
    if columns == 1 and not is_shared and left.dtype == dtype and is_contiguous(left, -1) and is_contiguous(right, -2):
        views = [(x, offsets(x, slice(-2)), x.strides[-2] // x.itemsize) for x in map(over_batch, (left, right, out))]
        launch(dot_rows, *views, (math.prod(batch), rows, depth), accumulate, work=out.size * (8 + depth // 8))
    elif not is_contiguous(out, -1) and is_contiguous(out, -2):
        batched_product(right.mT, left.mT, out.mT, accumulate)
    elif not is_contiguous(out, -1) and accumulate:
        update(add, (out,), out, batched_product(left, right))
    elif not is_contiguous(out, -1):
        assign(out, batched_product(left, right))
    elif is_shared:
        product(over_batch(left), right[(0,) * (right.ndim - 2)], out, accumulate=accumulate, coming=coming)
    else:
        matrix = packable(right, right.ndim - 2)
        finish = Finish(aligned_zeros((columns,), dtype), accumulate, 0, setting(0.0), False, coming)
        _launch(over_batch(left), matrix._replace(base=over_batch(matrix.base)), out[None], len(batch), finish)
    return out
