"""This rank's copy of a model in training: flat buffers, recorded passes, and one step over them."""

import math
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from ...core.flat import Layout
from ...core.snapshot import Snapshot
from ...core.tracing import is_eager
from ...core.tree import walk
from ...costs.cost import Cost
from ...data.parts import Turns
from ...data.sets import DataSets
from ...distributed import strategies
from ...distributed.communicator import Communicator, on_every_rank
from ...distributed.strategies.strategy import LOSS, SQUARES
from ...kernels.runtime import processor
from ...optimizers.lbfgs import LBFGS
from ...optimizers.optimizer import Optimizer
from ...optimizers.updater import Updater, needs_whole_parameters, runs_users_code
from ..reports.profile import BACKWARD, COMMUNICATION, UPDATE, Profile
from . import spare
from .averaging import Averaging
from .buffers import Buffers
from .copies import checksum_of, copy_from_first_rank
from .passes import Passes
from .refusal import find_cause, refused_step
from .search import Search
from .settings import StepSettings
from .shares import Shares, regularizers_by_name


class Replica:
    """Every method but `advance` and `store` belongs inside an operation that all ranks are in.

    With `defers_model`, and no Python that could look at the model, steps work on the flat weights
    alone and the model's arrays catch up at `store`. `densities` are those of the inputs, the same on every rank.
    """

    def __init__(
        self,
        cost: Cost,
        optimizer: Optimizer,
        communicator: Communicator,
        settings: StepSettings,
        defers_model: bool,
        densities: tuple[float, ...] = (),
    ) -> None:
        self._densities = densities
        self.cost, self.optimizer, self.communicator, self._settings = cost, optimizer, communicator, settings
        self.profile, self._may_defer, self._is_ahead_of_model = Profile(), defers_model, False
        self._bfloat16, self.averaging = False, Averaging(self)
        if settings.precision == "bfloat16":
            self._bfloat16 = all(communicator.all_gather(processor.HAS_BFLOAT16))
            if not self._bfloat16 and communicator.rank == 0:
                print("distnet: this processor has no bfloat16 products, so training is in float32", file=sys.stderr)
        copy_from_first_rank(cost.trainable, communicator)
        self._build()

    def _build(self) -> None:
        layout, settings = Layout(self.cost.trainable), self._settings
        whole = needs_whole_parameters(self.optimizer, self._regularizers())
        name = "allreduce" if isinstance(self.optimizer, LBFGS) else settings.strategy  # it needs the whole gradient
        options = strategies.Options(name, settings.compression, settings.sync_every, whole)
        self._form = self._form_of(layout)
        self._buffers_form = self._form[:2], options, self._bfloat16
        self.passes = spare.take(self.cost, self._buffers_form, self.communicator) or Passes(
            strategies.choose(self.communicator, layout, options), self._bfloat16
        )
        self.passes.begin_run(self.cost, self.profile, settings.seed, self._densities)
        self.strategy = self.passes.strategy
        self.strategy.layout = layout
        self.shares = Shares(self.cost, self.optimizer, self.strategy, self)
        self._largest_squares = float(np.finfo(layout.dtype).max)
        self._follow(layout)
        self.load()
        self.is_open = True

    def _form_of(self, layout: Layout) -> Any:
        slots = [(slot.name, slot.array.shape) for slot in layout.slots]
        whole = needs_whole_parameters(self.optimizer, self._regularizers())
        return (slots, whole), layout.dtype, self.optimizer.form

    def _regularizers(self) -> list[Any]:
        return [each for listed in regularizers_by_name(self.cost).values() for each in listed]

    def _follow(self, layout: Layout) -> None:
        model, regularizers = self.cost.trainable, self._regularizers()
        self.strategy.layout, self._weights = layout, layout.views(self.strategy.weights)
        self._updaters: dict[Any, Updater] = {}
        self.shares.follow_layout()
        self.buffers = Buffers(model)
        self._search = Search(self, self.optimizer) if isinstance(self.optimizer, LBFGS) else None
        self._updates_in_python = not self._search and runs_users_code(self.optimizer, regularizers)
        functions = [function for _, function in walk(model)]
        is_opaque = any(getattr(each, "is_opaque", False) for each in functions)
        is_watched = is_opaque or any(loss.brings_gradient for loss in self.cost.losses) or is_eager()
        is_watched |= self._updates_in_python or layout.has_own_updates or not layout.is_plain
        self._defers = self._may_defer and not is_watched
        self.passes.read_weights_from(self._weights if self._defers else {})
        self._snapshot = Snapshot([*functions, self.cost, *self.cost.all_regularizers])

    def _updater(self) -> Updater:
        """One for each set of gradients that arrive as factors, since those lie elsewhere."""
        strategy = self.strategy
        key = strategy.factors and strategy.factors.names
        if key not in self._updaters:
            self._updaters[key] = Updater(
                self.optimizer, self.shares.pieces(), strategy.layout.dtype, strategy.sum_over_owners
            )
        return self._updaters[key]

    def refresh(self) -> None:
        """Follow whatever the user's code has changed since the last step."""
        self.look_again()
        if self._snapshot.holds() and self._form[2] == self.optimizer.form:
            return
        if self._form == self._form_of(layout := Layout(self.cost.trainable)):
            return self._follow(layout)
        self._rebuild()

    def look_again(self) -> None:
        """The next step sees anew what the traced code reads from outside."""
        self.passes.look_again()
        for updater in self._updaters.values():
            updater.look_again()
        if self._search:
            self._search.penalties.look_again()

    def follow_changes(self) -> None:
        """After a callback changed anything but the values in the model's arrays, which must be up to date."""
        with self.communicator.failing_together():
            self._settings.checked(self.cost, self.optimizer)
            self.optimizer.check_settings(self.cost.trainable)
            form = self._form_of(layout := Layout(self.cost.trainable))
        self.passes.runner.notes.clear()
        if form != self._form:
            return self._rebuild()
        if self.optimizer._split_by is None:  # the state is in the optimizer, where it may have been replaced
            self.shares = Shares(self.cost, self.optimizer, self.strategy, self)
        self._follow(layout)
        self.load()

    def advance(
        self,
        data: DataSets,
        turns: Turns,
        batch_rows: int,
        vote: Callable[[np.ndarray], None] | None = None,
        verify: Callable[[list[float]], None] | None = None,
    ) -> list[float]:
        """One step on a batch, or an error and no change.

        Returns the sum of all ranks' status. `vote` may write to this rank's, and `verify` may refuse the sum.
        """
        if not self.strategy.layout.slots:
            why = "all of the model's parameters are frozen; call model.unfreeze(), or give it a new layer"
            why = why if self.cost.trainable.parameters else "the model has no parameters, frozen or otherwise"
            raise on_every_rank(ValueError(f"there is nothing to train: {why}"))
        step = self.optimizer.step
        self.buffers.keep()
        try:
            return (self._searching_step if self._search else self._step)(data, turns, batch_rows, vote, verify)
        except BaseException:
            if self.optimizer.step == step:
                self.buffers.restore()
            raise

    def _step(self, data: DataSets, turns: Turns, batch_rows: int, vote: Any, verify: Any) -> list[float]:
        strategy, optimizer, profile = self.strategy, self.optimizer, self.profile
        strategy.status.fill(0)
        self.passes.run(data, turns, batch_rows, optimizer.step)
        if vote:
            vote(strategy.status)

        strategy.waiting = 0.0
        totals = strategy.exchange()
        now, factors = perf_counter(), strategy.factors
        profile.note(COMMUNICATION, now - factors.seconds if factors else now, strategy.waiting)
        if factors:
            profile.note(BACKWARD, now)
        if verify:
            verify(totals)
        self._require_finite(data, turns, batch_rows, totals)

        strategy.waiting = 0.0
        if not self._defers:
            self.shares.load_weights()
        if weight := strategy.gradient_weight(totals):
            self._updater().attempt(batch_rows / weight)
        if self._updates_in_python:
            self._accept_update(was_made=bool(weight))
        self._is_ahead_of_model = True
        optimizer.step += 1
        strategy.publish()
        self.note_new_weights()
        profile.note(UPDATE, perf_counter(), strategy.waiting)
        return totals

    def _searching_step(self, data: DataSets, turns: Turns, batch_rows: int, vote: Any, verify: Any) -> list[float]:
        assert self._search
        if not self._defers:
            self.shares.load_weights()
        run = partial(self.passes.run, data, turns, batch_rows, self.optimizer.step)
        totals = self._search.start(run, batch_rows, vote, verify)
        self._require_finite(data, turns, batch_rows, totals)
        self._search.descend()
        self.optimizer.step += 1
        self.profile.note(UPDATE, perf_counter())
        return totals

    def _require_finite(self, data: DataSets, turns: Turns, batch_rows: int, totals: list[float]) -> None:
        if not (math.isfinite(totals[LOSS]) and totals[SQUARES] < self._largest_squares):
            self.store()
            cause = find_cause(self.cost, self.passes, data, turns, batch_rows, totals[LOSS])
            raise refused_step(self.optimizer.step, cause)

    def note_new_weights(self) -> None:
        """The flat weights have changed."""
        self._is_ahead_of_model = True
        if not self._defers:
            self.store()

    def _accept_update(self, was_made: bool) -> None:
        """If users' code failed on any rank, every rank takes its part of the update back."""
        try:
            self.communicator.together(self._updater().raise_failure)
        except Exception:
            if was_made:
                self._updater().undo()
            self.communicator.sync()  # shared weights are whole again
            raise

    def store(self) -> None:
        """Bring the model's own arrays up to date."""
        if self._is_ahead_of_model:
            self._is_ahead_of_model = False
            self.strategy.layout.store(self._weights)

    def load(self) -> None:
        """Take the weights from the model, which must be the same on every rank."""
        self.communicator.sync()  # no rank is still reading shared weights
        self.shares.load_weights()
        self.communicator.sync()
        self.strategy.weights_changed()

    def synchronize(self) -> None:
        if not self.strategy.is_in_sync():
            self.strategy.synchronize()
            self._is_ahead_of_model = True

    def checksum(self) -> int:
        """Equal on ranks whose replicas are bit-identical."""
        if self.communicator.size == 1:
            return 0
        arrays = [*self.cost.trainable.buffers.values()]
        if not self._defers:
            arrays += self.cost.trainable.parameters.values()
        elif not self.strategy.keeps_weights_identical:
            arrays.append(self.strategy.weights)
        return checksum_of(arrays)

    def repair(self) -> None:
        """Put every replica right from rank 0's, as ranks on processors that round differently need."""
        self.store()
        copy_from_first_rank(self.cost.trainable, self.communicator)
        self.load()

    def close(self) -> None:
        """Leave the result in the model, and the whole state in the optimizer, on every rank."""
        self.averaging.show()
        self._release()
        self.optimizer.state = self.averaging.with_trained(self.optimizer.state)

    def _rebuild(self) -> None:
        self._release()
        self._build()

    def _release(self) -> None:
        self.synchronize()
        self.store()
        spare.keep(self.cost, self._buffers_form, self.passes)  # or make room for the whole state
        self.shares.give_back()
        self.strategy.close()
        self.is_open = False
