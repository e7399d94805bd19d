"""Save and load a model: its architecture, parameters and buffers in one safetensors file."""

import os
from collections.abc import Container
from typing import Any

from ..core.errors import FormatError, ShapeError
from ..core.function import ParametricFunction
from ..core.holder import as_parametrized
from ..core.parametrized import Parametrized
from ..core.settings import is_registered
from ..core.tree import matching, walk
from . import architecture, container
from .container import Tensors
from .folder import CheckpointFolder

RUN_PREFIX = "run/"  # of the tensors that a checkpoint holds beside the model's
_BUILD_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, NotImplementedError)


def arrays_of(model: Any) -> Tensors:
    model = as_parametrized(model)
    parameters, buffers = model.parameters.copy(), model.buffers.copy()
    if twice := parameters.keys() & buffers.keys():
        raise ValueError(f"{sorted(twice)} name both a parameter and a buffer; rename one")
    return parameters | buffers


def set_arrays(model: Any, tensors: Tensors, chosen: Container[str] | None = None) -> None:
    """Copy in all of the model's arrays, or those with the `chosen` names, or raise and change none."""
    arrays = arrays_of(model)
    if chosen is not None:
        arrays, tensors = ({name: x for name, x in each.items() if name in chosen} for each in (arrays, tensors))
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


def model_content(model: Any) -> tuple[dict[str, Any], Tensors]:
    """What a model file and a checkpoint both hold."""
    tensors = arrays_of(model)
    if taken := [name for name in tensors if name.startswith(RUN_PREFIX)]:
        raise ValueError(f"in a file, names that start with {RUN_PREFIX!r} belong to checkpoints; rename {taken}")
    names = {prefix: given for prefix, function in walk(model) if (given := vars(function).get("input_names"))}
    return {"architecture": architecture.describe(model), "input_names": names}, tensors


def set_input_names(model: Parametrized, description: dict[str, Any]) -> None:
    """The names go with the weights. Where the file has none, the model keeps its own."""
    if isinstance(names := description.get("input_names"), dict):
        for prefix, function in walk(model):
            if prefix in names:
                vars(function)["input_names"] = names[prefix]


def _require_loadable(model: Any, seen: set[int]) -> None:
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


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write the model, atomically and durably. One rank or every rank may call it."""
    model = as_parametrized(model)
    description, tensors = model_content(model)
    _require_loadable(model, set())
    container.write(path, {"kind": "model"} | description, tensors)


def load(path: str | os.PathLike[str], model: Any = None, *, only: Any = None, skip: Any = ()) -> Any:
    """The model in a model file, a checkpoint or a checkpoint folder.

    Given `model`, as one with a layer of your own needs, copy the weights into it and return it. `only` and `skip`
    are names or globs that choose which, as for a model with a new head. The model's others stay as they are.
    """
    if model is None and (only is not None or skip):
        raise TypeError(
            "only and skip choose the weights to copy into a model; give one, as in dn.load(path, model, ...)"
        )
    path = os.path.expanduser(path)
    content = CheckpointFolder(path).newest() if os.path.isdir(path) else container.read(path)
    if content is None:
        raise FileNotFoundError(f"the folder {path} holds no checkpoint")
    description, tensors = content[0], model_tensors(content[1])
    chosen = None
    whole: Parametrized
    if model is None:
        whole = model = _built(path, description, tensors)
    else:
        whole = as_parametrized(model)
        if only is not None or skip:
            chosen = _chosen([*arrays_of(whole) | tensors], only, skip)
        set_arrays(whole, tensors, chosen)
    set_input_names(whole, description if chosen is None else _without_targets(description))
    for prefix, function in walk(whole):  # a checkpoint then knows the run by these weights, and not by a seed
        if chosen is None or all(prefix + name in chosen for name in function.own_parameters):
            vars(function)["_is_loaded"] = True
    return model


def _chosen(names: list[str], only: Any, skip: Any) -> set[str]:
    def named(purpose: str, patterns: Any) -> set[str]:
        listed = patterns if isinstance(patterns, list | tuple | set) else [patterns]
        return {name for pattern in listed for name in matching(names, pattern, purpose)}

    return (set(names) if only is None else named("only", only)) - named("skip", skip)


def _without_targets(description: dict[str, Any]) -> dict[str, Any]:
    """A new head has other outputs."""
    names = description.get("input_names") or {}
    return {"input_names": {prefix: given | {"targets": {}} for prefix, given in names.items()}}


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
