"""Save and load a model: its architecture, parameters and buffers in one safetensors file."""

import os
from typing import Any

from ..core.arguments import instance
from ..core.errors import FormatError, ShapeError
from ..core.function import ParametricFunction
from ..core.settings import is_registered
from ..core.tree import walk
from . import architecture, container
from .container import Tensors
from .folder import CheckpointFolder

RUN_PREFIX = "run/"  # of the tensors that a checkpoint holds beside the model's
_BUILD_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, NotImplementedError)


def arrays_of(model: ParametricFunction) -> Tensors:
    parameters, buffers = model.parameters.copy(), model.buffers.copy()
    if twice := parameters.keys() & buffers.keys():
        raise ValueError(f"{sorted(twice)} name both a parameter and a buffer; rename one")
    return parameters | buffers


def set_arrays(model: ParametricFunction, tensors: Tensors) -> None:
    """Copy in all of the model's arrays, or raise and change none."""
    arrays = arrays_of(model)
    problems = [f"it lacks {name!r}" for name in arrays if name not in tensors]
    problems += [f"the model has no {name!r}" for name in tensors if name not in arrays]
    problems += [
        f"{name!r} has shape {tensors[name].shape} there and {array.shape} in the model"
        for name, array in arrays.items()
        if name in tensors and tensors[name].shape != array.shape
    ]
    if problems:
        raise ShapeError(f"the file does not fit the model: {'; '.join(problems[:12])}")
    for name, array in arrays.items():
        if array.flags.writeable:
            array[...] = tensors[name]


def model_tensors(tensors: Tensors) -> Tensors:
    return {name: array for name, array in tensors.items() if not name.startswith(RUN_PREFIX)}


def model_content(model: ParametricFunction) -> tuple[dict[str, Any], Tensors]:
    """What a model file and a checkpoint both hold."""
    tensors = arrays_of(model)
    if taken := [name for name in tensors if name.startswith(RUN_PREFIX)]:
        raise ValueError(f"in a file, names that start with {RUN_PREFIX!r} belong to checkpoints; rename {taken}")
    names = {prefix: given for prefix, function in walk(model) if (given := vars(function).get("input_names"))}
    return {"architecture": architecture.describe(model), "input_names": names}, tensors


def set_input_names(model: ParametricFunction, description: dict[str, Any]) -> None:
    """The names go with the weights. Where the file has none, the model keeps its own."""
    if isinstance(names := description.get("input_names"), dict):
        for prefix, function in walk(model):
            if prefix in names:
                vars(function)["input_names"] = names[prefix]


def _require_loadable(model: ParametricFunction, seen: set[int]) -> None:
    """Build it as `load` would. Where that takes the user's script, do so for each built-in part."""
    seen.add(id(model))
    try:
        if is_registered(model):
            for store, shapes in model.shapes().items():
                if shapes != (held := {name: array.shape for name, array in getattr(model, store).items()}):
                    raise ValueError(f"{model!r} needs the arrays {shapes}, but has {held}")
            return architecture.rehearse_build(container.as_stored(architecture.describe(model)), arrays_of(model))
    except architecture.OwnLayerError, architecture.LimitError:
        pass
    except _BUILD_ERRORS as error:
        raise ValueError(
            f"nothing was saved, since the file would not load: {error}. "
            "A layer's settings were changed to ones that it cannot be built with, or that its arrays do not fit"
        ) from None
    for child in model.children().values():
        if id(child) not in seen:
            _require_loadable(child, seen)


def save(model: ParametricFunction, path: str | os.PathLike[str]) -> None:
    """Write the model, atomically and durably. One rank or every rank may call it."""
    instance("model", model, ParametricFunction, "dn.Sequential(...)")
    description, tensors = model_content(model)
    _require_loadable(model, set())
    container.write(path, {"kind": "model"} | description, tensors)


def load(path: str | os.PathLike[str], model: ParametricFunction | None = None) -> ParametricFunction:
    """The model in a model file, a checkpoint or a checkpoint folder.

    Given `model`, as one with a layer of your own needs, copy the weights into it and return it.
    """
    path = os.path.expanduser(path)
    content = CheckpointFolder(path).newest() if os.path.isdir(path) else container.read(path)
    if content is None:
        raise FileNotFoundError(f"the folder {path} holds no checkpoint")
    description, tensors = content[0], model_tensors(content[1])
    if model is None:
        model = _built(path, description, tensors)
    else:
        set_arrays(instance("model", model, ParametricFunction, "dn.Sequential(...)"), tensors)
    set_input_names(model, description)
    for _, function in walk(model):  # a checkpoint then knows the run by these weights, and not by a seed
        vars(function)["_is_loaded"] = True
    return model


def _built(path: str, description: dict[str, Any], tensors: Tensors) -> ParametricFunction:
    try:
        return architecture.build(description["architecture"], tensors)
    except architecture.OwnLayerError as error:
        raise FormatError(
            f"{path} has a layer of your own, {error}, and a file holds no code; "
            "build the model in your script and call dn.load(path, model)"
        ) from None
    except _BUILD_ERRORS as error:
        raise FormatError(
            f"{path} does not describe a model that can be built: {error}. "
            "To take its weights alone, build the model in your script and call dn.load(path, model)"
        ) from None
