"""Products with a single row, which a solver that calls for each cell spends its time in.

Each weight is used once, so the speed is that of the cache, which is best read from end to end. The sums have the
order of the tile's, and so its bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...compile.lowering.machine import LOWERINGS, Machine, lowers
from ...compile.lowering.products import finish_of
from ...compile.methods import DENSE
from ...kernels.runtime.arguments import Fixed, setting
from ...kernels.runtime.launch import Kernel
from ...kernels.runtime.tape import launch
from ...kernels.runtime.tracing import Pointer, Value, Variable, loop
from ...kernels.vectors import broadcast, lane_numbers, lanes, load, store
from ...tensor import loops
from ...tensor.graph import Node, rewritten

_VECTORS = 8  # enough sums to hide the latency of two multipliers
_WIDEST_BYTES = 2048  # of a row of weights. Wider matrices stream better in the general product's shallow blocks.


@Kernel
def _row_times_matrix(_task: Any, left: Any, right: Any, out: Pointer, columns: int, finish: Any) -> None:
    (row, step, depth), (matrix, stride), (bias, activation, slope), size = left, right, finish, lanes(out)

    def panel(first: Value | int, width: int) -> None:
        places = [
            (first + at, lane_numbers(size) < width - at if width - at < size else None) for at in range(0, width, size)
        ]
        sums = [Variable(broadcast(out, 0) if bias is None else load(bias, *place)) for place in places]
        for index in loop(0, depth):
            number, weights = row[index * step].splat(size), matrix + index * stride
            for total, place in zip(sums, places, strict=True):
                total.value = number.intrinsic("fmuladd", load(weights, *place), total.value)
        for total, (at, mask) in zip(sums, places, strict=True):
            store(out, at, activation(total.value, broadcast(out, slope[0])) if activation else total.value, mask)

    whole = columns - columns % (_VECTORS * size)
    for first in loop(0, whole, _VECTORS * size) if whole else ():
        panel(first, _VECTORS * size)
    if whole < columns:
        panel(whole, columns - whole)


@lowers("row_product")
def _row_product(machine: Machine, node: Node, left: np.ndarray, right: np.ndarray, *extras: np.ndarray) -> Any:
    if right.strides[1] != right.itemsize and right.shape[1] > 1:
        return LOWERINGS["matmul"](machine, node, left, right, *extras)
    out, finish = machine.new(node), finish_of(node.setting, extras)
    launch(
        _row_times_matrix,
        (left, left.strides[-1] // left.itemsize, len(right)),
        (right, right.strides[0] // right.itemsize),
        out,
        Fixed(out.size),
        (finish.get("bias"), finish.get("activation"), setting(finish.get("slope", 0.0))),
    )
    return out


def with_row_products(outputs: Sequence[Node]) -> list[Node]:
    """For a graph whose methods have been chosen."""

    def rewrite(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op == "scan":
            return loops.with_body(node, inputs, with_row_products)
        is_plain = node.op == "matmul" and node.setting.name == DENSE and inputs[1].ndim == 2
        is_row = is_plain and 0 < node.size == node.shape[-1] <= _WIDEST_BYTES // node.dtype.itemsize
        return Node("row_product" if is_row else node.op, inputs, node.setting, node.shape, node.dtype)

    return rewritten(outputs, rewrite)
