"""Check what `fit` was given, on every rank, and set the loop going."""

import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from ..core.arguments import flag, instance, real_number
from ..costs.cost import Cost
from ..data.transform import Transform
from ..distributed.job import resolve
from ..optimizers.optimizer import Optimizer
from ..optimizers.rules import SGD
from .callbacks import hook_functions
from .changes import Record
from .checks.data import data_for
from .checks.identity import forget_loading
from .loop import Loop
from .plan import Plan, validation_sets
from .replica.settings import StepSettings
from .reports.history import History
from .resuming.checkpoints import Checkpoints
from .resuming.interrupts import Interrupts
from .state import State, Tally
from .trainer import take_over

Path = str | os.PathLike[str]


def fit(
    cost: Cost,
    x: Any,
    y: Any = None,
    *,
    optimizer: Optimizer,
    batch_size: int | dict[str, int],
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
    transform: Transform | dict[str, Transform] | None = None,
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
    started, communicator = perf_counter(), resolve(comm, stall_timeout)
    with communicator.operation("fit", stall_timeout), ExitStack() as stack:
        with communicator.failing_together():
            plan = Plan(
                cost=instance("cost", cost, Cost, "dn.Cost(model, dn.MSE())"),
                optimizer=instance("optimizer", optimizer, Optimizer, "dn.Adam()"),
                settings=StepSettings(seed, micro_batch_size, precision, strategy, compression, sync_every).checked(
                    cost, optimizer
                ),
                data=(data := data_for(cost, x, y, sample_weight)),
                validation=validation_sets(validation_data, cost, data),
                metrics=metrics,
                batch_size=batch_size,
                epochs=epochs,
                max_steps=max_steps,
                validate_every=validate_every,
                shuffle=shuffle,
                transform=transform,
            )
            hooks, progress = hook_functions(callbacks, validation_callback), flag("progress", progress)
            if (
                epochs is None
                and max_steps is None
                and not (hooks["on_validation"] or hooks["on_step"])
                and communicator.rank == 0
            ):
                raise ValueError("nothing would end this run; give epochs, max_steps or a validation_callback")
            if hooks["on_step"] and sync_every is not None:
                raise ValueError("on_step needs one model after each step, which sync_every gives up; leave one out")
            if metrics and validation_data is None:
                raise ValueError("metrics are computed on validation_data; give some")
            _check_outputs(checkpoint, timeline, time_limit=time_limit, checkpoint_every=checkpoint_every)

        if checkpoint is not None:
            interrupts = stack.enter_context(Interrupts(time_limit, started))
        plan.check_together(communicator, outputs={"checkpoint": checkpoint, "timeline": timeline})
        if timeline is not None:
            communicator.on_first_rank(lambda: _require_writable(os.path.abspath(os.path.expanduser(timeline))))
        take_over(optimizer, cost, communicator)

        state = State(
            cost.estimator, optimizer, optimizer.epoch, figures=plan.figures, terms=plan.terms, _cost=weakref.ref(cost)
        )
        tally, checkpoints = Tally(optimizer.step, optimizer.epoch), None
        if checkpoint is not None:
            changes = Record(plan, state, hooks)
            checkpoints = Checkpoints(checkpoint, checkpoint_every, interrupts, plan, changes, communicator)
            stack.callback(checkpoints.close)
            tally = checkpoints.restore(state) or tally
        forget_loading(cost.parametrized)
        stack.callback(forget_loading, cost.parametrized)  # a callback may load weights too

        with Loop(plan, communicator, state, tally, hooks, checkpoints, progress, timeline) as loop:
            loop.run()
        if checkpoints:
            checkpoints.note_finished()
        state.history.first_step = tally.first_step
        return state.history


def _check_outputs(checkpoint: Any, timeline: Any, **checkpoint_seconds: Any) -> None:
    for name, path in (("checkpoint", checkpoint), ("timeline", timeline)):
        if not isinstance(path, str | os.PathLike | None) or path == "":
            raise TypeError(f"{name} must be a path, not {path!r}")
    for name, seconds in checkpoint_seconds.items():
        if seconds is not None:
            real_number(name, seconds, least=0)
            if checkpoint is None:
                raise ValueError(f"{name} needs a folder to save to; give checkpoint=")


def _require_writable(path: str) -> None:
    """Fail now, and not once training is over."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    tempfile.TemporaryFile(dir=os.path.dirname(path)).close()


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
