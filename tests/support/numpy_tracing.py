"""Runs a program on stand-ins, and its graph on the evaluator."""

import numpy as np

from distnet.tensor import functions  # noqa: F401
from distnet.tensor import primitives as p
from distnet.tensor.array import Array
from distnet.tensor.evaluator import evaluate
from distnet.tensor.operands import node_of
from distnet.tensor.trace import Trace


def traced(function, arrays, dtype=np.float64, is_eager=False):
    """`function(**arrays)`, which returns a list, as a graph: a function of arrays of the same shapes."""
    trace = Trace(np.dtype(dtype), is_eager)
    trace.inputs |= arrays
    with trace.running():
        given = {name: Array(p.leaf(name, array.shape, array.dtype)) for name, array in arrays.items()}
        nodes = [node_of(result) for result in function(**given)]

    def run(**others):
        return evaluate(nodes, trace.inputs | others)

    run.nodes = nodes
    return run


def score(results):
    """One number that depends on every finite float among the results, on each in another way."""
    total = 0.0
    for place, result in enumerate(results):
        if result.dtype.kind == "f":
            weights = np.cos(place + np.arange(result.size)).reshape(result.shape)
            total = total + (weights * np.arcsinh(np.where(np.isfinite(result), result, 0) + 0.5)).sum()
    return total
