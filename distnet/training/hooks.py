"""Run callbacks on rank 0, and bring what they decided and changed to every rank."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.settings import plain, public_settings
from ..core.tree import walk
from ..formats.model_file import arrays_of
from .replica import Replica
from .state import State, Tally, to_json

HOOKS = ("on_start", "on_validation", "on_end")
_FROZEN, _OPTIMIZER = "frozen", "optimizer:"


def hook_functions(callbacks: Any, validation_callback: Any) -> dict[str, list[Callable[[State], Any]]]:
    """A plain function counts as `on_validation`. `validation_callback` runs last."""
    if validation_callback is not None and not callable(validation_callback):
        raise TypeError("validation_callback must be a function of one argument; objects with hooks go in callbacks=")
    functions: dict[str, list[Callable[[State], Any]]] = {hook: [] for hook in HOOKS}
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


def _changeable_settings(state: State) -> dict[str, Any]:
    optimizer = state.optimizer
    own = public_settings(optimizer) | {"_rate": optimizer._rate, "clip_norm": plain(optimizer.clip_norm)}
    layers = {
        f"layer:{prefix}{k}": v for prefix, function in walk(state.model) for k, v in public_settings(function).items()
    }
    return {_OPTIMIZER + name: value for name, value in own.items()} | layers | {_FROZEN: sorted(state.model.frozen)}


def apply_changes(state: State, changes: dict[str, Any]) -> None:
    functions = dict(walk(state.model))
    for key, value in changes.items():
        if key == _FROZEN:
            state.model.unfreeze()
            if value:
                state.model.freeze(*value)
            continue
        prefix, dot, name = key.partition(":")[2].rpartition(".")
        target = state.optimizer if key.startswith(_OPTIMIZER) else functions[prefix + dot]
        current = getattr(target, name, None)
        if isinstance(current, np.ndarray):
            current[...] = value
        elif not name.startswith("__"):
            setattr(target, name, tuple(value) if isinstance(current, tuple) else value)


class Hooks:
    def __init__(
        self,
        functions: dict[str, list[Callable[[State], Any]]],
        replica: Replica,
        state: State,
        tally: Tally,
        is_saved: bool,
    ) -> None:
        self._functions, self._replica, self._state, self._tally, self._is_saved = (
            functions,
            replica,
            state,
            tally,
            is_saved,
        )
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
            apply_changes(self._state, changes)
        replica.copy_from_first_rank(changed_arrays)
        replica.refresh()
        if changed_arrays:
            replica.load()
        return stop

    def _call(self, hook: str) -> tuple[bool, dict[str, Any], list[str]]:
        state, schedule = self._state, self._state.optimizer._schedule
        settings = _changeable_settings(state)
        is_alone = self._replica.communicator.size == 1
        arrays = {} if is_alone else {name: array.copy() for name, array in arrays_of(state.model).items()}
        stop = any([bool(function(state)) for function in self._functions[hook]])  # noqa: C419 - all must run
        if self._is_saved:
            to_json(state.memory)  # fail now, and not at a save hours later
        changes = {key: value for key, value in _changeable_settings(state).items() if value != settings.get(key)}
        if state.optimizer._schedule is not schedule:
            if state.optimizer._schedule is not None:
                raise ValueError("a callback may set learning_rate to a number, but not to a new schedule")
            changes[f"{_OPTIMIZER}_schedule"] = None
        changed = [
            name
            for name, array in arrays_of(state.model).items()
            if name not in arrays or not np.array_equal(array, arrays[name])
        ]
        return stop, changes, changed
