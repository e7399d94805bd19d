"""Callbacks that watch one figure. They keep their state in the run's, so it survives a resume."""

import math
import os
from typing import Any

from ..core.arguments import choice, flag, real_number, whole_number
from ..formats.model_file import arrays_of, save, set_arrays
from .state import State


class Callback:
    """Optional base class. Hooks run in order on rank 0, and their changes reach every rank."""

    def on_start(self, state: State) -> None:
        """Before the first step of a run, and again when it resumes."""

    def on_validation(self, state: State) -> bool | None:
        """After each validation. Return true to stop."""

    def on_end(self, state: State) -> None:
        """When the run has finished, but not when it is interrupted."""


class _Monitor(Callback):
    """`mode` says whether "min" or "max" is best. By default losses and errors fall and scores rise."""

    def __init__(self, monitor: str, mode: str | None, min_delta: float = 0.0) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f'monitor must be the name of a figure, such as "val_loss", not {monitor!r}')
        self.monitor, self.min_delta = monitor, real_number("min_delta", min_delta, least=0)
        known = {"max": ("accuracy", "r2"), "min": ("loss", "mae", "mse", "error")}
        mode = mode or next((best for best, endings in known.items() if monitor.endswith(endings)), None)
        self.mode = choice(f"mode, which says whether {monitor} should fall or rise,", mode, known)

    @property
    def _key(self) -> str:
        return f"{type(self).__name__} {self.monitor}"

    def on_start(self, state: State) -> None:
        if self.monitor not in state.figures:
            raise ValueError(
                f"{type(self).__name__} monitors {self.monitor!r}, but this run's figures are "
                f"{', '.join(state.figures)}; name one of them, or pass validation_data and metrics"
            )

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

    def _observe(self, state: State) -> dict[str, Any]:
        if self._run and self._run[0] is state.optimizer:
            state.memory.setdefault(self._key, self._run[1])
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
        since = self._observe(state)["since"]
        if since == 0 and self.restore_best_weights:
            state.snapshots[self._key] = {name: array.copy() for name, array in arrays_of(state.model).items()}
        return since >= max(1, self.patience)

    def on_end(self, state: State) -> None:
        if self.restore_best_weights and self._key in state.snapshots:
            set_arrays(state.model, state.snapshots[self._key])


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
        record, rate = self._observe(state), state.optimizer.learning_rate
        if record["since"] >= max(1, self.patience):
            record["since"] = 0
            state.optimizer.learning_rate = min(rate, max(self.min_rate, rate * self.factor))


class SaveBest(_LastingMonitor):
    """Save the model to `path` at each new best."""

    def __init__(self, path: str | os.PathLike[str], monitor: str = "val_loss", *, mode: str | None = None) -> None:
        super().__init__(monitor, mode)
        self.path = os.fspath(path)

    @property
    def _key(self) -> str:
        return f"{super()._key} {os.path.basename(self.path)}"

    def on_validation(self, state: State) -> None:
        if self._observe(state)["since"] == 0:
            save(state.model, self.path)
