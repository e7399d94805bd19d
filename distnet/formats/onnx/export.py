"""`export_onnx`."""

import os
from collections.abc import Sequence
from typing import Any

from ...compile import place
from ...core.arguments import instance
from ...core.arrays import like_batch, members
from ...core.extras import import_extra
from ...core.function import ParametricFunction
from ...summary import sample_input
from ...tensor.graph import FLOAT64, Node
from ..container import write_atomically
from ..model_file import arrays_of
from .formulas import ROWS, Formula, Size
from .free_rows import FreeRows, first_trace, for_any_rows
from .input_types import chosen_types, inferred_types
from .operators import translated
from .tracing import Tracer
from .writer import Writer

_OPSET, _IR_VERSION = 17, 8  # runtimes refuse versions newer than themselves
_MOST_BYTES = (1 << 31) - (1 << 24)  # protobuf's limit, less room for the graph


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}_{index}" for index in range(count)]


def _require_room(size: int) -> None:
    if size > _MOST_BYTES:
        raise ValueError(f"the weights take {size:,} bytes, and an ONNX file holds under 2 GiB; use dn.save")


def _branches(writer: Writer, graph: list[Node], exceptions: Sequence[tuple[int, list[Node]]]) -> list[str]:
    if not exceptions:
        return translated(writer, graph)
    (rows, own), *others = exceptions
    return writer.several(
        "If",
        [writer.node("Equal", writer.number(ROWS), writer.constant(rows))],
        [writer.new_name("If") for _ in graph],
        then_branch=writer.subgraph((), own, lambda: translated(writer, own)),
        else_branch=writer.subgraph((), graph, lambda: _branches(writer, graph, others)),
    )


def _output_shape(found: FreeRows, number: int) -> list[Size | None]:
    """None for a size that an exception does not share."""

    def holds(axis: int, size: Size) -> bool:
        shapes = ((rows, own[number].shape) for rows, own in found.exceptions.items())
        return all(shape[axis] == (size(rows) if isinstance(size, Formula) else size) for rows, shape in shapes)

    return [size if holds(axis, size) else None for axis, size in enumerate(found.graph[number].shape)]


def _tracer(model: ParametricFunction, input_shape: Any, input_dtype: Any) -> Tracer:
    x = sample_input(input_shape, FLOAT64)

    def typed(types: Sequence[Any]) -> Any:
        return like_batch(x, [sample.astype(dtype) for sample, dtype in zip(members(x), types, strict=True)])

    x = x if input_dtype is None else typed(chosen_types(input_dtype, len(members(x))))
    try:
        trace, outputs = first_trace(model, x)
    except ValueError as error:
        error.add_note(f"input_shape is {input_shape!r}; it is one sample's shape, without the batch axis")
        raise
    except IndexError as error:
        error.add_note("inputs are traced as floats; for one that is an index, pass input_dtype")
        raise
    x = typed(inferred_types(model, outputs, len(members(x)))) if input_dtype is None else x
    return Tracer(model, x, trace.runs_users_code)


def export_onnx(
    model: ParametricFunction, path: str | os.PathLike[str], input_shape: Any, input_dtype: Any = None
) -> None:
    """Write the model, atomically and durably. One rank or every rank may call it.

    `input_shape` is one sample's shape, or a list of shapes for several inputs. `input_dtype` is a type or a list.
    """
    instance("model", model, ParametricFunction, "dn.Sequential(...)")
    onnx, arrays = import_extra("onnx", "onnx", "export_onnx"), arrays_of(model)
    _require_room(sum(array.nbytes for array in arrays.values()))
    found = for_any_rows(tracer := _tracer(model, input_shape, input_dtype))

    sources, results = _numbered("input", len(tracer.samples)), _numbered("output", len(found.graph))
    writer = Writer(onnx, {(place.DATA, 0, number): name for number, name in enumerate(sources)}, results, arrays)
    for value, name in zip(_branches(writer, found.graph, list(found.exceptions.items())), results, strict=True):
        writer.several("Identity", [value], [name])
    _require_room(sum(label.values.nbytes for label in writer.constants))
    graph = onnx.helper.make_graph(
        writer.nodes,
        "distnet",
        [writer.declared(name, x.dtype, [ROWS, *x.shape[1:]]) for name, x in zip(sources, tracer.samples, strict=True)],
        [writer.declared(name, found.graph[at].dtype, _output_shape(found, at)) for at, name in enumerate(results)],
        list(writer.constants.values()),
    )
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    content = onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="distnet")
    write_atomically(path, content.SerializeToString())
