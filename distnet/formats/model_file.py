"""Save and load a model: its architecture, parameters and buffers in one safetensors file."""

import os

from ..core.arguments import instance
from ..core.errors import FormatError, ShapeError
from ..core.function import ParametricFunction
from . import architecture, container
from .container import Tensors
from .folder import CheckpointFolder

RUN_PREFIX = "run/"  # of the tensors that a checkpoint holds beside the model's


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


def save(model: ParametricFunction, path: str | os.PathLike[str]) -> None:
    """Write the model, atomically and durably. One rank or every rank may call it."""
    instance("model", model, ParametricFunction, "dn.Sequential(...)")
    container.write(path, {"kind": "model", "architecture": architecture.describe(model)}, arrays_of(model))


def load(path: str | os.PathLike[str], model: ParametricFunction | None = None) -> ParametricFunction:
    """The model in a model file, a checkpoint or a checkpoint folder.

    Given `model`, as one with a layer of your own needs, copy the weights into it and return it.
    """
    path = os.path.expanduser(path)
    content = CheckpointFolder(path).newest() if os.path.isdir(path) else container.read(path)
    if content is None:
        raise FileNotFoundError(f"the folder {path} holds no checkpoint")
    description, tensors = content[0], model_tensors(content[1])
    if model is not None:
        set_arrays(instance("model", model, ParametricFunction, "dn.Sequential(...)"), tensors)
        return model
    try:
        return architecture.build(description["architecture"], tensors)
    except architecture.OwnLayerError as error:
        raise FormatError(
            f"{path} has a layer of your own, {error}, and a file holds no code; "
            "build the model in your script and call dn.load(path, model)"
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, NotImplementedError) as error:
        raise FormatError(
            f"{path} does not describe a model that can be built: {error}. "
            "To take its weights alone, build the model in your script and call dn.load(path, model)"
        ) from None
