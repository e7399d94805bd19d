"""Which row counts to trace, so that a file is right for all."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...compile import place
from ...compile.simplify import simplified
from ...core.arrays import Batch
from ...core.function import ParametricFunction
from ...core.tracing import ModelTrace
from ...tensor.errors import TraceError
from ...tensor.evaluator import evaluate
from ...tensor.graph import FLOAT32, Node, ordered, signature
from .constants import Held, Inputs
from .fitting import UnfitError, at_rows, fitted
from .formulas import LONGEST_STRIDE
from .tracing import Tracer, refusal_at, traced

_FOR_BUILT_IN = (53, 59, 211)
_MOST_DIVISIBLE = 840
_FOR_USERS = (*range(53, 53 + LONGEST_STRIDE), 120, 211, _MOST_DIVISIBLE)  # with every remainder of every stride
_MANY, _MANY_FOR_ARRAYS = 2_520_000, 2520  # the second, where the code builds arrays by the row count
_FEW, _BETWEEN = range(1, 9), (16, 32)
_ANY_ROWS = "an ONNX file takes any number of rows, so the model is traced for several"
_CANNOT_RUN = (ValueError, IndexError, ArithmeticError, AssertionError, TypeError)


class FreeRows(NamedTuple):
    graph: list[Node]
    exceptions: dict[int, list[Node]]  # the graphs for a few small counts, at which `x[:3]` is shorter, say


def first_trace(model: ParametricFunction, x: Batch) -> tuple[ModelTrace, list[Node]]:
    """For one row if the model takes that, since errors then show "batch" for the row count."""
    try:
        return traced(model, x, 1)
    except _CANNOT_RUN as error:
        with contextlib.suppress(*_CANNOT_RUN):
            return traced(model, x, _MOST_DIVISIBLE)
        error.add_note(_ANY_ROWS)
        raise


def _graphs(tracer: Tracer, counts: Iterable[int], least: int = 0) -> dict[int, list[Node]]:
    """Counts that the model itself rejects are left out, as long as `least` remain."""
    graphs, errors = {}, []
    for rows in counts:
        try:
            trace, outputs = traced(tracer.model, tracer.x, rows)
        except _CANNOT_RUN as error:
            errors.append(error)
        else:
            graphs[rows] = tracer.graph(trace, outputs)
    if len(graphs) < least:
        errors[0].add_note(_ANY_ROWS)
        raise errors[0]
    return graphs


def _fitted(tracer: Tracer, graphs: dict[int, list[Node]]) -> list[Node]:
    try:
        return fitted({rows: simplified(graph) for rows, graph in graphs.items()})
    except UnfitError as error:
        raise _refusal(tracer, graphs, str(error)) from None


def _refusal(tracer: Tracer, graphs: dict[int, list[Node]], reason: str) -> TraceError:
    """The graphs as they were traced still have their lines."""
    nodes: list[Node] = []
    try:
        fitted(graphs)
    except UnfitError as error:
        nodes = error.nodes
    advice = "An ONNX file takes any number; write this with operations on whole arrays, such as x.mean(0)"
    return refusal_at(f"{reason}. {advice}", tracer.lines, nodes)


def _are_close(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if found.ndim != wanted.ndim:  # a file keeps the batch axis that `squeeze` takes from one row
        found, wanted = found.squeeze(), wanted.squeeze()
    error = tolerance * abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind == "f" else 0
    return found.shape == wanted.shape and np.allclose(found, wanted, 0, error, equal_nan=True)


def _serves(general: Sequence[Node], own: Sequence[Node], tracer: Tracer, rows: int) -> bool:
    """Small graphs leave out steps that change nothing, so their results are compared where their steps differ."""
    random, tolerance, is_compared = np.random.default_rng(0), 1e-5 if tracer.dtype == FLOAT32 else 1e-12, False
    try:
        graph = at_rows(general, rows)
        if signature(graph) == signature(own):
            return True
        for draw in (random.standard_normal, random.random, lambda shape: random.integers(0, 2, shape), np.zeros):
            arrays = (draw((rows, *sample.shape[1:])).astype(sample.dtype) for sample in tracer.samples)
            inputs = Inputs({(place.DATA, 0, number): array for number, array in enumerate(arrays)})
            try:
                wanted = evaluate(own, inputs)
            except _CANNOT_RUN:  # such as ids that are out of range
                continue
            is_compared = True
            if not all(_are_close(*pair, tolerance) for pair in zip(evaluate(graph, inputs), wanted, strict=True)):
                return False
    except _CANNOT_RUN:
        return False
    return is_compared


def for_any_rows(tracer: Tracer) -> FreeRows:
    if not tracer.runs_users_code:
        return FreeRows(_fitted(tracer, _graphs(tracer, _FOR_BUILT_IN, 3)), {})
    graphs = _graphs(tracer, _FOR_USERS, 3)
    _fitted(tracer, graphs)  # a Python loop over the rows must not get as far as `_MANY`
    arrays = [{x.setting for x in ordered(graph) if isinstance(x.setting, Held)} for graph in graphs.values()]
    graphs |= _graphs(tracer, [_MANY if arrays[0] == arrays[-1] else _MANY_FOR_ARRAYS])
    general, exceptions = _fitted(tracer, graphs), {}
    for rows, graph in reversed(_graphs(tracer, (*_FEW, *_BETWEEN)).items()):
        if not _serves(general, own := simplified(graph), tracer, rows):
            if rows not in _FEW or [(x.ndim, x.dtype) for x in own] != [(x.ndim, x.dtype) for x in general]:
                raise _refusal(tracer, graphs | {rows: graph}, f"this code does something else for a batch of {rows}")
            exceptions[rows] = fitted({rows: own})
    return FreeRows(general, exceptions)
