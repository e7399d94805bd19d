"""Find the line of the user's that first made a NaN or an infinity, by running a step again in NumPy."""

from typing import Any

import numpy as np

from ...compile import place
from ...core.running import Request, Runner
from ...tensor.errors import TraceError
from ...tensor.evaluator import evaluate
from ...tensor.graph import Node, ordered


def _culprit(node: Node, values: dict[Node, Any], is_bad: Any) -> Node:
    """Back along the values that are bad, but for those that a `where` left out."""

    def brings_it(place: int, source: Node) -> bool:
        if not source.is_float and source.op not in ("call", "call_backward", "scan"):
            return False
        if not isinstance(values[source], np.ndarray):
            return True
        bad = is_bad(values[source])
        if node.is_map("where"):
            bad = bad & (values[node.inputs[0]] == (place == 1))
        return bool((bad & is_bad(values[node])).any() if node.op == "map" else bad.any())

    while source := next((x for at, x in enumerate(node.inputs) if x.inputs and brings_it(at, x)), None):
        node = source
    return node


def first_maker(runner: Runner, request: Request) -> str | None:
    try:
        trace, outputs, _, _ = runner.trace(request, runner.inputs_of(request), notes_lines=True)
    except TraceError:  # a scan that is too long to unroll, whose own line must do
        trace, outputs, _, _ = runner.trace(request, notes_lines=True)
        trace.inputs |= runner.inputs_of(request)
    values: dict[Node, Any] = {
        x: np.zeros(x.shape) for x in ordered(outputs) if x.op == "input" and x.setting[0] == place.PARTIAL
    }
    for output, value in zip(outputs, evaluate(outputs, trace.inputs, values), strict=True):
        for name, is_bad in (("NaN", np.isnan), ("infinity", np.isinf)):
            if is_bad(value).any():
                culprit = _culprit(output, values, is_bad)
                if line := (trace.lines or {}).get(culprit):
                    return f"{name} first appears {'in the gradient of' if culprit in trace.derived else 'at'} {line}"
                return None
    return None
