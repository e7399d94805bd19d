"""What a callback is, and those that watch one figure. They keep their state in the run's, to survive a resume."""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..core.arguments import choice, flag, real_number, whole_number
from ..core.errors import FormatError
from ..formats import container
from ..formats.model_file import arrays_of, load, model_tensors, save, set_arrays
from .state import State

HOOKS = ("on_start", "on_step", "on_validation", "on_end", "on_error")
_HOOK_LIKE = re.compile(r"^(on|before|after)[_A-Z]|^(epoch|train|training|batch|step|validation)_(begin|start|end)$")
_ENDINGS = {"max": ("accuracy", "r2"), "min": ("loss", "mae", "mse", "error")}  # of figures, by their best
HookFunctions = dict[str, list[Callable[[State], Any]]]


class Callback:
    """Optional base class. Hooks run in order on rank 0, and their changes reach every rank."""

    def on_start(self, state: State) -> None:
        """Before the first step of a run, and again when it resumes."""

    def on_step(self, state: State) -> bool | None:
        """After each step, whose loss is `state.metrics["loss"]`. Return true to stop."""

    def on_validation(self, state: State) -> bool | None:
        """After each validation. Figures put in `state.metrics` are recorded. Return true to stop."""

    def on_end(self, state: State) -> None:
        """When the run has finished, but not when it is interrupted."""

    def on_error(self, state: State) -> None:
        """When an exception ends the run, such as Ctrl-C or `NonFiniteError`, after any checkpoint is saved."""

    def _turn(self, state: State) -> int:
        return 0


def hook_functions(callbacks: Any, validation_callback: Any) -> HookFunctions:
    """A plain function counts as `on_validation`. `validation_callback` runs last."""
    if validation_callback is not None and not callable(validation_callback):
        raise TypeError("validation_callback must be a function of one argument; objects with hooks go in callbacks=")
    if validation_callback is not None and _hooks_of(validation_callback) != {"on_validation": validation_callback}:
        raise TypeError("validation_callback is only ever called; objects with hooks go in callbacks=")
    functions: HookFunctions = {hook: [] for hook in HOOKS}
    for callback in callbacks if isinstance(callbacks, Sequence) else [callbacks]:
        for hook, function in _hooks_of(callback).items():
            functions[hook].append(function)
    functions["on_validation"] += [validation_callback] if validation_callback else []
    return functions


def _hooks_of(callback: Any) -> dict[str, Any]:
    found = {hook: getattr(callback, hook) for hook in HOOKS if hasattr(callback, hook)}
    found = {hook: own for hook, own in found.items() if getattr(own, "__func__", None) is not getattr(Callback, hook)}
    if callable(callback) and (not found or isinstance(callback, Callback)):
        found.setdefault("on_validation", callback)
    if not isinstance(callback, type) and (unknown := _unknown_hooks(callback)):
        raise TypeError(
            f"{type(callback).__name__} has {', '.join(unknown)}, which nothing would call; the hooks are "
            f"{', '.join(HOOKS)}, and on_validation runs after each epoch"
        )
    if isinstance(callback, type) or not found:
        raise TypeError(f"a callback must be an object with one of {', '.join(HOOKS)}, or a function, not {callback!r}")
    return found


def _unknown_hooks(callback: Any) -> list[str]:
    """Methods that are named like hooks, and that none of the object's other methods calls."""
    members = [getattr(callback, "__dict__", {}), *map(vars, type(callback).__mro__)]
    codes = [value.__code__ for table in members for value in table.values() if hasattr(value, "__code__")]
    used = {name for code in codes for name in code.co_names if name != code.co_name}
    names = (name for name in dir(callback) if _HOOK_LIKE.search(name) and name not in (*HOOKS, *used))
    return [name for name in names if callable(getattr(callback, name, None))]


def is_distnets_own(function: Any) -> bool:
    """Whether a hook runs none of the user's code."""
    return type(getattr(function, "__self__", None)).__module__.startswith("distnet.")


def in_order_of_need(functions: list[Callable[[State], Any]], hook: str, state: State) -> list[Callable[[State], Any]]:
    """Monitors of a callback's figure, and then logs, wait for the hooks that may give one."""

    def turn(function: Any) -> int:
        owner = getattr(function, "__self__", None)
        return owner._turn(state) if isinstance(owner, Callback) else 0

    return sorted(functions, key=turn) if hook == "on_validation" else functions


class _Monitor(Callback):
    """`mode` says whether "min" or "max" is best. By default losses, their terms and errors fall and scores rise."""

    def __init__(self, monitor: str, mode: str | None, min_delta: float = 0.0) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f'monitor must be the name of a figure, such as "val_loss", not {monitor!r}')
        self.monitor, self.min_delta = monitor, real_number("min_delta", min_delta, least=0)
        name = re.sub(r"_\d+$", "", monitor)  # without the number of an output
        self.mode = mode or next((best for best, endings in _ENDINGS.items() if name.endswith(endings)), None)
        if self.mode:
            self._check_mode()

    def _check_mode(self) -> None:
        choice(f"mode, which says whether {self.monitor} should fall or rise,", self.mode, _ENDINGS)

    @property
    def _key(self) -> str:
        return f"{type(self).__name__} {self.monitor}"

    def on_start(self, state: State) -> None:
        if self.monitor not in state.figures and not state._has_users_hooks:
            raise self._unknown_figure(state.figures)
        if self.mode is None and {self.monitor, self.monitor.removeprefix("val_")} & {*state.terms}:
            self.mode = "min"
        self._check_mode()

    def _unknown_figure(self, figures: Iterable[str]) -> ValueError:
        return ValueError(
            f"{type(self).__name__} monitors {self.monitor!r}, but this run's figures are {', '.join(figures)}; name "
            "one of them, pass validation_data and metrics, or put it in state.metrics by the first validation"
        )

    def _turn(self, state: State) -> int:
        return int(self.monitor not in state.figures)

    def _has_figure(self, state: State) -> bool:
        """A callback may give its figure at only some validations."""
        if self.monitor not in state.metrics and not any(self.monitor in row for row in state.history.validations):
            raise self._unknown_figure(state.metrics)
        return self.monitor in state.metrics

    def _observe(self, state: State) -> dict[str, Any]:
        """The best value so far, its epoch, and the validations `since`."""
        record = state.memory.setdefault(self._key, {"best": None, "epoch": None, "since": 0})
        value, sign = float(state.metrics[self.monitor]), 1 if self.mode == "max" else -1
        if math.isfinite(value) and (record["best"] is None or sign * (value - record["best"]) > self.min_delta):
            record.update(best=value, epoch=state.epoch, since=0)
        else:
            record["since"] += 1
        return record


class _LastingMonitor(_Monitor):
    """Calls of `fit` with one optimizer are one run, so the best so far outlasts each call."""

    _run: tuple[object, dict[str, Any]] | None = None

    def on_start(self, state: State) -> None:
        super().on_start(state)
        self._recall(state)

    def _recall(self, state: State) -> None:
        if self._run and self._run[0] is state.optimizer:
            state.memory.setdefault(self._key, self._run[1])

    def _observe(self, state: State) -> dict[str, Any]:
        self._recall(state)
        self._run = state.optimizer, super()._observe(state)
        return self._run[1]


class EarlyStopping(_Monitor):
    """Stop after `patience` validations without a new best. However the run ends, restore the best weights."""

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 5,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best_weights: bool = True,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = whole_number("patience", patience, least=0)
        self.restore_best_weights = flag("restore_best_weights", restore_best_weights)

    def on_validation(self, state: State) -> bool:
        if not self._has_figure(state):
            return False
        since = self._observe(state)["since"]
        if since == 0 and self.restore_best_weights:
            state.snapshots[self._key] = {name: array.copy() for name, array in arrays_of(state.trainable).items()}
        return since >= max(1, self.patience)

    def on_end(self, state: State) -> None:
        if self.restore_best_weights and self._key in state.snapshots:
            set_arrays(state.trainable, state.snapshots[self._key])

    def on_error(self, state: State) -> None:
        EarlyStopping.on_end(self, state)  # a subclass's own is for runs that finish


class ReduceOnPlateau(_LastingMonitor):
    """Multiply the learning rate by `factor` after each `patience` validations without a new best."""

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        factor: float = 0.1,
        min_rate: float = 0.0,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = whole_number("patience", patience, least=0)
        self.factor = real_number("factor", factor, above=0, below=1)
        self.min_rate = real_number("min_rate", min_rate, least=0)

    def on_validation(self, state: State) -> None:
        if not self._has_figure(state):
            return
        record, rate = self._observe(state), state.optimizer.learning_rate
        if record["since"] >= max(1, self.patience):
            record["since"] = 0
            if rate > self.min_rate:
                state.optimizer.learning_rate = max(rate * self.factor, type(rate)(self.min_rate))  # see `RisingRate`


class SaveBest(_LastingMonitor):
    """Save the model to `path` at each new best. A model that is already there is scored, and must be beaten."""

    def __init__(self, path: str | os.PathLike[str], monitor: str = "val_loss", *, mode: str | None = None) -> None:
        super().__init__(monitor, mode)
        self.path = os.path.expanduser(path)

    @property
    def _key(self) -> str:
        return f"{super()._key} {os.path.basename(self.path)}"

    def on_start(self, state: State) -> None:
        super().on_start(state)
        if self._key in state.memory or not os.path.isfile(self.path) or not state._scorer:
            return
        if (earlier := self._earlier_best(state)) is not None:
            value = float(state._scorer((earlier, self.monitor)).get(self.monitor, math.nan))
            if math.isfinite(value):
                state.memory[self._key] = {"best": value, "epoch": None, "since": 0}

    def _earlier_best(self, state: State) -> Any:
        """The file's arrays if they fit this model, or else its model if that can be built."""
        try:
            tensors, own = model_tensors(container.read(self.path)[1]), arrays_of(state.model)
            fits = tensors.keys() == own.keys() and all(tensors[name].shape == own[name].shape for name in own)
            return tensors if fits else load(self.path)
        except FormatError:
            return None

    def on_validation(self, state: State) -> None:
        if self._has_figure(state) and self._observe(state)["since"] == 0:
            save(state.model, self.path)
