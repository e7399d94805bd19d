"""Whether a checkpoint belongs to this call of `fit`."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import FormatError, MismatchError
from ...data.fingerprint import contents, differences, shard_contents
from ...distributed.communicator import Communicator
from ...formats.container import Tensors, as_stored
from ..checks import identity
from ..plan import Plan
from ..state import Tally
from . import version_1


class SameRun:
    """Made on every rank, before any callback has run. Only rank 0 describes and compares."""

    def __init__(self, plan: Plan, path: Path, communicator: Communicator) -> None:
        self._plan, self._path, self._model = plan, path, plan.cost.parametrized
        self._shards: dict[str, Any] = {}
        for dataset in plan.datasets:
            self._shards |= shard_contents(dataset, communicator) if dataset.is_local else {}
        self._start: dict[str, Any] = {}  # as in the first call of this run
        self._starting_weights = 0
        communicator.on_first_rank(self._note_start, patiently=True)

    def _note_start(self) -> None:
        self._start = self._describe(self._plan.contents | self._shards)
        for array in self._model.parameters.values():
            self._starting_weights = zlib.crc32(np.ascontiguousarray(array), self._starting_weights)

    def _describe(self, data: dict[str, Any]) -> dict[str, Any]:
        plan = self._plan
        details = identity.details(plan.cost, plan.optimizer, plan.transform)
        return as_stored({"settings": plan.identity(), "details": data | details})

    def description(self, has_changed_data: bool) -> dict[str, Any]:
        """Callbacks may change the very objects that a notebook passes again, so it has them as they are now, too."""
        changed = [dataset for dataset in self._plan.datasets if has_changed_data]
        now = self._describe({key: value for dataset in changed for key, value in contents(dataset).items()})
        new_details = {key: value for key, value in now["details"].items() if value != self._start["details"].get(key)}
        unknown: dict[str, Any] = {
            key: {} for key in self._shards if has_changed_data
        }  # other ranks hold them, so any will do
        return self._start | {"settings_now": now["settings"], "details_now": new_details | unknown}

    def require(self, description: dict[str, Any], tensors: Tensors) -> None:
        """Raise unless the checkpoint is of this run."""
        details = identity.comparable_details(self._start["details"], self._model, tensors)
        try:
            at_start = description.get("details", {})
            found = self._differences(description["settings"], at_start, details)
            if found and not self._differences(
                description["settings_now"], at_start | description.get("details_now", {}), details
            ):
                found = []
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FormatError(f"the checkpoint in {self._path} is incomplete: its settings give {error!r}") from None
        if found:
            raise self._refusal(f"belongs to another run: {'; '.join(found[:6])}")
        settings = {key: value for key, value in description["settings"].items() if not key.startswith("values of ")}
        self._start = {"settings": settings, "details": at_start or self._start["details"]}

    def _differences(self, settings: dict[str, Any], details: dict[str, Any], details_now: dict[str, Any]) -> list[str]:
        stored = {key: value for key, value in settings.items() if not key.startswith("values of ")}
        now = identity.without_new_defaults(self._start["settings"], stored, self._plan.optimizer)
        shared = [key for key in details_now if key in details]
        stored |= {key: details[key] for key in shared}
        now |= {key: details_now[key] for key in shared}
        found = differences(stored, now, "in the checkpoint", "now")
        return found + [
            each for dataset in self._plan.datasets for each in version_1.data_differences(settings, dataset)
        ]

    def require_work_within_limits(self, tally: Tally, step: int, epoch: int, position: Any) -> None:
        """Raise if the checkpoint is past this call's end, or if the call was meant to train further and cannot."""
        plan, steps, epochs = self._plan, step - tally.first_step, epoch - tally.first_epoch
        begun, is_finished = (
            epochs + bool(position),
            tally.is_stopped or plan.max_steps == steps or plan.epochs == epochs,
        )
        if plan.epochs is not None and begun > plan.epochs:
            raise self._refusal(f"is of a longer run: it has reached epoch {begun}, but epochs is {plan.epochs} now")
        if plan.max_steps is not None and steps > plan.max_steps:
            raise self._refusal(
                f"is of a longer run: it has taken {steps} steps, but max_steps is {plan.max_steps} now"
            )
        started_from = vars(self._model).get("_finished_runs", {}).get(str(self._path.resolve()))
        if is_finished and started_from not in (None, self._starting_weights):
            raise MismatchError(
                f"this model has already finished the run in the checkpoint folder {self._path}, so this call would "
                "train nothing. Give each call of fit its own folder, or raise epochs or max_steps: with one folder "
                "they count from the run's first call"
            )

    def note_finished(self) -> None:
        """A later call that starts from the same weights repeats this one. Any other means to go on from it."""
        earlier = vars(self._model).get("_finished_runs", {})
        vars(self._model)["_finished_runs"] = earlier | {str(self._path.resolve()): self._starting_weights}

    def _refusal(self, reason: str) -> MismatchError:
        return MismatchError(
            f"the checkpoint in {self._path} {reason}. "
            "Nothing was changed. To start afresh, delete that folder or give another. To go on from its weights "
            f"with the new settings, call dn.load({str(self._path)!r}, model) and train with another folder"
        )
