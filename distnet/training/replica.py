"""This rank's copy of a model in training: flat buffers, recorded passes, and one step over them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from ..core.arguments import choice, whole_number
from ..core.errors import NonFiniteError
from ..core.flat import Layout
from ..core.snapshot import Snapshot
from ..core.tracing import is_eager
from ..core.tree import walk
from ..costs.cost import Cost
from ..data.parts import Turns
from ..data.sets import DataSets
from ..distributed import strategies
from ..distributed.communicator import Communicator, on_every_rank
from ..distributed.strategies.strategy import LOSS, SQUARES
from ..formats.model_file import arrays_of
from ..kernels.runtime import processor
from ..optimizers.optimizer import Optimizer
from ..optimizers.updater import Updater, needs_whole_parameters, runs_users_code
from .checks import blame_rows, blame_values
from .passes import Passes
from .profile import BACKWARD, COMMUNICATION, UPDATE, Profile
from .shares import Shares, regularizers_by_name


@dataclass(frozen=True)
class StepSettings:
    """The settings that `fit` and `Trainer` share."""

    seed: int = 0
    micro_batch_size: int | None = None
    precision: str | None = None
    strategy: str = "auto"
    compression: str | None = None
    sync_every: int | None = None

    def checked(self, cost: Cost) -> StepSettings:
        choice("strategy", self.strategy, ("auto", "allreduce"))
        choice("compression", self.compression, (None, "bfloat16"))
        dtype = cost.parametrized.dtype.name
        choice(
            f"precision, for a {dtype} model,",
            self.precision,
            (None, dtype, "bfloat16")[: 3 if dtype == "float32" else 2],
        )
        counts: Any = {name: getattr(self, name) for name in ("micro_batch_size", "sync_every")}
        counts = {name: whole_number(name, value) for name, value in counts.items() if value is not None}
        precision = None if self.precision == dtype else self.precision
        return replace(self, seed=whole_number("seed", self.seed, least=0), precision=precision, **counts)


class Replica:
    """Every method but `advance` and `store` belongs inside an operation that all ranks are in.

    With `defers_model`, and no Python that could look at the model, steps work on the flat weights
    alone and the model's arrays catch up at `store`.
    """

    def __init__(
        self, cost: Cost, optimizer: Optimizer, communicator: Communicator, settings: StepSettings, defers_model: bool
    ) -> None:
        self.cost, self.optimizer, self.communicator, self._settings = cost, optimizer, communicator, settings
        self.profile, self._may_defer, self._is_ahead_of_model = Profile(), defers_model, False
        self._bfloat16 = False
        if settings.precision == "bfloat16":
            self._bfloat16 = all(communicator.all_gather(processor.HAS_BFLOAT16))
            if not self._bfloat16 and communicator.rank == 0:
                print("distnet: this processor has no bfloat16 products, so training is in float32", file=sys.stderr)
        self.copy_from_first_rank(list(arrays_of(cost.trainable)))
        self._build()

    def _build(self) -> None:
        layout, settings = Layout(self.cost.trainable), self._settings
        whole = needs_whole_parameters(self.optimizer, self._regularizers())
        options = strategies.Options(settings.strategy, settings.compression, settings.sync_every, whole)
        self.strategy = strategies.choose(self.communicator, layout, options)
        self.shares = Shares(self.cost, self.optimizer, self.strategy, self)
        self._form = self._form_of(layout)
        self._largest_squares = float(np.finfo(layout.dtype).max)
        self.passes = Passes(self.cost, self.strategy, self.profile, self._settings.seed, self._bfloat16)
        self._follow(layout)
        self.load()
        self.is_open = True

    def _form_of(self, layout: Layout) -> Any:
        slots = [(slot.name, slot.array.shape) for slot in layout.slots]
        whole = needs_whole_parameters(self.optimizer, self._regularizers())
        return (slots, whole), layout.dtype, self.optimizer.state_names, self.optimizer.clip_norm is None

    def _regularizers(self) -> list[Any]:
        return [each for listed in regularizers_by_name(self.cost).values() for each in listed]

    def _follow(self, layout: Layout) -> None:
        model, regularizers = self.cost.trainable, self._regularizers()
        self.strategy.layout, self._weights = layout, layout.views(self.strategy.weights)
        self._updaters: dict[Any, Updater] = {}
        self.shares.follow_layout()
        writable = ((name, array) for name, array in model.buffers.items() if array.flags.writeable)
        self._buffers = [(name, array, array.copy()) for name, array in writable]  # as they were before this step
        self._updates_in_python = runs_users_code(self.optimizer, regularizers)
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
        if self._snapshot.holds() and self._form[2:] == (self.optimizer.state_names, self.optimizer.clip_norm is None):
            return
        if self._form == self._form_of(layout := Layout(self.cost.trainable)):
            return self._follow(layout)
        self.close()
        self._build()

    def look_again(self) -> None:
        """The next step sees anew what the traced code reads from outside."""
        self.passes.look_again()
        for updater in self._updaters.values():
            updater.look_again()

    def follow_changes(self) -> None:
        """After a callback changed anything but the values in the model's arrays, which must be up to date."""
        with self.communicator.failing_together():
            self._settings.checked(self.cost)
            self.optimizer.check_settings(self.cost.trainable)
            form = self._form_of(layout := Layout(self.cost.trainable))
        self.passes.runner.notes.clear()
        if form != self._form:
            self.close()
            return self._build()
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
        for _, array, before in self._buffers:
            before[...] = array
        try:
            return self._step(data, turns, batch_rows, vote, verify)
        except BaseException:
            for name, _, before in self._buffers if self.optimizer.step == step else ():
                self.cost.trainable.buffers[name][...] = before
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
        if not (abs(totals[LOSS]) < np.inf and totals[SQUARES] < self._largest_squares):
            raise self._refusal(data, turns, batch_rows, totals)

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
        if not self._defers:
            self.store()
        profile.note(UPDATE, perf_counter(), strategy.waiting)
        return totals

    def _accept_update(self, was_made: bool) -> None:
        """If users' code failed on any rank, every rank takes its part of the update back."""
        try:
            self.communicator.together(self._updater().raise_failure)
        except Exception:
            if was_made:
                self._updater().undo()
            self.communicator.sync()  # shared weights are whole again
            raise

    def _refusal(self, data: DataSets, turns: Turns, batch_rows: int, totals: list[float]) -> Exception:
        blame = blame_values if data.names else blame_rows
        pairs = (pair for parts in turns for pair in zip(data.sets, parts, strict=True))
        own = next(filter(None, (blame(self.cost, *pair) for pair in pairs)), None)
        what = "gradient" if abs(totals[LOSS]) < np.inf else "loss"
        cause = f"the {what} is NaN, infinite or too large to square; lower the learning rate or scale the data"
        blames = [f"{each} (rank {rank})" for rank, each in enumerate(self.communicator.all_gather(own)) if each]
        self.store()
        # A function of the user's may leave NaN in the data out, and then the fault lies elsewhere.
        line = None if blames and self.cost.scores_outputs_apart else self.passes.explain(data, turns, batch_rows)
        cause = "; ".join(filter(None, (*blames[:1], line))) or cause
        return on_every_rank(
            NonFiniteError(f"step {self.optimizer.step + 1} was not taken: {cause}. The weights are those before it")
        )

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

    def copy_from_first_rank(self, names: list[str]) -> None:
        arrays = arrays_of(self.cost.trainable) if self.communicator.size > 1 else {}
        for array in (arrays[name] for name in names if name in arrays):
            received = np.require(array, requirements=("C", "W"))
            self.communicator.broadcast_in_place(received)
            if received is not array and array.flags.writeable:
                array[...] = received

    def checksum(self) -> int:
        """Equal on ranks whose replicas are bit-identical."""
        if self.communicator.size == 1:
            return 0
        arrays = [*self.cost.trainable.buffers.values()]
        if not self._defers:
            arrays += self.cost.trainable.parameters.values()
        elif not self.strategy.keeps_weights_identical:
            arrays.append(self.strategy.weights)
        words = (np.ascontiguousarray(array).view(f"u{min(8, array.itemsize)}") for array in arrays)
        return hash(tuple(int(each.sum(dtype=np.uint64)) for each in words))

    def repair(self) -> None:
        """Put every replica right from rank 0's, as ranks on processors that round differently need."""
        self.store()
        self.copy_from_first_rank(list(arrays_of(self.cost.trainable)))
        self.load()

    def close(self) -> None:
        """Leave the result in the model, and the whole state in the optimizer, on every rank."""
        self.synchronize()
        self.store()
        self.passes.forget()  # makes room for the whole state
        self.shares.give_back()
        self.strategy.close()
        self.is_open = False
