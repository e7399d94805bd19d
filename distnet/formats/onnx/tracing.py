"""A model's graph for one row count, with its arrays held and nothing in it that ONNX lacks."""

from collections.abc import Sequence

import numpy as np

from ...compile import place
from ...core.arrays import Batch, members
from ...core.calls import output_build
from ...core.function import ParametricFunction
from ...core.running import Request, Runner
from ...core.tracing import ModelTrace, Rows
from ...tensor import loops
from ...tensor import primitives as p
from ...tensor.errors import Line, TraceError
from ...tensor.graph import Node, ordered
from ..model_file import arrays_of
from .constants import held
from .definitions import definition_of
from .operators import has_operator

type Lines = dict[Node, Line | None]


def refusal_at(reason: str, lines: Lines, nodes: Sequence[Node]) -> TraceError:
    line = next(filter(None, map(lines.get, nodes)), None)
    return TraceError(f"{reason}\n  at {line}" if line else reason)


def traced(model: ParametricFunction, x: Batch, rows: int) -> tuple[ModelTrace, list[Node]]:
    """In inference mode. `x` is one row, which gives the shapes and types."""
    request = Request(model, [Rows(rows, members(x))], output_build(model, isinstance(x, tuple)))
    return Runner().trace(request, notes_lines=True)[:2]


def _why_not(node: Node) -> str:
    if node.op == "call":
        return (
            f"{node.setting.name} writes output or forward, whose Python an ONNX file cannot hold; "
            "write it as compute, or use dn.save"
        )
    if node.is_map("mix", "uniform"):
        return "an ONNX file cannot draw distnet's random numbers; draw them only if dn.context().training"
    name = node.setting if node.op == "map" else node.setting[0] if node.op == "routine" else node.op
    return f"ONNX has no operator for {name}; write this with other functions, or use dn.save"


class Tracer:
    def __init__(self, model: ParametricFunction, x: Batch, runs_users_code: bool) -> None:
        self.model, self.x, self.runs_users_code = model, x, runs_users_code
        self.samples, self.dtype = members(x), model.dtype
        self.lines: Lines = {}
        self._weights = {(place.STATE, id(array)): held(array, name) for name, array in arrays_of(model).items()}

    def graph(self, trace: ModelTrace, outputs: Sequence[Node]) -> list[Node]:
        self.lines |= trace.lines or {}
        known = trace.inputs | place.Place().inputs

        def expressed(node: Node) -> Node:
            if node.op == "input" and node.setting[0] != place.DATA:
                if node.dtype == object:  # the layer that a "call" is refused for
                    return node
                weight = self._weights.get(node.setting)
                return weight.with_inputs(()) if weight else held(known[node.setting])
            if node.op == "table" and node.setting[0] is not np.arange:
                return held(p.table_values(*node.setting))
            return node

        def lowered(nodes: Sequence[Node], origin: Node | None = None, after: int = -1) -> list[Node]:
            """A definition may hold primitives that need one too. They are newer than `after`."""
            new: dict[Node, Node] = {}
            for old in ordered(nodes, after):
                node, source = old.with_inputs(tuple(new.get(x, x) for x in old.inputs)), origin or old
                if old.op == "argument":
                    node = old
                elif old.op == "scan":
                    node = loops.with_body(old, node.inputs, lambda results: lowered(results, origin))
                elif (definition := definition_of(node := expressed(node))) is not None:
                    [node] = lowered([definition], source, node.serial)
                elif not has_operator(node):
                    raise refusal_at(_why_not(node), self.lines, [source])
                new[old] = node
                self.lines.setdefault(node, self.lines.get(source))
            return [new.get(node, node) for node in nodes]

        return lowered(outputs)
