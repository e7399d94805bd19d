"""The training loop."""

import math
import os
from time import perf_counter
from typing import Any, NoReturn, Self

import numpy as np

from ..data.feeds import Feeds
from ..data.order import Order
from ..data.parts import Turns
from ..data.transform import transformed
from ..distributed.communicator import Communicator, is_on_every_rank, on_every_rank
from ..distributed.strategies.strategy import LOSS, SAVE, STOP, WEIGHT
from ..optimizers.lbfgs import LBFGS
from .callbacks import HookFunctions
from .hooks import Hooks, Outcome
from .plan import Plan
from .replica.replica import Replica
from .reports.progress import Progress
from .reports.timeline import write_timeline
from .resuming.checkpoints import Checkpoints
from .resuming.ctrl_c import CtrlC
from .resuming.interrupts import EXIT_STATUS
from .review import Review
from .state import State, Tally


class Loop:
    """Leaving it, in whatever way, leaves the last weights in the model."""

    def run(self) -> None:
        optimizer, tally, checkpoints = self._optimizer, self._tally, self._checkpoints
        every = self._plan.validate_every
        self._start()
        while not self._is_finished():
            self._state.epoch = optimizer.epoch + 1
            for turns in self._feed.batches(optimizer.epoch, self._place):
                self._ctrl_c.is_in_step = True
                totals = self._step(turns)
                self._ctrl_c.is_in_step = False
                tally.owes_review = self._place == 0 or (every is not None and optimizer.step % every == 0)
                if self._has_step_hook:
                    self._after_step(totals)
                if totals[STOP]:
                    self._save_and_exit(checkpoints) if checkpoints else self._ctrl_c.end_run()
                if tally.owes_review:
                    self._review(ends_epoch=self._place == 0)
                if checkpoints and totals[SAVE] and self._replica.strategy.is_in_sync():
                    self._save(checkpoints)
                if tally.is_stopped or optimizer.step >= self._last_step:
                    break
        # Saved first, so that a later call with a higher `max_steps` finds the run as if it had never ended.
        if checkpoints:
            self._save(checkpoints)
        if self._place and tally.epoch_weight and not tally.is_stopped:
            self._review(ends_epoch=True)
        self._feed.wait()
        self._replica.averaging.show()
        self._hooks.run("on_end")

    def __init__(
        self,
        plan: Plan,
        communicator: Communicator,
        state: State,
        tally: Tally,
        hooks: HookFunctions,
        checkpoints: Checkpoints | None,
        shows_progress: bool,
        timeline: str | os.PathLike[str] | None,
    ) -> None:
        self._plan, self._communicator, self._state, self._tally = plan, communicator, state, tally
        self._optimizer, self._checkpoints, self._timeline = plan.optimizer, checkpoints, timeline
        self._last_step = math.inf if plan.max_steps is None else tally.first_step + plan.max_steps
        self._last_epoch = math.inf if plan.epochs is None else tally.first_epoch + plan.epochs
        self._epoch_rows, self._batch_size = plan.epoch_rows, plan.batch_sizes[plan.lead]
        self._place = self._starting_place()  # rows done in this epoch
        self._steps = self._rows = 0  # in this call of `fit`

        settings, is_plain = plan.settings, plan.transform is None

        def shuffles(rows: int, batch_size: int) -> bool:
            """On one unchanging batch, a step of L-BFGS starts from the last pass of the step before."""
            return plan.shuffle and not (isinstance(plan.optimizer, LBFGS) and batch_size >= rows)

        streams = [() if number == plan.lead else (name,) for number, name in enumerate(plan.data.names or [""])]
        orders = [
            Order(
                dataset, size, settings.seed, shuffles(dataset.rows, size), communicator.rank, communicator.size, stream
            )
            for dataset, size, stream in zip(plan.data.sets, plan.batch_sizes, streams, strict=True)
        ]
        gathers = [transform is None for transform in plan.transforms]
        self._feed = Feeds(plan.data, orders, plan.lead, communicator.size, settings.micro_batch_size, gathers)
        self._ctrl_c = CtrlC(communicator)
        self._replica = Replica(
            plan.cost, plan.optimizer, communicator, settings, is_plain, communicator.share(plan.densities)
        )
        if state.resumed:
            self._replica.follow_changes()
        self._replica.profile.events = None if timeline is None else []
        self._hooks = Hooks(hooks, plan, self._replica, state, checkpoints.changes if checkpoints else None)
        self._has_step_hook = self._hooks.has("on_step")
        self._reviewer = Review(plan, self._replica, self._hooks, state, tally)
        last_epoch = None if plan.epochs is None else int(self._last_epoch)
        self._progress = Progress(shows_progress and communicator.rank == 0, self._steps_left(), last_epoch)

    def _follow(self, outcome: Outcome) -> None:
        self._tally.is_stopped |= outcome.stops
        if outcome.changed_data:
            self._feed.refresh()

    def _starting_place(self) -> int:
        position = self._optimizer.position
        if position and position["order"] != self._plan.order:
            self._tally.start_epoch()
            return 0
        return position["rows"] if position else 0

    def _steps_left(self) -> int | None:
        rows, size = self._epoch_rows, self._batch_size
        by_epochs = (self._last_epoch - self._optimizer.epoch) * -(-rows // size) - self._place // size
        left = min(by_epochs, self._last_step - self._optimizer.step)
        return None if left == math.inf else max(0, int(left))

    def _is_finished(self) -> bool:
        optimizer = self._optimizer
        return self._tally.is_stopped or optimizer.step >= self._last_step or optimizer.epoch >= self._last_epoch

    def _start(self) -> None:
        if self._checkpoints and self._state.resumed:
            where = f"step {self._state.step} in {self._checkpoints.path}"
            if self._tally.is_stopped:
                self._progress.say(f"distnet: a callback ended this run at {where}; nothing is left to train")
            elif self._is_finished():
                self._progress.say(f"distnet: this run finished at {where}; raise epochs or max_steps to go on")
            else:
                self._progress.say(f"distnet: resuming from {where}")
        self._follow(self._hooks.run("on_start"))
        self._replica.profile.mark = perf_counter()
        if self._tally.owes_review:
            self._review(ends_epoch=self._place == 0)

    def _step(self, turns: Turns) -> list[float]:
        """Returns the sum of all ranks' status."""
        plan, optimizer, tally, replica = self._plan, self._optimizer, self._tally, self._replica
        self._communicator.begin("fit", optimizer.step + 1)
        if plan.transform:
            turns = self._transformed(turns)
        rows_left = self._epoch_rows - self._place
        rows = min(self._batch_size, rows_left)

        totals = replica.advance(plan.data, turns, rows, self._vote if self._checkpoints else self._ctrl_c.vote)

        tally.epoch_loss += totals[LOSS]
        tally.epoch_weight += totals[WEIGHT]
        for name, term in replica.passes.terms.items():
            tally.epoch_terms[name] = tally.epoch_terms.get(name, 0.0) + float(term)
        self._steps += 1
        self._rows += rows
        self._place += rows
        if rows == rows_left:
            self._place, optimizer.epoch = 0, optimizer.epoch + 1
        if replica.profile.mark > self._progress.next_update:
            self._progress.update(self._state.epoch, self._steps, self._rows, tally.mean_loss)
        return totals

    def _transformed(self, turns: Turns) -> Turns:
        plan, when = self._plan, (self._plan.settings.seed, self._optimizer.step)
        described = (zip(parts, plan.data.sets, plan.transforms, strict=True) for parts in turns)
        return [
            tuple([transformed(part, dataset, how, *when) if how else part for part, dataset, how in each])
            for each in described
        ]

    def _after_step(self, totals: list[float]) -> None:
        self._feed.wait()
        self._follow(self._reviewer.after_step(totals[LOSS] / totals[WEIGHT] if totals[WEIGHT] else 0.0))
        self._tally.owes_review |= self._tally.is_stopped

    def _vote(self, status: np.ndarray) -> None:
        if self._checkpoints:
            self._checkpoints.vote(status, ends_epoch=self._place + self._batch_size >= self._epoch_rows)

    def _review(self, ends_epoch: bool) -> None:
        state = self._state
        self._feed.wait()  # users' code may call a library that a source is reading with
        outcome = self._reviewer.run(
            ends_epoch, lambda: self._progress.reviewed(state.epoch, self._steps, self._rows, state.metrics)
        )
        self._follow(outcome)

    def _note_position(self) -> None:
        self._optimizer.position = {"order": self._plan.order, "rows": self._place} if self._place else None

    def _save(self, checkpoints: Checkpoints) -> None:
        self._note_position()
        checkpoints.save(self._replica, self._state, self._tally)
        self._replica.profile.mark = perf_counter()

    def _save_and_exit(self, checkpoints: Checkpoints) -> NoReturn:
        """A validation that is due may take long, so it waits for the resumed run."""
        self._save(checkpoints)
        error = checkpoints.interrupts.exception()
        ending = f"exiting with status {EXIT_STATUS}" if isinstance(error, SystemExit) else "interrupted"
        self._progress.close()
        self._progress.say(
            f"distnet: saved step {self._state.step} to {checkpoints.path}; {ending}. Run again to resume"
        )
        raise on_every_rank(error)

    def __enter__(self) -> Self:
        self._ctrl_c.install()
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        replica, communicator = self._replica, self._communicator
        self._progress.close()
        self._feed.close()
        self._note_position()
        replica.store()
        are_ranks_in_step = error is None or communicator.size == 1 or is_on_every_rank(error)
        try:
            if error is not None:
                self._after_error(error, are_ranks_in_step)
        finally:
            (replica if are_ranks_in_step else replica.strategy).close()
            self._ctrl_c.remove()
        if error is None:
            self._progress.summarize(self._state.history, communicator.size, replica.strategy.name)
            if self._timeline is not None:
                write_timeline(self._timeline, replica.profile, communicator)
            if self._ctrl_c.is_pending:  # it came too late to stop the run, but was meant for the script
                raise self._with_history(KeyboardInterrupt())

    def _with_history(self, error: BaseException) -> BaseException:
        vars(error)["history"] = self._state.history
        if isinstance(error, KeyboardInterrupt):
            error.add_note(
                "distnet: the history so far is this exception's .history (sys.last_exc.history at a prompt)"
            )
        return error

    def _after_error(self, error: BaseException, are_ranks_in_step: bool) -> None:
        self._with_history(error)
        if not are_ranks_in_step:
            return self._hooks.run_alone("on_error")
        self._replica.synchronize()
        self._replica.averaging.show()
        self._hooks.run("on_error")
