"""Run callbacks on rank 0, and bring what they decided and changed to every rank."""

import glob
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..costs.regularizers import checked_regularizers
from ..distributed.communicator import on_every_rank
from ..distributed.forks import ending_children
from ..formats.model_file import arrays_of
from .callbacks import HookFunctions, in_order_of_need, is_distnets_own
from .changes.data import DataWatch
from .changes.encoding import Encoder
from .changes.parts import ATTRIBUTE
from .changes.reach import CONTENT, Place, Reach
from .changes.record import Record, held_roots, run_roots
from .changes.sharing import Parcel
from .changes.watch import Watch, out_of_reach, read_only
from .evaluation.earlier_model import score_earlier
from .plan import Plan
from .replica.replica import Replica
from .state import State, new_figures, to_json

_RATE = ("_rate", "_schedule")  # each step reads them anew


class Outcome(NamedTuple):
    stops: bool = False
    changed_data: bool = False
    figures: Mapping[str, Any] = {}  # that callbacks put in `state.metrics`


class _Request(NamedTuple):
    """Work that a callback needs every rank for."""

    method: str
    arguments: tuple[Any, ...]


class _Report(NamedTuple):
    outcome: Outcome
    parcel: Parcel
    changed_weights: bool
    changed_more: bool
    has_failed: bool
    ran_users_code: bool


class Hooks:
    def __init__(
        self, functions: HookFunctions, plan: Plan, replica: Replica, state: State, record: Record | None
    ) -> None:
        self._functions, self._plan, self._replica, self._state, self._record = functions, plan, replica, state, record
        self._communicator, self._held_roots = replica.communicator, held_roots(state, functions)
        # Only rank 0 needs the callbacks, so only its word counts for which there are.
        self._present = self._communicator.share({hook for hook, listed in functions.items() if listed})
        if self._present and self._communicator.rank == 0:
            self._prepare_watches()

    def _prepare_watches(self) -> None:
        self._held = self._record.origin[1] if self._record else Reach(self._held_roots)
        self._data = DataWatch(self._plan, self._held, is_told=self._communicator.size > 1 or bool(self._record))
        self._watch = Watch(run_roots(self._plan), steady=self._data.reach.arrays)
        self._optimizer_watch = Watch({"optimizer": self._plan.optimizer})
        self._weights = self._find_weights()
        self._locked = out_of_reach(self._watch.reach, self._held)
        locked = set(map(id, self._locked))
        large = [array for array in self._data.unseen if id(array) not in locked and array.nbytes > 1 << 16]
        self._has_unseen_data = bool(large)
        self._ignored = locked | set(map(id, (*large, *self._data.reach.sealed)))
        self._are_built_in = {hook: all(map(is_distnets_own, listed)) for hook, listed in self._functions.items()}
        self._process = os.getpid()
        self._state._has_users_hooks = not (self._are_built_in["on_step"] and self._are_built_in["on_validation"])

    def _find_weights(self) -> set[int]:
        return set(map(id, arrays_of(self._plan.cost.trainable).values()))

    def has(self, hook: str) -> bool:
        return hook in self._present

    def run(self, hook: str) -> Outcome:
        """What a callback changed before it raised also reaches every rank."""
        if hook not in self._present:
            return Outcome()
        communicator, replica = self._communicator, self._replica
        replica.store()
        self._sent: list[np.ndarray] = []
        self._failure: BaseException | None = None
        while isinstance(report := communicator.on_first_rank(lambda: self._call(hook), patiently=True), _Request):
            getattr(self, report.method)(*report.arguments)
        if report.parcel.objects:
            report.parcel.deliver(communicator, self._sent, run_roots(self._plan), self._held_roots)
            self._sent = []
        if report.changed_more:
            replica.follow_changes()
        elif report.changed_weights:
            replica.load()
        if report.ran_users_code:
            replica.look_again()
        if report.has_failed:
            if communicator.share(isinstance(self._failure, KeyboardInterrupt)):
                raise on_every_rank(self._failure or KeyboardInterrupt())
            communicator.on_first_rank(self._raise_failure)
        return report.outcome

    def run_alone(self, hook: str) -> None:
        """When the ranks are no longer in step, rank 0's model is all that can be helped."""
        for function in self._functions[hook] if self._communicator.rank == 0 else ():
            self._communicator.run_alone(lambda: function(self._state))  # noqa: B023

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _call(self, hook: str) -> _Report:
        optimizer, is_alone = self._plan.optimizer, self._communicator.size == 1
        # Until a run ends, distnet's own callbacks change nothing but the learning rate.
        is_light = self._are_built_in[hook] and hook in ("on_start", "on_validation")
        watch, was_split = self._optimizer_watch if is_light else self._watch, optimizer._split_by is not None
        if watch.catch_up() and not is_light:
            self._weights = self._find_weights()
        watch.begin(self._ignored | self._weights if is_alone else self._ignored)  # loading beats comparing
        if not is_light:
            self._data.begin()

        stops = self._call_functions(hook, locked=[] if is_light else self._locked)

        places = watch.end()
        others = [place for place in places if not (place.kind == CONTENT and id(place.holder) in self._weights)]
        changed_data = not is_light and (self._data.end(others) or self._has_unseen_data)
        changed_weights = len(others) < len(places) or (is_alone and not is_light)
        changed_more = any(not (place.holder is optimizer and place.key in _RATE) for place in others)
        if self._state_watch and self._state_watch.end():
            optimizer.renew_state(self._plan.cost.trainable)
            places.append(Place(optimizer, ATTRIBUTE, "state"))
            changed_more = True
        changed_more |= was_split and self._state_watch is not None
        parcel = self._encode(
            places, watch.reach, arrays_of(self._plan.cost.trainable).values() if changed_more else ()
        )
        if self._record:
            self._record.note(others, watch.reach)
        return _Report(
            Outcome(stops, changed_data, self._figures),
            parcel,
            changed_weights,
            changed_more,
            self._failure is not None,
            not is_light,
        )

    def _call_functions(self, hook: str, locked: list[np.ndarray]) -> bool:
        """Whether any asked to stop."""
        state, optimizer, stops = self._state, self._plan.optimizer, False
        self._state_watch: Watch | None = None
        optimizer._before_state_is_read, state._scorer = self._fetch_state, lambda earlier: self._ask("_score", earlier)
        self._figures, figures_before = dict[str, Any](), dict(state.metrics)
        try:
            if vars(optimizer).get("state") in self._held:
                self._fetch_state()
            with read_only(locked):
                for function in in_order_of_need(self._functions[hook], hook, state):
                    stops |= _verdict(function, state)
            if hook in ("on_step", "on_validation"):
                self._figures = new_figures(state.metrics, figures_before)
        except (Exception, KeyboardInterrupt) as error:
            self._failure = error
        finally:
            vars(optimizer).pop("_before_state_is_read", None)
            state._scorer = None
        model = self._watch.reach.roots["model"]
        if not (state.model is model and self._plan.cost.estimator is model and state.optimizer is optimizer):
            state.model, self._plan.cost.estimator, state.optimizer = model, model, optimizer
            raise ValueError("a callback replaced the model or the optimizer; change them in place, or call fit again")
        self._tidy_regularizers()
        if self._record:
            to_json(state.memory)  # fail now, and not at a save hours later
        return stops

    def _tidy_regularizers(self) -> None:
        """Into the form that the constructor leaves: a list for each parameter's name."""
        cost = self._plan.cost
        if any(type(given) is not list or glob.has_magic(name) for name, given in (cost.regularizers or {}).items()):
            tidy = checked_regularizers(cost.regularizers, cost.trainable)
            cost.regularizers.clear()
            cost.regularizers.update(tidy)

    def _encode(self, places: list[Place], reach: Reach, model_arrays: Collection[np.ndarray]) -> Parcel:
        """Also on one rank, so that the same changes are refused there."""
        if not places:
            return Parcel([], [])
        encoder = Encoder(reach, self._held, model_arrays)
        encoder.add(places)
        self._sent = encoder.arrays
        return Parcel.of(encoder)

    def _ask(self, method: str, *arguments: Any) -> Any:
        """From inside a callback, have every rank run one of these methods."""
        self._communicator.on_first_rank(lambda: _Request(method, arguments))
        try:
            return getattr(self, method)(*arguments)
        finally:
            self._communicator.activity.is_excused = True

    def _fetch_state(self) -> None:
        """Only a callback that reads the optimizer's state pays for gathering and comparing it."""
        optimizer = self._plan.optimizer
        del optimizer._before_state_is_read
        if os.getpid() == self._process:  # a forked child is no rank
            self._ask("_gather_state")
            self._state_watch = Watch({"state": optimizer.state})
            self._state_watch.begin()

    def _gather_state(self) -> None:
        self._replica.shares.give_back()

    def _score(self, earlier: Any) -> dict[str, Any]:
        with suppress(ValueError):  # raised on every rank: the earlier model does not suit this data
            return score_earlier(self._plan, self._communicator, *earlier)
        return {}


def _verdict(function: Callable[[State], Any], state: State) -> bool:
    with ending_children():
        result = function(state)
    if result is None or isinstance(result, bool | np.bool_):
        return bool(result)
    raise TypeError(
        f"the callback {getattr(function, '__qualname__', type(function).__name__)} returned {result!r:.60}; "
        "return True to stop the run, and False or None to go on"
    )
