"""The plain settings of users' and built-in objects, as JSON: to compare, share and keep them."""

import numbers
from typing import Any, TypeGuard

import numpy as np

from .function import ParametricFunction
from .layer import Layer
from .tree import walk


def plain(value: Any) -> Any:
    """Numbers, text and short sequences of them as JSON values; `None` for anything else."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist() if value.size <= 4096 else None
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        return None if None in items else items
    return value if isinstance(value, bool | str | numbers.Integral | float) else None


def public_settings(item: object) -> dict[str, Any]:
    found = ((name, plain(value)) for name, value in vars(item).items() if not name.startswith("_"))
    return {name: value for name, value in found if value is not None}


def describe(item: object) -> str:
    """The class and settings, or a function's name: the same on every rank and in every run."""
    if name := getattr(item, "__name__", None):
        return str(name)
    settings = public_settings(item) if hasattr(item, "__dict__") else {}
    return f"{type(item).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


def is_registered(function: ParametricFunction) -> TypeGuard[Layer]:
    """Whether a file can name its class: a built-in layer, but not a user's subclass of one."""
    return isinstance(function, Layer) and Layer.by_name.get(type(function).__name__) is type(function)


def _computes_as_built_in(function: ParametricFunction) -> bool:
    """A subclass that only chooses the settings, as one of `Sequential` does, is described by them too."""
    kinds = type(function).__mro__
    added = kinds[: next((at for at, kind in enumerate(kinds) if Layer.by_name.get(kind.__name__) is kind), 0)]
    is_rewritten = any(vars(kind).keys() & {"compute", "forward", "output", "gradients"} for kind in added)
    return is_registered(function) or (bool(added) and not is_rewritten)


def describe_model(model: ParametricFunction) -> dict[str, Any]:
    """A user's layer counts by its class and arrays, since its attributes may be mere state."""
    description: dict[str, Any] = {"model dtype": str(model.dtype), "frozen parameters": sorted(model.frozen)}
    for prefix, function in walk(model):
        shapes = {name: array.shape for name, array in (function.own_parameters | function.own_buffers).items()}
        has_settings = _computes_as_built_in(function)
        wiring = [(step.name, *step.sources) for step in getattr(function, "steps", ())] if has_settings else ""
        name = repr(function) if has_settings else f"{type(function).__name__} {shapes}"
        description[f"model layer {prefix[:-1]}" if prefix else "model"] = name
        if wiring:
            description[f"wiring of model {prefix[:-1]}".strip()] = str(wiring)
    return description
