"""What happens between steps: validation, the history, the check of the replicas, and the callbacks."""

from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter

import numpy as np

from .evaluation.inference import Setting
from .evaluation.scoring import score
from .hooks import Hooks, Outcome
from .plan import Plan
from .replica.replica import Replica
from .reports import profile
from .state import State, Tally


class Review:
    def __init__(self, plan: Plan, replica: Replica, hooks: Hooks, state: State, tally: Tally) -> None:
        self._plan, self._replica, self._hooks, self._state, self._tally = plan, replica, hooks, state, tally

    def run(self, ends_epoch: bool, show_metrics: Callable[[], None]) -> Outcome:
        """A step is validated once, even where an epoch is cut short just after its validation."""
        state, tally, replica = self._state, self._tally, self._replica
        replica.communicator.begin(f"the validation after step {state.step} of fit")
        replica.synchronize()
        is_new, tally.reviewed_step, tally.owes_review = tally.reviewed_step != state.step, state.step, False
        is_seen = is_new and (self._plan.validation or self._hooks.has("on_validation"))
        with replica.averaging.shown() if is_seen else nullcontext():
            if is_new:
                self._validate()
                show_metrics()
            if ends_epoch:
                self._end_epoch()
            outcome = self._hooks.run("on_validation") if is_new else Outcome()
        if outcome.figures:
            state.metrics |= outcome.figures
            state.history.amend(outcome.figures, ends_epoch)
        if outcome.stops or tally.is_stopped:
            tally.is_stopped = True
            if not ends_epoch:
                self._end_epoch()
        replica.profile.note(profile.VALIDATION, perf_counter())
        return outcome

    def _mean_terms(self) -> dict[str, float]:
        tally = self._tally
        if not tally.epoch_terms:
            return {}
        self._replica.communicator.sum_in_place(sums := np.array([*tally.epoch_terms.values()]))
        return dict(zip(tally.epoch_terms, (sums / (tally.epoch_weight or 1)).tolist(), strict=True))

    def after_step(self, loss: float) -> Outcome:
        """Figures that `on_step` adds go with the next validation."""
        state, validated = self._state, self._state.metrics
        state.metrics = {"loss": loss}
        try:
            outcome = self._hooks.run("on_step")
        finally:
            state.metrics = validated
        self._tally.step_figures |= outcome.figures
        self._replica.profile.note(profile.VALIDATION, perf_counter())
        return outcome

    def _validate(self) -> None:
        plan, state = self._plan, self._state
        state.metrics = {
            "loss": self._tally.mean_loss,
            **self._mean_terms(),
            "learning_rate": float(plan.optimizer.learning_rate),
        }
        if plan.validation:
            self._replica.store()
            scores = score(plan.cost, plan.validation, plan.metrics, self._replica.communicator, Setting(state.step))
            state.metrics |= {f"val_{name}": value for name, value in scores.items()}
        state.metrics |= {name: value for name, value in self._tally.step_figures.items() if name not in state.metrics}
        self._tally.step_figures = {}
        state.history.validations.append({"epoch": state.epoch, "step": state.step, **state.metrics})

    def _end_epoch(self) -> None:
        replica = self._replica
        replica.profile.note(profile.VALIDATION, perf_counter())
        reports = replica.communicator.all_gather((replica.profile.take(), replica.checksum()))
        seconds, checksums = zip(*reports, strict=True)
        if len(set(checksums)) > 1:
            replica.repair()
        self._state.history.record(self._state.metrics, profile.combine(list(seconds)))
        self._tally.start_epoch()
