"""Matrix products, by the method that was chosen for each."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...kernels import activations, precision
from ...kernels.fetching import NOTHING
from ...kernels.panels import is_contiguous
from ...kernels.product import Packed, batched_product, packed, product
from ...kernels.row_product import row_product
from ...kernels.sparse import sparse_product
from ...tensor.graph import Node, Subgraph, ordered
from ..methods import BFLOAT16, DENSE, SPARSE_LEFT, SPARSE_RIGHT, Method
from .machine import Machine, contiguous, lowers


def as_rows(x: np.ndarray) -> np.ndarray:
    return x if x.ndim == 2 else contiguous(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def in_precision(method: Method, x: np.ndarray, summed_axis: int) -> np.ndarray:
    """An operand as the method's tile reads it."""
    if method.name != BFLOAT16:
        return x
    if x.ndim == 2 and not x.flags.c_contiguous and x.T.flags.c_contiguous:
        return precision.pairs(x.T, 1 - summed_axis % 2).T
    return precision.pairs(contiguous(x), summed_axis)


def finish_of(method: Method, extras: Sequence[np.ndarray]) -> dict[str, Any]:
    """The settings with which a kernel applies the bias and the activation."""
    finish: dict[str, Any] = {"bias": contiguous(extras[0])} if method.has_bias else {}
    if method.activation:
        finish["activation"] = getattr(activations, method.activation)
    return finish | ({"slope": extras[-1]} if len(extras) > method.has_bias else {})


def _is_one_row(left: np.ndarray, right: np.ndarray | Packed) -> bool:
    return (
        isinstance(right, np.ndarray)
        and 0 < left.size == left.shape[-1]
        and right.size > 0
        and is_contiguous(right, -1)
    )


def multiply(
    method: Method, left: np.ndarray, right: np.ndarray, out: np.ndarray, coming: np.ndarray = NOTHING, **finish: Any
) -> None:
    if right.ndim > 2:
        batched_product(left, right, out, coming=coming)
    elif _is_one_row(left, right) and method.name != BFLOAT16:
        row_product(left, right, out, method.densities[0] < 1, **finish)
    elif method.name == SPARSE_LEFT and left.size and right.size:
        sparse_product(as_rows(left), right, as_rows(out), **finish)
    elif method.name == SPARSE_RIGHT and left.size and right.size:
        sparse_product(right.T, left.T, out.T)
    else:
        product(in_precision(method, left, -1), in_precision(method, right, 0), out, coming=coming, **finish)


def packed_factors(body: Subgraph, invariants: dict[int, np.ndarray]) -> dict[int, Packed]:
    """Those of a body's unchanging arguments that it multiplies by, copied into panels once for all turns."""
    products = (
        x for x in ordered(body.results) if x.op == "matmul" and x.setting.name == DENSE and x.size > x.shape[-1]
    )
    factors = {x.inputs[1].setting for x in products if x.inputs[1].op == "argument" and x.inputs[1].ndim == 2}
    return {at: packed(x) for at, x in invariants.items() if at in factors and x.size}


@lowers("matmul")
def _matmul(machine: Machine, node: Node, left: np.ndarray, right: np.ndarray, *extras: np.ndarray) -> np.ndarray:
    if node.inputs[1].op == "argument" and node.setting.name == DENSE:
        right = machine.packed.get(node.inputs[1].setting, right)
    multiply(node.setting, left, right, out := machine.new(node), machine.coming, **finish_of(node.setting, extras))
    return out


@lowers("contract")
def _contract(machine: Machine, node: Node, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The summed axes run in the order of the right operand's memory."""
    axes = sorted(range(right.ndim - 1), key=lambda axis: -abs(right.strides[axis]))
    return product(left.transpose(left.ndim - 1, *axes), right.transpose(*axes, right.ndim - 1), machine.new(node))
