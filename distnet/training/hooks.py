"""Run callbacks on rank 0, and bring what they decided and changed to every rank."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.settings import plain, public_settings
from ..core.tree import walk
from ..costs.cost import Cost
from ..formats.model_file import arrays_of
from ..optimizers.optimizer import Optimizer
from .replica import Replica
from .state import State, Tally, to_json

HOOKS = ("on_start", "on_validation", "on_end")
_FROZEN = "frozen"
HookFunctions = dict[str, list[Callable[[State], Any]]]


def hook_functions(callbacks: Any, validation_callback: Any) -> HookFunctions:
    """A plain function counts as `on_validation`. `validation_callback` runs last."""
    if validation_callback is not None and not callable(validation_callback):
        raise TypeError("validation_callback must be a function of one argument; objects with hooks go in callbacks=")
    functions: HookFunctions = {hook: [] for hook in HOOKS}
    for callback in callbacks if isinstance(callbacks, Sequence) else [callbacks]:
        found = {hook: getattr(callback, hook) for hook in HOOKS if hasattr(callback, hook)}
        if isinstance(callback, type) or not (found or callable(callback)):
            raise TypeError(
                f"a callback must be an object with one of {', '.join(HOOKS)}, or a function, not {callback!r}"
            )
        for hook, function in (found or {"on_validation": callback}).items():
            functions[hook].append(function)
    functions["on_validation"] += [validation_callback] if validation_callback else []
    return functions


def _changeable(cost: Cost, optimizer: Optimizer) -> dict[str, Any]:
    """The objects whose settings a callback may change, by names that all ranks and runs share."""
    layers = {f"layer {prefix}": function for prefix, function in walk(cost.estimator)}
    regularizers = {f"regularizer {index}": each for index, each in enumerate(cost.all_regularizers)}
    return {"optimizer": optimizer, "loss": cost.loss} | layers | regularizers


def _settings(cost: Cost, optimizer: Optimizer) -> dict[str, Any]:
    owners = _changeable(cost, optimizer).items()
    return {
        **{f"{owner}:{name}": value for owner, item in owners for name, value in public_settings(item).items()},
        "optimizer:_rate": optimizer._rate,
        "optimizer:clip_norm": plain(optimizer.clip_norm),
        _FROZEN: sorted(cost.estimator.frozen),
    }


def apply_changes(cost: Cost, optimizer: Optimizer, changes: dict[str, Any]) -> None:
    owners = _changeable(cost, optimizer) if changes else {}
    for key, value in changes.items():
        owner, _, name = key.rpartition(":")
        if key == _FROZEN:
            cost.estimator.unfreeze()
            if value:
                cost.estimator.freeze(*value)
        elif isinstance(current := getattr(owners[owner], name, None), np.ndarray):
            current[...] = value
        elif not name.startswith("__"):
            setattr(owners[owner], name, tuple(value) if isinstance(current, tuple) else value)


class Hooks:
    def __init__(self, functions: HookFunctions, replica: Replica, state: State, tally: Tally, is_saved: bool) -> None:
        self._functions, self._replica, self._is_saved = functions, replica, is_saved
        self._state, self._tally = state, tally
        # Only rank 0 needs the callbacks, so only its word counts for which there are.
        self._present = replica.communicator.share({hook for hook, listed in functions.items() if listed})

    def run(self, hook: str) -> bool:
        """Whether any callback asked to stop."""
        if hook not in self._present:
            return False
        replica = self._replica
        replica.store()
        stop, changes, changed_arrays = replica.communicator.on_first_rank(lambda: self._call(hook), patiently=True)
        self._tally.changes |= changes
        if replica.communicator.rank:
            apply_changes(replica.cost, replica.optimizer, changes)
        replica.copy_from_first_rank(changed_arrays)
        replica.refresh()
        if changed_arrays:
            replica.load()
        return stop

    def _call(self, hook: str) -> tuple[bool, dict[str, Any], list[str]]:
        """Whether to stop, the settings that changed, and the names of the arrays that did."""
        state, cost, optimizer = self._state, self._replica.cost, self._replica.optimizer
        is_alone = self._replica.communicator.size == 1  # then loading all arrays is quicker than comparing them
        settings = _settings(cost, optimizer) if self._is_saved or not is_alone else {}  # else nobody needs telling
        schedule = optimizer._schedule
        before = {} if is_alone else {name: array.copy() for name, array in arrays_of(state.model).items()}

        verdicts = [bool(function(state)) for function in self._functions[hook]]

        if self._is_saved:
            to_json(state.memory)  # fail now, and not at a save hours later
        now = _settings(cost, optimizer) if settings else {}
        changes = {key: value for key, value in now.items() if value != settings.get(key)}
        if optimizer._schedule is not schedule:
            if optimizer._schedule is not None:
                raise ValueError("a callback may set learning_rate to a number, but not to a new schedule")
            changes["optimizer:_schedule"] = None
        after = arrays_of(state.model).items()
        changed = [name for name, array in after if name not in before or not np.array_equal(array, before[name])]
        return any(verdicts), changes, changed
