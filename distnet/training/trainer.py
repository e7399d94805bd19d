"""One data-parallel step at a time, for loops that you write yourself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from time import perf_counter
from typing import Any, Self

from ..core.arguments import instance, real_number
from ..core.errors import NonFiniteError
from ..costs.cost import Cost
from ..data.fingerprint import require_agreement
from ..data.parts import Turns, in_turns, own_part
from ..data.sets import DataSets
from ..distributed.communicator import Communicator, is_on_every_rank
from ..distributed.job import resolve
from ..distributed.strategies.strategy import LOSS, WEIGHT
from ..optimizers.optimizer import Optimizer
from .checks.batches import BatchCheck
from .checks.data import check_data, data_for, remember_names, require_rows
from .checks.identity import settings_of_ranks, shared_by_ranks
from .replica.replica import Replica
from .replica.settings import StepSettings

_STEPS_BETWEEN_COMPARISONS = 100


def take_over(optimizer: Optimizer, cost: Cost, communicator: Communicator) -> None:
    """Tie the optimizer to the model, first collecting state that these ranks' last trainer left split."""
    if (
        (holder := optimizer._split_by)
        and holder.communicator is communicator
        and holder.cost.estimator is cost.estimator
    ):
        holder.close()
    communicator.together(lambda: optimizer.attach(cost.trainable))


class Trainer:
    """Every rank calls `step` with the same global batch, or with its own rows in a `LocalShard`.

    The other settings are those of `fit`. The model is up to date after each step.
    """

    def __init__(
        self,
        cost: Cost,
        optimizer: Optimizer,
        *,
        comm: Any = None,
        seed: int = 0,
        micro_batch_size: int | None = None,
        precision: str | None = None,
        strategy: str = "auto",
        compression: str | None = None,
        sync_every: int | None = None,
        stall_timeout: float | None = None,
    ) -> None:
        self.cost = instance("cost", cost, Cost, "dn.Cost(model, dn.MSE())")
        self.optimizer = instance("optimizer", optimizer, Optimizer, "dn.Adam()")
        self._settings = StepSettings(seed, micro_batch_size, precision, strategy, compression, sync_every).checked(
            cost, optimizer
        )
        self._comm = comm
        self._timeout = None if stall_timeout is None else real_number("stall_timeout", stall_timeout, above=0)
        self._replica: Replica | None = None

    def step(self, x: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Update the model from one batch, and return that batch's mean loss before the update."""
        communicator, replica = resolve(self._comm, self._timeout), self._replica
        is_thorough = self.optimizer.step % _STEPS_BETWEEN_COMPARISONS == 0
        if replica is None or not replica.is_open or is_thorough:
            with communicator.operation("Trainer.step", self._timeout):
                replica = self._replica = self._compare_and_open(communicator, x, y, sample_weight)
        activity = communicator.activity
        usual_timeout, activity.timeout = activity.timeout, self._timeout or activity.timeout
        communicator.begin("Trainer.step", self.optimizer.step + 1)
        try:
            data = data_for(self.cost, x, y, sample_weight)
            data.join_shards(communicator)
            require_rows(self.cost, data)
            replica.refresh()
            replica.averaging.hide()
            replica.profile.mark, turns = perf_counter(), self._turns(data, communicator)
            rows = max([dataset.rows for dataset in data.sets])
            if communicator.size == 1 or all(dataset.is_local for dataset in data.sets):
                totals = replica.advance(data, turns, rows)
            else:
                check = self._batch_check
                check.look_at(data, self.optimizer.step, is_thorough)
                totals = replica.advance(data, turns, rows, check.vote, check.verify)
        except BaseException as error:
            communicator.note_failure(error)
            raise
        finally:
            activity.timeout = usual_timeout
        return totals[LOSS] / totals[WEIGHT] if totals[WEIGHT] else 0.0

    def _compare_and_open(self, communicator: Communicator, *given: Any) -> Replica:
        if self._replica and self._replica.is_open:
            if communicator.size > 1:
                self._compare_again(communicator, self._replica)
            return self._replica
        cost = self.cost
        data = communicator.together(lambda: data_for(cost, *given))
        data.join_shards(communicator, is_checked=True)
        if communicator.size > 1:
            described = communicator.together(lambda: data.fingerprint() | shared_by_ranks(cost, self.optimizer))
            require_agreement(communicator, described | self._describe_settings())
        communicator.together(lambda: require_rows(cost, data))
        communicator.together(lambda: check_data(cost, data, [dataset.rows for dataset in data.sets]))
        remember_names(cost.parametrized, data.sets[0])
        take_over(self.optimizer, self.cost, communicator)
        replica = Replica(self.cost, self.optimizer, communicator, self._settings, defers_model=False)
        self._batch_check = BatchCheck(communicator, replica.strategy.layout.size)
        return replica

    def _compare_again(self, communicator: Communicator, replica: Replica) -> None:
        require_agreement(communicator, self._describe_settings())
        if self._settings.sync_every is None and len(set(communicator.all_gather(replica.checksum()))) > 1:
            replica.repair()

    def _describe_settings(self) -> dict[str, Any]:
        settings = settings_of_ranks(self.cost) | self.optimizer.settings() | asdict(self._settings)
        return settings | {"optimizer's step": self.optimizer.step}

    def _turns(self, data: DataSets, communicator: Communicator) -> Turns:
        rank, size, batches = communicator.rank, communicator.size, []
        for dataset in data.sets:
            dataset.redraw(self._settings.seed, self.optimizer.step, rank * dataset.is_local)
            rows, micro = dataset.rows, self._settings.micro_batch_size or dataset.rows
            batches.append([own_part(dataset, at, min(micro, rows - at), rank, size) for at in range(0, rows, micro)])
        return in_turns(batches)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """On every rank: a block in which the model holds the optimizer's average of the weights."""
        if not (self._replica and self._replica.is_open):
            yield
            return
        with self._replica.communicator.operation("Trainer.averaged", self._timeout):
            self._replica.refresh()
        with self._replica.averaging.shown():
            yield

    def close(self) -> None:
        """On every rank: put the optimizer's whole state back, and leave any average of the weights in the model."""
        if self._replica and self._replica.is_open:
            with self._replica.communicator.operation("Trainer.close", self._timeout):
                self._replica.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        if error is None or isinstance(error, NonFiniteError) or is_on_every_rank(error):
            self.close()
