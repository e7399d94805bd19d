"""Save a run's whole state, and take it up again on any number of ranks. Only rank 0 touches the files."""

import math
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

import numpy as np

from ...core.errors import FormatError, MismatchError
from ...distributed.communicator import Communicator
from ...distributed.strategies.strategy import SAVE, STOP
from ...formats.container import Tensors
from ...formats.folder import CheckpointFolder
from ...formats.model_file import RUN_PREFIX, arrays_of, model_content, model_tensors, set_arrays, set_input_names
from ..changes import Record, apply_version_1_changes
from ..plan import Plan
from ..replica.replica import Replica
from ..state import State, Tally, from_json, to_json
from . import packed_history
from .interrupts import Interrupts
from .same_run import SameRun

_GROUPS = ("optimizer", "whole optimizer", "snapshots", "changes", "loss")  # of the arrays beside the model's
_DEFAULT_SECONDS = 300
_TIMED_SHARE, _EPOCH_END_SHARE = 0.01, 0.005  # of a run, that saves which nobody asked for may take
_GUESSED_BYTES_A_SECOND = 2e8  # until a save has been timed


class Checkpoints:
    def __init__(
        self,
        path: str | os.PathLike[str],
        every: float | None,
        interrupts: Interrupts,
        plan: Plan,
        changes: Record,
        communicator: Communicator,
    ) -> None:
        self._folder, self._every, self._communicator = CheckpointFolder(path), every, communicator
        self.path, self.interrupts, self._plan, self.changes = self._folder.path, interrupts, plan, changes
        self._same_run = SameRun(plan, self.path, communicator)
        self._saved: tuple[int, int] | None = None  # the step and the last validated step in the newest file
        weight_bytes = sum(array.nbytes for array in plan.cost.trainable.parameters.values())
        self._schedule_next_save(weight_bytes * (1 + len(plan.optimizer.kept_names)) / _GUESSED_BYTES_A_SECOND)

    def _schedule_next_save(self, save_seconds: float) -> None:
        interval = max(_DEFAULT_SECONDS, save_seconds / _TIMED_SHARE) if self._every is None else self._every
        now = perf_counter() if self._communicator.rank == 0 else math.inf  # one clock decides
        self._save_seconds = save_seconds
        self._due_at, self._due_at_epoch_end = now + interval, now + min(interval, save_seconds / _EPOCH_END_SHARE)

    def vote(self, status: np.ndarray, ends_epoch: bool) -> None:
        """Add this rank's wish to save or to stop to the numbers that travel with the gradient."""
        now = perf_counter()
        if now >= (self._due_at_epoch_end if ends_epoch else self._due_at):
            status[SAVE] = 1
        if self.interrupts.is_due(now, self._save_seconds):
            status[STOP] = 1

    def save(self, replica: Replica, state: State, tally: Tally) -> None:
        """Does nothing if the newest file already holds this point of the run."""
        if self._saved == (state.step, tally.reviewed_step):
            return
        start = perf_counter()
        self._communicator.begin(f"the checkpoint after step {state.step} of fit")
        replica.synchronize()
        replica.store()
        terms = self._communicator.all_gather(tally.epoch_terms) if tally.epoch_terms else []
        with replica.averaging.shown():
            optimizer_state = replica.averaging.with_trained(replica.shares.whole_state())
            self._communicator.on_first_rank(
                lambda: self._write(state, replace(tally, epoch_terms={}), terms, optimizer_state)
            )
        self._saved = state.step, tally.reviewed_step
        self._schedule_next_save(perf_counter() - start)

    def _write(self, state: State, tally: Tally, terms: list[dict[str, float]], optimizer_state: Any) -> None:
        model_description, tensors = model_content(self._plan.cost.parametrized)
        of_loss = {name: array for name, array in arrays_of(state.trainable).items() if name not in tensors}
        changes, changed_arrays = self.changes.saved()
        counts, of_all_parameters = state.optimizer.saved()
        groups = {
            "optimizer": optimizer_state,
            "whole optimizer": {"arrays": of_all_parameters},
            "snapshots": state.snapshots,
            "changes": {"arrays": changed_arrays},
            "loss": {"arrays": of_loss},
        }
        index = [(group, outer, inner) for group, table in groups.items() for outer in table for inner in table[outer]]
        tensors |= {
            f"{RUN_PREFIX}{group}/{outer}/{inner}": groups[group][outer][inner] for group, outer, inner in index
        }
        run = {
            "tally": asdict(tally),
            "terms": terms,
            "arrays": index,
            "changes": changes,
            "memory": state.memory,
            "metrics": state.metrics,
            "epoch": state.epoch,
            "optimizer": counts,
            "history": packed_history.pack(state.history, tensors),
        }
        self._folder.write(
            {
                "kind": "checkpoint",
                **model_description,
                **self._same_run.description(self.changes.has_changed_data),
                "run": to_json(run),
            },
            tensors,
        )

    def _read(self) -> Any:
        self._folder.claim()
        if (content := self._folder.newest()) is None:
            return None
        description, tensors = content
        self._same_run.require(description, tensors)
        with self._reading():
            run = from_json(description["run"])
            counts = [run["optimizer"][name] for name in ("step", "epoch", "position")]
            self._check_counts(*counts)
            self._same_run.require_work_within_limits(Tally(**run["tally"]), *counts)
        return description, tensors

    def restore(self, state: State) -> Tally | None:
        """Put the newest checkpoint into the model, the optimizer and `state`, if there is one."""
        content = self._communicator.on_first_rank(self._read)
        return content and self._communicator.together(lambda: self._apply(state, *content))

    def _apply(self, state: State, description: dict[str, Any], tensors: Tensors) -> Tally:
        optimizer = state.optimizer
        groups: dict[str, dict[str, Tensors]] = {name: {} for name in _GROUPS}
        with self._reading():
            run = from_json(description["run"])
            for group, outer, inner in run["arrays"]:
                groups[group].setdefault(outer, {})[inner] = tensors[f"{RUN_PREFIX}{group}/{outer}/{inner}"]
            position = run["optimizer"]["position"]
            if position and position["order"][:4] == self._plan.order[:4]:
                position["order"] = self._plan.order  # the data was compared, and may differ in its rounding
            weights = model_tensors(tensors) | groups["loss"].get("arrays", {})
            for name, arrays in groups["optimizer"].items():
                if any(array.shape != weights[name].shape for array in arrays.values()):
                    raise ValueError(f"the optimizer's state does not have the shape of {name!r}")
            tally = Tally(**run["tally"])
            tally.epoch_terms = self._own_terms(run.get("terms", []))
            seen = packed_history.unpack(run["history"], tensors), run["memory"], run["metrics"], run["epoch"]

        apply_version_1_changes(self._plan.cost, optimizer, tally.changes)
        self.changes.restore(run.get("changes"), groups["changes"].get("arrays", {}))  # a new layer may be among them
        set_arrays(state.trainable, weights)
        set_input_names(self._plan.cost.parametrized, description)
        with self._reading():
            optimizer.restore(run["optimizer"], groups["whole optimizer"].get("arrays", {}))
        optimizer.state.clear()
        optimizer.state.update(groups["optimizer"])
        state.history, state.memory, state.metrics, state.epoch = seen
        state.snapshots, state.resumed = groups["snapshots"] if self._communicator.rank == 0 else {}, True
        self._saved = optimizer.step, tally.reviewed_step
        return tally

    def _own_terms(self, by_rank: list[dict[str, float]]) -> dict[str, float]:
        """The sums of the ranks that saved are dealt to those that resume."""
        own = by_rank[self._communicator.rank :: self._communicator.size]
        return {name: float(sum(terms[name] for terms in own)) for terms in by_rank[:1] for name in terms}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MismatchError:
            raise
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise FormatError(f"the checkpoint in {self.path} is incomplete: {error!r}") from None

    def _check_counts(self, step: int, epoch: int, position: Any) -> None:
        place = position["rows"] if position else 0
        limits = (step, 1 << 62), (epoch, 1 << 62), (place, self._plan.epoch_rows)
        if not all(0 <= operator.index(count) < limit for count, limit in limits) or (
            position and "order" not in position
        ):
            raise ValueError(f"step {step}, epoch {epoch} and row {place} are no position in this run")

    def note_finished(self) -> None:
        self._same_run.note_finished()

    def close(self) -> None:
        self._folder.release()
