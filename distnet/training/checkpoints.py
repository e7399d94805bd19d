"""Save a run's whole state, and take it up again on any number of ranks. Only rank 0 touches the files."""

import json
import os
from dataclasses import asdict
from time import perf_counter
from typing import Any

from ..core.errors import FormatError, MismatchError
from ..data.dataset import differences
from ..distributed.communicator import Communicator
from ..formats import architecture
from ..formats.folder import CheckpointFolder
from ..formats.model_file import RUN_PREFIX, arrays_of, model_tensors, set_arrays
from .history import History
from .hooks import apply_changes
from .replica import Replica
from .state import State, Tally, from_json, to_json

_DEFAULT_SECONDS = 300
_RUN_OVER_SAVE_TIME = 100  # so that saves which nobody asked for take 1% of a run


class Checkpoints:
    """`settings` is what must not change between a run and its resumption."""

    def __init__(
        self, path: str | os.PathLike[str], every: float | None, communicator: Communicator, settings: dict[str, Any]
    ) -> None:
        self._folder, self._every, self._communicator = CheckpointFolder(path), every, communicator
        self._settings = json.loads(json.dumps(settings))
        self.path = self._folder.path
        self.save_seconds, self._saved_at = 0.0, perf_counter()
        self.saved_step: int | None = None

    def is_due(self, now: float, at_epoch_end: bool = False) -> bool:
        affordable = _RUN_OVER_SAVE_TIME * self.save_seconds
        interval = max(_DEFAULT_SECONDS, affordable) if self._every is None else self._every
        return self._communicator.rank == 0 and now - self._saved_at >= (
            min(interval, affordable) if at_epoch_end else interval
        )

    def save(self, replica: Replica, state: State, tally: Tally) -> None:
        start = perf_counter()
        replica.store()
        optimizer_state = replica.shares.whole_state()
        self._communicator.on_first_rank(lambda: self._write(replica, state, tally, optimizer_state))
        self._saved_at, self.saved_step = perf_counter(), state.step
        self.save_seconds = self._saved_at - start

    def _write(self, replica: Replica, state: State, tally: Tally, optimizer_state: Any) -> None:
        tensors, groups = arrays_of(state.model), {"optimizer": optimizer_state, "snapshots": state.snapshots}
        index = [(group, outer, inner) for group, table in groups.items() for outer in table for inner in table[outer]]
        tensors |= {
            f"{RUN_PREFIX}{group}/{outer}/{inner}": groups[group][outer][inner] for group, outer, inner in index
        }
        optimizer, history = state.optimizer, state.history
        run = {
            "tally": asdict(tally),
            "arrays": index,
            "memory": state.memory,
            "metrics": state.metrics,
            "epoch": state.epoch,
            "optimizer": {"step": optimizer.step, "epoch": optimizer.epoch, "position": optimizer.position},
            "history": [history, history.profile, history.validations],
        }
        self._folder.write(
            {
                "kind": "checkpoint",
                "architecture": architecture.describe(state.model),
                "settings": self._settings,
                "settings_now": self._settings | replica.cost.settings() | optimizer.settings(),
                "run": to_json(run),
            },
            tensors,
        )

    def _read(self) -> Any:
        self._folder.claim()
        if (content := self._folder.newest()) is None:
            return None
        description, tensors = content
        if description.get("kind") != "checkpoint":
            raise FormatError(f"the newest file in {self.path} is a model, not a checkpoint; move it away")
        # Callbacks may have changed the very objects that are now passed again, as in a notebook.
        found = [
            differences(description[key], self._settings, "in the checkpoint", "now")
            for key in ("settings", "settings_now")
        ]
        if all(found):
            raise MismatchError(
                f"the checkpoint in {self.path} belongs to another run: {'; '.join(found[0][:6])}. "
                "Nothing was changed. To start afresh, delete that folder or give another. To go on from its weights "
                f"with the new settings, call dn.load({str(self.path)!r}, model) and train with another folder"
            )
        return description, tensors

    def restore(self, state: State) -> Tally | None:
        """Put the newest checkpoint into the model, the optimizer and `state`, if there is one."""
        content = self._communicator.on_first_rank(self._read)
        return content and self._communicator.together(lambda: self._apply(state, *content))

    def _apply(self, state: State, description: dict[str, Any], tensors: dict[str, Any]) -> Tally:
        try:
            run = from_json(description["run"])
            tally, groups = Tally(**run["tally"]), {"optimizer": {}, "snapshots": {}}  # type: ignore[var-annotated]
            for group, outer, inner in run["arrays"]:
                groups[group].setdefault(outer, {})[inner] = tensors[f"{RUN_PREFIX}{group}/{outer}/{inner}"]
            counts = [run["optimizer"][name] for name in ("step", "epoch", "position")]
            restored = History(*run["history"]), run["memory"], run["metrics"], run["epoch"]
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise FormatError(f"the checkpoint in {self.path} is incomplete: {error!r}") from None
        set_arrays(state.model, model_tensors(tensors))
        apply_changes(state, tally.changes)
        optimizer = state.optimizer
        optimizer.step, optimizer.epoch, optimizer.position = counts
        optimizer.state.clear()
        optimizer.state.update(groups["optimizer"])
        state.history, state.memory, state.metrics, state.epoch = restored
        state.snapshots = groups["snapshots"] if self._communicator.rank == 0 else {}
        state.resumed, self.saved_step, self._settings = True, optimizer.step, description["settings"]
        return tally

    def close(self) -> None:
        self._folder.release()
