"""Trace a model into one graph for each procedure and each size of block, or say why it cannot be a library."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...compile import place
from ...compile.fuse import scheduled
from ...compile.rows import Split
from ...compile.simplify import simplified
from ...core.arrays import Batch, members
from ...core.calls import output_build
from ...core.running import Build, Compiled, Request, Runner
from ...core.tracing import ModelTrace, Rows
from ...tensor import primitives as p
from ...tensor.array import Array
from ...tensor.errors import TraceError, refusal
from ...tensor.graph import Node, ordered, signature
from ...tensor.operands import node_of
from .folding import Store
from .interface import Argument, Plan, Procedure

# Primes, which few other sizes are multiples of, and whose difference is no likely period.
_ROWS, _OTHER_ROWS, _SHIFT = 263, 131, 127
_BLOCKS = (192, 24, 6, 1)  # multiples of the tile's height


def with_bodies(outputs: Sequence[Node]) -> Iterator[Node]:
    """Every node, also those inside scans, after all that it refers to."""
    for node in ordered(outputs):
        if node.op == "scan":
            yield from with_bodies((*node.setting.body.arguments, *node.setting.body.results))
        yield node


class _Traced:
    def __init__(self, model: Any, samples: Sequence[np.ndarray], build: Build, rows: int) -> None:
        request = Request(model, [Rows(rows, samples)], build)
        self._trace, outputs, placements, _ = Runner().trace(request, notes_lines=True)
        self._nodes = list(with_bodies(outputs))
        for node in self._nodes:
            if node.op == "call":
                raise TraceError(
                    f"{node.setting.name} writes its own output or forward, which needs Python and so cannot go into "
                    "a library; write it as compute"
                )
        if "whole" in placements:
            shapes = [node.shape for node in outputs]
            raise TraceError(f"a library needs an output for each row, but {rows} rows gave shapes {shapes}")
        self.compiled = Compiled(simplified(outputs), placements, (rows,), {})
        if self.compiled.mixes_rows:
            raise TraceError(
                "the model mixes rows, as x.mean(0) or a @ b.T does, but a library computes each row by itself. "
                "Put what belongs together on another axis of one row, and keep statistics in buffers. "
                "For x[np.arange(len(x)), i], write np.take_along_axis"
            )

    def block(self, store: Store, rows: int, offset: int = 0) -> list[Node]:
        here = place.Place()
        here.set_run(0, True)
        here.set_rows(0, offset)
        return store.folded(self.compiled.for_share([rows]), self._trace.inputs | here.inputs)

    def require_kernels(self, outputs: Sequence[Node]) -> None:
        for step in scheduled(outputs):
            if isinstance(step, Node) and step.op == "scan":
                self.require_kernels(step.setting.body.results)
            elif isinstance(step, Node) and step.op in ("map", "routine"):
                alike = (x for x in self._nodes if (x.op, x.setting) == (step.op, step.setting))
                raise refusal(
                    f"only NumPy can run the step {step.setting if step.op == 'map' else step.setting[0]!r} on values "
                    "that depend on the input, so it cannot go into a library; write it with other operations, "
                    "or do it in the host program",
                    next(filter(None, map((self._trace.lines or {}).get, alike)), None),
                )


def _arguments(word: str, forms: Sequence[Any], ending: str = "") -> tuple[Argument, ...]:
    names = [word] if len(forms) == 1 else [f"{word}{number}" for number in range(len(forms))]
    return tuple(Argument(name + ending, x.shape[1:], x.dtype) for name, x in zip(names, forms, strict=True))


def _blocks(model: Any, inputs: Sequence[Argument], build: Build, store: Store) -> dict[int, list[Node]]:
    samples = [np.zeros((1, *x.shape), x.dtype) for x in inputs]
    traced, other = (_Traced(model, samples, build, rows) for rows in (_ROWS, _OTHER_ROWS))
    probes = traced.block(Store(), _OTHER_ROWS, _SHIFT), other.block(Store(), _OTHER_ROWS)
    if signature(probes[0]) != signature(probes[1]):
        raise TraceError(
            "the model's result for a row depends on len(x), on the row's place, on random numbers or on earlier "
            "calls, but a library computes each row from that row alone; give such values as another input"
        )
    traced.require_kernels(probes[0])
    most = min(traced.compiled.block_rows, _BLOCKS[0])
    most -= most % _BLOCKS[-2] if most > _BLOCKS[-2] else 0
    return {rows: traced.block(store, rows) for rows in (most, *(each for each in _BLOCKS if each < most))}


def prediction(model: Any, sample: Batch, store: Store) -> Plan:
    inputs = _arguments("x", members(sample))
    blocks = _blocks(model, inputs, output_build(model, isinstance(sample, tuple)), store)
    return Plan(Procedure("predict", inputs, _arguments("y", blocks[1])), blocks)


def input_gradient(model: Any, sample: Batch, predict: Procedure, store: Store) -> Plan:
    """From the inputs and the gradients by the real outputs, the gradients by the real inputs."""
    seeds, results = (
        tuple(x._replace(name=f"{x.name}_gradient") for x in arguments if x.dtype.kind == "f")
        for arguments in (predict.outputs, predict.inputs)
    )
    if not (seeds and results):
        raise ValueError("gradient=True needs an input and an output that are real numbers, and not whole ones")

    def build(trace: ModelTrace, data: list[list[Array]]) -> Any:
        inputs, given = data[0][: len(predict.inputs)], data[0][len(predict.inputs) :]
        outputs = [y for y, _ in output_build(model, isinstance(sample, tuple))(trace, [inputs])[0] if y.is_float]
        sources = [x.node for x in inputs if x.node.is_float]
        found = trace.gradients(outputs, [node_of(g, y.dtype) for g, y in zip(given, outputs, strict=True)], sources)
        return [(p.cast(node, x.dtype), Split(0)) for node, x in zip(found, results, strict=True)], None

    procedure = Procedure("gradient", predict.inputs + seeds, results)
    return Plan(procedure, _blocks(model, procedure.inputs, build, store))
