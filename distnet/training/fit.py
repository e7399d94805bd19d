"""Check what `fit` was given, on every rank, and set the loop going."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from time import perf_counter
from typing import Any

from ..core.arguments import flag, instance, real_number, whole_number
from ..core.settings import describe
from ..costs.cost import Cost
from ..costs.metrics import named_metrics
from ..data.dataset import Dataset, LocalShard, require_agreement
from ..data.feed import Feed, Part
from ..data.order import Order
from ..data.transform import Transform, transformed
from ..distributed.communicator import Communicator, is_on_every_rank
from ..distributed.job import resolve
from ..optimizers.optimizer import Optimizer
from ..optimizers.rules import SGD
from .checkpoints import Checkpoints
from .checks import check_data, first_non_finite
from .history import History
from .hooks import Hooks, hook_functions
from .interrupts import Interrupts
from .loop import Loop, Plan
from .replica import Replica, StepSettings
from .state import State, Tally
from .timeline import write_timeline
from .trainer import take_over

Path = str | os.PathLike[str]


def fit(
    cost: Cost,
    x: Any,
    y: Any = None,
    *,
    optimizer: Optimizer,
    batch_size: int,
    epochs: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    validation_data: Any = None,
    validation_callback: Callable[[State], Any] | None = None,
    validate_every: int | None = None,
    max_steps: int | None = None,
    callbacks: Any = (),
    checkpoint: Path | None = None,
    precision: str | None = None,
    metrics: Any = (),
    sample_weight: Any = None,
    transform: Transform | None = None,
    micro_batch_size: int | None = None,
    checkpoint_every: float | None = None,
    time_limit: float | None = None,
    stall_timeout: float | None = None,
    strategy: str = "auto",
    compression: str | None = None,
    sync_every: int | None = None,
    progress: bool = True,
    timeline: Path | None = None,
    comm: Any = None,
) -> History:
    """Train `cost.estimator` in place, on every rank of `comm`, and return the history.

    `batch_size` is the global batch: the rank count changes the speed, never the mathematics.
    `epochs=None` runs until a callback returns true or `max_steps` have been taken. With a
    `checkpoint` folder, running the same call again resumes it. docs/api.md lists every setting.
    """
    started, communicator = perf_counter(), resolve(comm)

    def check_settings() -> tuple[Plan, StepSettings, Any]:
        instance("cost", cost, Cost, "dn.Cost(model, dn.MSE())")
        instance("optimizer", optimizer, Optimizer, "dn.Adam()")
        settings = StepSettings(seed, micro_batch_size, precision, strategy, compression, sync_every).checked(cost)
        hooks = hook_functions(callbacks, validation_callback)
        if epochs is None and max_steps is None and not hooks["on_validation"] and communicator.rank == 0:
            raise ValueError("nothing would end this run; give epochs, max_steps or a validation_callback")
        for name, seconds in (("time_limit", time_limit), ("checkpoint_every", checkpoint_every)):
            if seconds is not None and (real_number(name, seconds, least=0), checkpoint)[1] is None:
                raise ValueError(f"{name} needs a folder to save to; give checkpoint=")
        if metrics and validation_data is None:
            raise ValueError("metrics are computed on validation_data; give some")
        if transform is not None and not callable(transform):
            raise TypeError("transform must be a function (x, y, random) -> (x, y)")
        limits = {"epochs": (epochs, 0), "max_steps": (max_steps, 0), "validate_every": (validate_every, 1)}
        counts: Any = [
            None if value is None else whole_number(name, value, least) for name, (value, least) in limits.items()
        ]
        plan = Plan(
            Dataset(x, y, sample_weight),
            _validation_set(validation_data),
            named_metrics(metrics, cost.loss),
            whole_number("batch_size", batch_size),
            counts[0],
            counts[1],
            counts[2],
            settings.seed,
            flag("shuffle", shuffle),
            transform,
        )
        return plan, settings, hooks

    with communicator.operation("fit", stall_timeout), ExitStack() as stack:
        plan, settings, hooks = communicator.together(check_settings)
        interrupts = None if checkpoint is None else stack.enter_context(Interrupts(time_limit, started))
        limits = {
            "epochs": plan.epochs,
            "max_steps": plan.max_steps,
            "strategy": strategy,
            "optimizer's step": optimizer.step,
        }
        outputs = {"use of checkpoint": checkpoint is not None, "use of timeline": timeline is not None}
        identity = _check_data(cost, optimizer, plan, settings, communicator, limits | outputs, checkpoint is not None)
        take_over(optimizer, cost, communicator)

        state, tally, checkpoints = (
            State(cost.estimator, optimizer, optimizer.epoch),
            Tally(optimizer.step, optimizer.epoch),
            None,
        )
        if checkpoint is not None:
            checkpoints = Checkpoints(checkpoint, checkpoint_every, communicator, identity)
            stack.callback(checkpoints.close)
            tally = checkpoints.restore(state) or tally
        order = Order(plan.dataset, plan.batch_size, plan.seed, plan.shuffle, communicator.rank, communicator.size)
        feed = Feed(plan.dataset, order, communicator.size, settings.micro_batch_size, gathers=transform is None)
        stack.callback(feed.close)
        replica = Replica(cost, optimizer, communicator, settings, borrows=transform is None)
        replica.profile.events = None if timeline is None else []
        loop = Loop(
            plan,
            replica,
            feed,
            Hooks(hooks, replica, state, tally, checkpoint is not None),
            state,
            tally,
            checkpoints,
            interrupts,
            progress,
        )
        if checkpoints and state.resumed:
            loop.progress.say(f"distnet: resuming from step {state.step} in {checkpoints.path}")
        _run(loop, replica)
        loop.progress.summarize(state.history, communicator.size, replica.strategy.name)
        if timeline is not None:
            write_timeline(timeline, replica.profile, communicator)
        return state.history


def _run(loop: Loop, replica: Replica) -> None:
    """However the loop ends, the model keeps its last weights."""
    are_ranks_in_step = True
    try:
        loop.run()
    except BaseException as error:
        are_ranks_in_step = replica.communicator.size == 1 or is_on_every_rank(error)
        raise
    finally:
        loop.progress.close()
        loop.note_position()
        replica.store()
        if are_ranks_in_step:
            replica.close()
        else:
            replica.strategy.close()


def _validation_set(data: Any) -> Dataset | None:
    if data is None:
        return None
    if not isinstance(data, LocalShard) and not (isinstance(data, tuple | list) and len(data) in (2, 3)):
        raise TypeError("validation_data must be (x, y), (x, y, sample_weight) or a dn.LocalShard")
    return Dataset(*([data] if isinstance(data, LocalShard) else data), label="validation ")  # type: ignore[misc]


def _check_data(
    cost: Cost,
    optimizer: Optimizer,
    plan: Plan,
    settings: StepSettings,
    communicator: Communicator,
    limits: dict[str, Any],
    needs_identity: bool,
) -> dict[str, Any]:
    """Raise on every rank if anything is unfit. Returns what a resumed run must have in common with this one."""
    datasets = [dataset for dataset in (plan.dataset, plan.validation) if dataset]
    if communicator.size > 1:
        require_agreement(
            communicator, {"use of LocalShard for the data and validation_data": [each.is_local for each in datasets]}
        )
    for dataset in datasets:
        dataset.join_shards(communicator)

    def identify() -> dict[str, Any]:
        described = {key: value for dataset in datasets for key, value in dataset.fingerprint().items()}
        described |= (
            cost.settings() | optimizer.settings() | {k: v for k, v in asdict(settings).items() if k != "strategy"}
        )
        described |= {name: getattr(plan, name) for name in ("batch_size", "shuffle", "validate_every")}
        return described | {
            "metrics": list(plan.metrics),
            "transform": plan.transform and describe(plan.transform).partition("(")[0],
        }

    def check() -> None:
        for dataset in datasets:
            dataset.require_rows(with_targets=True)
        first = Part(1, 0, (), plan.dataset.first_row)
        check_data(
            cost, plan.dataset, plan.transform and transformed(first, plan.dataset, plan.transform, plan.seed, 0).arrays
        )
        if validation := plan.validation:
            check_data(cost, validation)
            if found := validation.local_rows and first_non_finite(
                validation, validation.in_memory(), range(validation.rows), cost.estimator.dtype
            ):
                raise ValueError(found)

    identity = communicator.together(identify) if needs_identity or communicator.size > 1 else {}
    require_agreement(communicator, identity | limits)
    communicator.together(check)
    return identity


def stochastic_gradient_descent(
    objective: Cost,
    inputs: Any,
    targets: Any,
    learning_rate: float,
    batch_size: int,
    validation_callback: Callable[[State], Any],
    **settings: Any,
) -> History:
    """`fit` with plain SGD, until `validation_callback` returns true. Other settings go to `fit`."""
    optimizer = SGD(learning_rate)
    return fit(
        objective,
        inputs,
        targets,
        optimizer=optimizer,
        batch_size=batch_size,
        validation_callback=validation_callback,
        **settings,
    )
