"""The training loop."""

import math
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ..costs.metrics import AnyMetric
from ..data.dataset import Dataset
from ..data.feed import Feed, Part
from ..data.transform import Transform, transformed
from ..distributed.communicator import on_every_rank
from ..distributed.strategies.strategy import LOSS, SAVE, STOP, WEIGHT
from . import profile
from .checkpoints import Checkpoints
from .evaluation import score
from .hooks import Hooks
from .interrupts import EXIT_STATUS, Interrupts
from .progress import Progress
from .replica import Replica
from .state import State, Tally


@dataclass
class Plan:
    """What `fit` was asked to do, once checked."""

    dataset: Dataset
    validation: Dataset | None
    metrics: dict[str, AnyMetric]
    batch_size: int
    epochs: int | None
    max_steps: int | None
    validate_every: int | None
    seed: int
    shuffle: bool
    transform: Transform | None

    @property
    def order(self) -> list[Any]:
        """What decides the batches, so that an unfinished epoch can go on only where it is the same."""
        return [self.dataset.shard_sizes, self.batch_size, self.seed, self.shuffle]


class Loop:
    def __init__(
        self,
        plan: Plan,
        replica: Replica,
        feed: Feed,
        hooks: Hooks,
        state: State,
        tally: Tally,
        checkpoints: Checkpoints | None,
        interrupts: Interrupts | None,
        shows_progress: bool,
    ) -> None:
        self._plan, self._replica, self._feed, self._hooks = plan, replica, feed, hooks
        self._state, self._tally, self._checkpoints, self._interrupts = state, tally, checkpoints, interrupts
        self._optimizer, self._communicator = replica.optimizer, replica.communicator
        position = self._optimizer.position
        self._place = position["rows"] if position and position["order"] == plan.order else 0
        if self._place == 0:
            tally.epoch_loss = tally.epoch_weight = 0.0
        self._last_step = math.inf if plan.max_steps is None else tally.first_step + plan.max_steps
        self._last_epoch = math.inf if plan.epochs is None else tally.first_epoch + plan.epochs
        self._steps = self._rows = 0
        self._must_save = self._must_stop = False
        shown_epoch = None if plan.epochs is None else int(self._last_epoch)
        self.progress = Progress(
            shows_progress and self._communicator.rank == 0, self._steps_left(), plan.batch_size, shown_epoch
        )

    def run(self) -> None:
        optimizer, every = self._optimizer, self._plan.validate_every
        self._hooks.run("on_start")
        self._replica.profile.mark = perf_counter()
        while not self._is_finished():
            self._state.epoch = optimizer.epoch + 1
            for parts in self._feed.batches(optimizer.epoch, self._place):
                self._step(parts)
                if self._place == 0 or (every and optimizer.step % every == 0):
                    self._review(ends_epoch=self._place == 0)
                if self._is_finished():
                    break
                if self._must_save or self._must_stop:
                    self._save_and_perhaps_exit()
        # A later call with a higher `max_steps` must find the run as if it had not been cut short.
        if self._checkpoints and self._checkpoints.saved_step != optimizer.step:
            self._replica.synchronize()
            self._save(self._checkpoints)
        if self._place and self._tally.epoch_weight and not self._tally.is_stopped:
            self._review(ends_epoch=True)
        self._hooks.run("on_end")

    def _is_finished(self) -> bool:
        optimizer = self._optimizer
        return self._tally.is_stopped or optimizer.step >= self._last_step or optimizer.epoch >= self._last_epoch

    def _steps_left(self) -> int | None:
        rows, size = self._plan.dataset.rows, self._plan.batch_size
        by_epochs = (self._last_epoch - self._optimizer.epoch) * -(-rows // size) - self._place // size
        left = min(by_epochs, self._last_step - self._optimizer.step)
        return None if left == math.inf else max(0, int(left))

    def _step(self, parts: list[Part]) -> None:
        plan, optimizer, tally, now = self._plan, self._optimizer, self._tally, self._replica.profile.mark
        self._communicator.begin("fit", optimizer.step + 1)
        if plan.transform:
            parts = [transformed(part, plan.dataset, plan.transform, plan.seed, optimizer.step) for part in parts]
        save = stop = False
        if self._checkpoints and self._interrupts:
            save, stop = self._checkpoints.is_due(now), self._interrupts.is_due(now, self._checkpoints.save_seconds)
        rows = min(plan.batch_size, plan.dataset.rows - self._place)
        totals = self._replica.advance(plan.dataset, parts, rows, save, stop)

        self._must_save, self._must_stop = totals[SAVE] > 0, totals[STOP] > 0
        tally.epoch_loss += totals[LOSS]
        tally.epoch_weight += totals[WEIGHT]
        self._steps, self._rows, self._place = (
            self._steps + 1,
            self._rows + rows,
            (self._place + rows) % plan.dataset.rows,
        )
        optimizer.epoch += self._place == 0
        if now > self.progress.next_update:
            self.progress.update(self._state.epoch, self._steps, self._rows, self._mean_loss())

    def _mean_loss(self) -> float:
        return self._tally.epoch_loss / self._tally.epoch_weight if self._tally.epoch_weight else 0.0

    def _review(self, ends_epoch: bool) -> None:
        """Validate, add to the history, and let the callbacks decide."""
        state, tally, replica = self._state, self._tally, self._replica
        self._communicator.begin(f"the validation after step {state.step} of fit")
        replica.synchronize()
        is_new = tally.reviewed_step != state.step
        if is_new:
            tally.reviewed_step = state.step
            state.metrics = {"loss": self._mean_loss(), "learning_rate": float(self._optimizer.learning_rate)}
            if self._plan.validation:
                replica.store()
                scores = score(replica.cost, self._plan.validation, self._plan.metrics, self._communicator)
                state.metrics |= {f"val_{name}": value for name, value in scores.items()}
            state.history.validations.append({"epoch": state.epoch, "step": state.step, **state.metrics})
            self.progress.reviewed(state.epoch, self._steps, self._rows, state.metrics)
        if ends_epoch:
            self._end_epoch()
        if is_new and self._hooks.run("on_validation"):
            tally.is_stopped = True
            if not ends_epoch:
                self._end_epoch()
        replica.profile.note(profile.VALIDATION, perf_counter())

    def _end_epoch(self) -> None:
        replica, now = self._replica, perf_counter()
        replica.profile.note(profile.VALIDATION, now)
        is_cheap_to_save = bool(self._checkpoints and self._checkpoints.is_due(now, at_epoch_end=True))
        reports = self._communicator.all_gather((replica.profile.take(), replica.checksum(), is_cheap_to_save))
        seconds, checksums, votes = zip(*reports, strict=True)
        if len(set(checksums)) > 1:
            replica.repair()
        self._must_save |= votes[0]
        self._state.history.record(self._state.metrics, profile.combine(list(seconds)))
        self._tally.epoch_loss = self._tally.epoch_weight = 0.0

    def note_position(self) -> None:
        self._optimizer.position = {"order": self._plan.order, "rows": self._place} if self._place else None

    def _save(self, checkpoints: Checkpoints) -> None:
        self._communicator.begin(f"the checkpoint after step {self._state.step} of fit")
        self.note_position()
        checkpoints.save(self._replica, self._state, self._tally)
        self._replica.profile.mark = perf_counter()

    def _save_and_perhaps_exit(self) -> None:
        if not (self._checkpoints and self._interrupts):
            return
        if self._must_stop:
            self._replica.synchronize()
        if self._replica.strategy.is_in_sync():
            self._save(self._checkpoints)
        if self._must_stop:
            self.progress.close()
            error = self._interrupts.exception()
            ending = f"exiting with status {EXIT_STATUS}" if isinstance(error, SystemExit) else "interrupted"
            self.progress.say(
                f"distnet: saved step {self._state.step} to {self._checkpoints.path}; {ending}. Run again to resume"
            )
            raise on_every_rank(error)
