"""A model's structure as JSON: a list of layers, each after those that it holds."""

import itertools
import math
from typing import Any

import numpy as np

from ..core import layer as layer_module
from ..core.arguments import float_type
from ..core.function import ParametricFunction
from ..core.layer import Layer
from ..core.settings import is_registered
from ..core.tree import walk
from ..kernels.runtime.workspace import aligned_zeros

DEEPEST_NESTING, MOST_LAYER_USES, LARGEST_PLAIN_SIZE, LONGEST_NAME = 64, 100_000, 1 << 16, 32
_MERE_VIEWS = ("Reshape", "Index")  # whose numbers claim no memory


class OwnLayerError(ValueError):
    """The file names a layer whose code only the user's script has."""


class LimitError(ValueError):
    """The model is sound, but larger than a file may ask to have built."""


def describe(model: ParametricFunction) -> dict[str, Any]:
    layers: list[dict[str, Any]] = []
    numbers: dict[int, int] = {}

    def visit(function: ParametricFunction) -> int:
        if id(function) not in numbers:
            name = type(function).__name__
            entry: dict[str, Any] = {"type": name, "users_own": True}
            if is_registered(function):
                entry = {"type": name, "settings": function.settings(), "parts": list(map(visit, function.parts()))}
            numbers[id(function)] = len(layers)
            layers.append(entry)
        return numbers[id(function)]

    visit(model)
    return {"dtype": model.dtype.name, "layers": layers, "frozen": sorted(model.frozen)}


def _largest_number(value: Any) -> int:
    if isinstance(value, dict | list):
        return max(map(_largest_number, value.values() if isinstance(value, dict) else value), default=0)
    if isinstance(value, str) and len(value) > LONGEST_NAME:
        raise LimitError(f"it has a name of {len(value)} characters, and the limit is {LONGEST_NAME}")
    return abs(value) if isinstance(value, int) else 0


def _build_layers(entries: list[dict[str, Any]], values_in_file: int) -> ParametricFunction:
    built: list[tuple[ParametricFunction, int, int]] = []  # with its depth, and the layers one pass runs
    declared = 0
    if len(entries) > MOST_LAYER_USES:
        raise LimitError(f"it lists {len(entries)} layers, and the limit is {MOST_LAYER_USES}")
    for entry in entries:
        if entry.get("users_own"):
            raise OwnLayerError(entry["type"])
        if entry["type"] not in Layer.by_name or "is_base" in vars(Layer.by_name[entry["type"]]):
            raise ValueError(f"there is no layer called {entry['type']!r}")
        limit = (
            1 << 31
            if entry["type"] in _MERE_VIEWS
            else max(LARGEST_PLAIN_SIZE, values_in_file, len(entry["parts"]) * 2)
        )
        if (largest := _largest_number(entry["settings"])) > limit:
            raise LimitError(f"a {entry['type']} declares a size of {largest}")
        parts = [built[number] for number in entry["parts"]]
        depth, uses = 1 + max((part[1] for part in parts), default=0), 1 + sum(part[2] for part in parts)
        if depth > DEEPEST_NESTING or uses > MOST_LAYER_USES:
            raise LimitError(f"it nests deeper than {DEEPEST_NESTING}, or runs more than {MOST_LAYER_USES} layers")
        layer = Layer.by_name[entry["type"]].from_settings(entry["settings"], [part[0] for part in parts])
        declared += sum(math.prod(shape) for shapes in layer.shapes().values() for shape in shapes.values())
        if declared > values_in_file:
            raise ValueError(f"its layers declare {declared} values or more, but it holds {values_in_file}")
        built.append((layer, depth, uses))
    return built[-1][0]


def _build_around(architecture: dict[str, Any], tensors: dict[str, np.ndarray]) -> ParametricFunction:
    """Layers allocate on first use, so the sizes that they declare are checked before any memory is."""
    dtype, unused = float_type(architecture["dtype"]), dict(tensors)
    model = _build_layers(architecture["layers"], sum(array.size for array in tensors.values()))
    for prefix, layer in walk(model):
        vars(layer)["_dtype"] = dtype
        for store, shapes in layer.shapes().items():
            arrays = vars(layer)[store] = {}
            for name, shape in shapes.items():
                found = unused.pop(prefix + name, None)
                kinds = (dtype,) if store == "own_parameters" else (np.float32, np.float64)
                if found is None or found.shape != shape or found.dtype not in kinds:
                    raise ValueError(f"it lacks {prefix + name!r} with shape {shape} and type {dtype}")
                arrays[name] = found
    if unused:
        raise ValueError(f"no layer has a place for {', '.join(list(unused)[:5])}")
    if not set(architecture["frozen"]) <= tensors.keys():
        raise ValueError("it freezes a parameter that it does not hold")
    return model


def build(architecture: dict[str, Any], tensors: dict[str, np.ndarray]) -> ParametricFunction:
    model = _build_around(architecture, tensors)
    for _, layer in walk(model):
        for arrays in (layer.own_parameters, layer.own_buffers):
            for name, found in arrays.items():
                arrays[name] = aligned_zeros(found.shape, found.dtype)
                arrays[name][...] = found
    return model.freeze(*architecture["frozen"]) if architecture["frozen"] else model


def rehearse_build(architecture: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """Raise what `build` would, without copying an array or changing what later layers draw as starting weights."""
    counter = layer_module._layers_built
    layer_module._layers_built = itertools.count()
    try:
        _build_around(architecture, tensors)
    finally:
        layer_module._layers_built = counter
