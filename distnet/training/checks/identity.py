"""What tells one run from another, beyond its plain settings: its functions, and the weights that it starts from."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...core.behaviour import behaviour
from ...core.layer import Layer
from ...core.parametrized import Parametrized
from ...core.settings import is_registered
from ...core.tree import walk
from ...costs.cost import Cost
from ...costs.loss import FunctionLoss, Loss
from ...costs.regularizers import Regularizer
from ...data.fingerprint import array_contents
from ...formats.container import Tensors
from ...formats.model_file import arrays_of
from ...optimizers import schedules
from ...optimizers.optimizer import Optimizer

SEEDS = "the seed given to initialize"
_CALL = re.compile(r"(\w+)\(((?:[^()]|\([^()]*\))*)\)")


def _digested(found: dict[str, Any]) -> dict[str, Any]:
    return {key: array_contents(value) if isinstance(value, np.ndarray) else value for key, value in found.items()}


def _untrained(found: dict[str, Any], cost: Cost) -> dict[str, Any]:
    """Code may read a parameter or a buffer through an attribute of its own."""
    arrays = [key for key, value in found.items() if isinstance(value, np.ndarray)]
    trained = [*arrays_of(cost.trainable).values()] if arrays else []
    left_out = {key for key in arrays if any(np.may_share_memory(found[key], array) for array in trained)}
    return {key: value for key, value in found.items() if key not in left_out}


def _functions(cost: Cost, optimizer: Optimizer, transform: Any, with_cost: bool = True) -> dict[str, Any]:
    items = {"the transform": transform, "the schedule": optimizer._schedule, "the optimizer": optimizer}
    items |= {"the cost": cost, "the loss": cost.loss} if with_cost else {}
    items |= {f"regularizer {index}": each for index, each in enumerate(cost.all_regularizers)}
    return _untrained(
        {key: value for name, item in items.items() for key, value in behaviour(name, item).items()}, cost
    )


def _statistics(model: Parametrized) -> dict[str, np.ndarray]:
    """A mean counts on the scale of its column, since that of centred data is nothing but rounding."""
    kind = Layer.by_name["Standardize"]
    layers = ((prefix, layer.own_buffers) for prefix, layer in walk(model) if isinstance(layer, kind))
    return {
        f"values of the statistics of Standardize {prefix[:-1]}".strip(): arrays["mean"] + [[1], [-1]] * arrays["scale"]
        for prefix, arrays in layers
    }


def shared_by_ranks(cost: Cost, optimizer: Optimizer, transform: Any = None) -> dict[str, Any]:
    """Weights and what traced code reads are rank 0's, and other code may read its rank. The rest must agree."""
    found = _functions(cost, optimizer, transform, with_cost=any(loss.brings_gradient for loss in cost.losses))
    read = {key: value for key, value in found.items() if isinstance(value, float | np.ndarray)}
    return _digested(_statistics(cost.parametrized) | read)


def settings_of_ranks(cost: Cost) -> dict[str, Any]:
    """A traced loss of the user's counts by its name, since rank 0's values are used."""
    settings = cost.settings()
    for loss in cost.losses:
        kinds = [kind for kind in type(loss).__mro__ if kind.__module__.startswith("distnet.")]
        if not loss.brings_gradient and kinds[0] in (Loss, FunctionLoss):
            settings["loss"] = settings["loss"].replace(repr(loss), repr(loss).partition("(")[0])
    return settings


def _read_from_outside(cost: Cost) -> dict[str, Any]:
    """The floats and arrays that layers read from variables, and those that an objective reads from the model."""
    items: dict[str, Any] = {} if cost.needs_targets else {"the objective": partial(cost.loss, cost.estimator)}
    items |= {type(layer).__name__: getattr(type(layer), "compute", None) for _, layer in walk(cost.parametrized)}
    found = (pair for name, item in items.items() for pair in behaviour(name, item).items())
    return {key: value for key, value in found if isinstance(value, float | np.ndarray)}


def _is_unseeded(layer: Any, name: str) -> bool:
    """Whether a built-in layer's array is what it drew by itself, which depends on the layers built before it."""
    if not is_registered(layer) or name not in layer.own_parameters:
        return False
    twin = object.__new__(type(layer))
    vars(twin).update({key: value for key, value in vars(layer).items() if key not in layer.shapes()})
    drawn, array = twin.own_parameters[name], layer.own_parameters[name]
    return np.array_equal(drawn.astype(np.float32), array.astype(np.float32)) and drawn.min() < drawn.max()


def _given_arrays(model: Parametrized) -> Iterator[tuple[str, Parametrized, str, np.ndarray]]:
    """Those that are frozen or were loaded from a file. Others may be drawn anew each time that the script starts."""
    frozen = model.frozen
    for prefix, layer in walk(model):
        names = [name for name in layer.own_parameters if prefix + name in frozen or vars(layer).get("_is_loaded")]
        if names and len(names) == len(layer.own_parameters) and is_registered(layer):
            names += layer.own_buffers
        yield from ((prefix + name, layer, name, (layer.own_parameters | layer.own_buffers)[name]) for name in names)


def _start_key(name: str) -> str:
    return f"values of the frozen or loaded {name!r}"


def details(cost: Cost, optimizer: Optimizer, transform: Any) -> dict[str, Any]:
    """Each of these is compared only if a checkpoint has it too."""
    model, found = cost.parametrized, _read_from_outside(cost)
    for prefix, layer in walk(model):
        found |= behaviour(f"layer {prefix[:-1]}" if prefix else "the model", layer, is_layer=True)
    found = _untrained(found, cost) | _functions(cost, optimizer, transform) | _statistics(model)
    for full_name, layer, name, array in _given_arrays(model):
        found[_start_key(full_name)] = "unseeded" if _is_unseeded(layer, name) else array
    drawn = ((prefix, vars(layer)) for prefix, layer in walk(model) if "_is_loaded" not in vars(layer))
    seeds = [(prefix[:-1], attributes["_seed"]) for prefix, attributes in drawn if "_seed" in attributes]
    found[SEEDS] = ", ".join(f"{seed} for layer {name}" if name else str(seed) for name, seed in seeds) or None
    return _digested(found)


def comparable_details(now: dict[str, Any], model: Parametrized, saved: Tensors) -> dict[str, Any]:
    """A model may come without a seed, or with the checkpoint's own weights, as after `dn.load`."""
    left_out = {
        _start_key(name) for name, *_, array in _given_arrays(model) if np.array_equal(array, saved.get(name, ()))
    }
    return {key: value for key, value in now.items() if key not in left_out and (key != SEEDS or value is not None)}


def forget_loading(model: Parametrized) -> None:
    """Once training has begun, the weights are no longer those of a file."""
    for _, layer in walk(model):
        vars(layer).pop("_is_loaded", None)


def _defaults(kind: Any) -> dict[str, Any]:
    arguments = inspect.signature(kind.__init__).parameters.values() if issubclass(type(kind), type) else ()
    return {each.name: each.default for each in arguments if each.default is not each.empty}


def _subclasses(kind: Any) -> list[type]:
    return [kind, *(found for child in kind.__subclasses__() for found in _subclasses(child))]


def without_new_defaults(now: dict[str, Any], stored: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Leave out the constructors' arguments that are younger than the checkpoint, where they have their defaults."""
    kinds = {kind.__name__: kind for base in (Layer, Loss, Regularizer) for kind in _subclasses(base)}
    kinds |= vars(schedules) | Layer.by_name

    def shortened(text: str, earlier: str) -> str:
        def call(match: re.Match[str]) -> str:
            arguments = f", {shortened(match[2], earlier)}"
            for name, default in _defaults(kinds.get(match[1])).items():
                if not re.search(rf"\b{match[1]}\((.*, )?{name}=", earlier):
                    arguments = re.sub(rf", {name}={re.escape(repr(default))}(?=, |$)", "", arguments)
            return f"{match[1]}({arguments[2:]})"

        return _CALL.sub(call, text)

    added = {f"optimizer's {name}": value for name, value in _defaults(type(optimizer)).items()}
    return {
        key: shortened(value, stored[key]) if isinstance(value, str) and isinstance(stored.get(key), str) else value
        for key, value in now.items()
        if key in stored or key not in added or added[key] != value
    }
