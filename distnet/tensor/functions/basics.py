"""The functions that are one primitive each."""

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .. import primitives as p
from ..array import FUNCTIONS, UFUNCS, Array, View, implements
from ..graph import BOOL
from ..maps import MAPS
from ..operands import as_array, node_of, nodes_of, traced_type


def mapped(name: str, *values: Any) -> Array:
    return Array(p.apply(name, *nodes_of(*values, as_float=not MAPS[name].takes_integers)))


UFUNCS.update({name: functools.partial(mapped, name) for name in MAPS})
UFUNCS.update(greater=lambda a, b: mapped("less", b, a), greater_equal=lambda a, b: mapped("less_equal", b, a))
UFUNCS["matmul"] = lambda a, b: Array(p.matmul(*nodes_of(a, b, as_float=True)))


@implements(np.where)
def where(condition: Any, a: Any, b: Any) -> Array:
    return Array(p.where(node_of(condition, BOOL), *nodes_of(a, b)))


@implements(np.astype)
def astype(x: Array, dtype: Any, copy: bool = True) -> Array:
    return Array(p.cast(x.node, traced_type(dtype)))


@implements(np.reshape)
def reshape(x: Array, shape: Any) -> Array:
    shape, old = np.broadcast_to(0, x.shape).reshape(shape).shape, x.shape
    view = View(x, lambda n: p.reshape(n, shape), lambda _, n: p.reshape(n, old), lambda a: a.reshape(shape))
    return Array(view.read(x.node), view)


FUNCTIONS["ndarray.reshape"] = lambda x, *shape: reshape(x, shape[0] if len(shape) == 1 else shape)
FUNCTIONS[np.shape] = lambda x: x.shape


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int = 0) -> Array:
    nodes = nodes_of(*arrays, widest=True)
    return Array(p.concatenate(nodes, normalize_axis_index(axis, nodes[0].ndim)))
