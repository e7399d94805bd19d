"""Write a model as an ONNX graph for inference: float32, channels last, with a free batch size."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arguments import instance
from ..core.arrays import members
from ..core.extras import import_extra
from ..core.function import ParametricFunction
from ..core.tree import walk
from ..layers.activations import Identity
from ..layers.embedding import Embedding
from ..layers.graph import Network
from ..summary import sample_input
from .container import write_atomically
from .model_file import arrays_of
from .onnx_layers import Writer, translator_for

_OPSET, _IR_VERSION = 17, 8  # the oldest with LayerNormalization; runtimes refuse versions newer than themselves
_MOST_BYTES = (1 << 31) - (1 << 24)  # protobuf's limit, less room for the graph


@dataclass(frozen=True)
class _Value:
    name: str
    sample: np.ndarray  # one row, for its shape
    copied_input: str | None = None  # the input whose numbers it still holds unchanged


@dataclass
class _Translation:
    writer: Writer
    # An input that is used as ids alone is declared as integers.
    used_as_ids: set[str | None] = field(default_factory=set)
    used_as_reals: set[str | None] = field(default_factory=set)

    def call(self, function: Any, x: tuple[_Value, ...]) -> tuple[_Value, ...]:
        if isinstance(function, Identity):
            return x
        if isinstance(function, Network):
            values: list[tuple[_Value, ...]] = [(value,) for value in x] if function.input_count > 1 else [x]
            for step in function.steps:
                values.append(self.call(step.function, sum((values[source] for source in step.sources), ())))
            return sum((values[result] for result in function.results), ())
        samples = tuple(value.sample for value in x)
        sample = function.output(samples if function.takes_several else samples[0])
        name = translator_for(function)(self.writer, function, [value.name for value in x], samples[0], sample)
        is_lookup = isinstance(function, Embedding)
        if function.takes_ids and not is_lookup:
            return (_Value(name, sample, x[0].copied_input),)
        (self.used_as_ids if is_lookup else self.used_as_reals).update(value.copied_input for value in x)
        return (_Value(name, sample),)


def _refuse_unknown_layers(model: ParametricFunction) -> None:
    for prefix, function in walk(model):
        own_classes = [kind for kind in type(function).__mro__ if not kind.__module__.startswith("distnet.")]
        is_rewritten = any(vars(kind).keys() & {"trace", "linear", "function"} for kind in own_classes)
        is_known = isinstance(function, Network | Identity) or translator_for(function)
        if is_rewritten or not (function.is_built_in and is_known):
            raise TypeError(
                f"{f'layer {prefix[:-1]}' if prefix else 'the model'}, {type(function).__name__}, is your own code, "
                "which ONNX cannot hold; rebuild it from built-in layers and dn.Graph, or use dn.save"
            )


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}_{index}" for index in range(count)]


def export_onnx(model: ParametricFunction, path: str | os.PathLike[str], input_shape: Any) -> None:
    """Write the model, atomically and durably. One rank or every rank may call it.

    `input_shape` is one sample's shape, or a list of shapes for several inputs.
    """
    _refuse_unknown_layers(instance("model", model, ParametricFunction, "dn.Sequential(...)"))
    onnx, arrays = import_extra("onnx", "onnx", "export_onnx"), arrays_of(model)
    if (size := 4 * sum(array.size for array in arrays.values())) > _MOST_BYTES:
        raise ValueError(f"the weights take {size:,} bytes, and an ONNX file holds under 2 GiB; use dn.save")
    samples = members(x := sample_input(input_shape, model.dtype))
    try:
        model.output(x)
    except ValueError as error:
        error.add_note(f"input_shape is {input_shape!r}; it is one sample's shape, without the batch axis")
        raise

    writer = Writer(onnx, {id(array): name for name, array in arrays.items()})
    translation = _Translation(writer)
    names = _numbered("input", len(samples))
    results = translation.call(model, tuple(map(_Value, names, samples, names)))
    translation.used_as_reals.update(result.copied_input for result in results)

    def declared(name: str, sample: np.ndarray) -> Any:
        is_ids = name in translation.used_as_ids - translation.used_as_reals
        kind = onnx.TensorProto.INT64 if is_ids else onnx.TensorProto.FLOAT
        return onnx.helper.make_tensor_value_info(name, kind, ["batch", *sample.shape[1:]])

    outputs = [
        declared(writer.node("Identity", result.name, output=name), result.sample)
        for name, result in zip(_numbered("output", len(results)), results, strict=True)
    ]
    inputs = list(map(declared, names, samples))
    graph = onnx.helper.make_graph(writer.nodes, "distnet", inputs, outputs, list(writer.constants.values()))
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    content = onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="distnet")
    write_atomically(path, content.SerializeToString())
