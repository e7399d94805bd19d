"""Leaves, views, and the steps that move elements."""

import math
from typing import Any

import numpy as np

from ...kernels import indexing
from ...tensor import primitives as p
from ...tensor.evaluator import MEANINGS
from ...tensor.graph import Node
from .formulas import copy
from .machine import LOWERINGS, Machine, lowers, parts_of

_FEW_ELEMENTS = 1 << 14

LOWERINGS["input"] = lambda machine, node: machine.inputs[node.setting]
LOWERINGS["argument"] = lambda machine, node: machine.arguments[node.setting]
LOWERINGS["literal"] = lambda _, node: np.array(node.setting, node.dtype)
LOWERINGS["table"] = lambda _, node: p.table_values(*node.setting)
LOWERINGS["result"] = lambda _, node, results: results[node.setting]


@lowers("transpose", "select", "broadcast")
def _view(machine: Machine, node: Node, x: np.ndarray) -> np.ndarray:
    return machine.viewing(node, MEANINGS[node.op](node, x))


@lowers("reshape")
def _reshape(machine: Machine, node: Node, x: np.ndarray) -> np.ndarray:
    try:
        return machine.viewing(node, x.reshape(node.shape, copy=False))
    except ValueError:  # these strides allow no such view
        copy((out := machine.new(node)).reshape(x.shape), x)
        return out


def _outside(ranges: p.Ranges, shape: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """Indices that together cover all that `ranges` leave out. Thin margins are slow, so a small array is one."""
    if math.prod(shape) <= _FEW_ELEMENTS or any(each is not None and (each.step != 1 or not each) for each in ranges):
        return [(...,)]
    margins = (
        (*(slice(None),) * axis, edge)
        for axis, each in enumerate(ranges)
        if each is not None
        for edge in (slice(each.start), slice(each.stop, shape[axis]))
    )
    return list(margins)


@lowers("replace")
def _replace(machine: Machine, node: Node, base: np.ndarray, part: np.ndarray) -> np.ndarray:
    if machine.may_overwrite(node.inputs[0], node):
        out = machine.take_over(node.inputs[0], node)
    else:
        out = machine.new(node)
        for index in _outside(node.setting, node.shape):
            copy(out[index], base[index])
    copy(out[p.as_slices(node.setting)], part)
    return out


@lowers("concatenate")
def _concatenate(machine: Machine, node: Node, *parts: np.ndarray) -> np.ndarray:
    out = machine.new(node)
    for part, index in zip(parts, parts_of(node), strict=True):
        copy(out[index], part)
    return out


@lowers("gather", "scatter_add", "cumulate")
def _indexed(machine: Machine, node: Node, *arrays: np.ndarray) -> np.ndarray:
    getattr(indexing, node.op)(*arrays, out := machine.new(node))
    return out
