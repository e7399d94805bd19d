"""Run callbacks on rank 0, and bring what they decided and changed to every rank."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..distributed.communicator import on_every_rank
from ..formats.model_file import arrays_of
from .callbacks import HookFunctions, is_built_in
from .callbacks import hook_functions as hook_functions
from .changes import apply_version_1_changes as apply_changes  # noqa: F401
from .changes.encoding import Encoder
from .changes.parts import ATTRIBUTE
from .changes.reach import CONTENT, Place, Reach
from .changes.record import Record, data_roots, held_roots, run_roots
from .changes.sharing import Parcel
from .changes.watch import Watch, out_of_reach, read_only
from .plan import Plan
from .replica import Replica
from .rivals import score_rival
from .state import State, to_json


class Outcome(NamedTuple):
    stops: bool = False
    changed_data: bool = False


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
        self._watch = Watch(run_roots(self._plan))
        self._optimizer_watch = Watch({"optimizer": self._plan.optimizer})
        self._held = self._record.origin[1] if self._record else Reach(self._held_roots)
        self._data = Reach(data_roots(self._plan))
        self._locked = out_of_reach(self._watch.reach, self._held)
        self._ignored = {id(item) for item in (*self._locked, *self._data.sealed)}
        self._are_built_in = {hook: all(map(is_built_in, listed)) for hook, listed in self._functions.items()}
        self._process = os.getpid()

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
        state, optimizer, is_alone = self._state, self._plan.optimizer, self._communicator.size == 1
        # Until a run ends, distnet's own callbacks change nothing but the learning rate.
        is_light = self._are_built_in[hook] and hook in ("on_start", "on_validation")
        watch = self._optimizer_watch if is_light else self._watch
        weights = {} if is_light else {id(array): array for array in arrays_of(state.model).values()}
        watch.begin(self._ignored | weights.keys() if is_alone else self._ignored)  # loading beats comparing
        self._state_watch: Watch | None = None
        was_split, stops = optimizer._split_by is not None, False
        optimizer._before_state_is_read, state._scorer = self._fetch_state, lambda rival: self._ask("_score", rival)
        try:
            if vars(optimizer).get("state") in self._held:
                self._fetch_state()
            with read_only([] if is_light else self._locked):
                stops = any([_verdict(function, state) for function in self._functions[hook]])  # noqa: C419
        except (Exception, KeyboardInterrupt) as error:
            self._failure = error
        finally:
            vars(optimizer).pop("_before_state_is_read", None)
            state._scorer = None

        if not (state.model is self._plan.cost.estimator is self._watch.reach.roots["model"]) or (
            state.optimizer is not optimizer
        ):
            raise ValueError("a callback replaced the model or the optimizer; change them in place, or call fit again")
        if self._record:
            to_json(state.memory)  # fail now, and not at a save hours later
        places = watch.end()
        others = [place for place in places if not (place.kind == CONTENT and id(place.holder) in weights)]
        changed_data = self._is_in_data(others)
        if changed_state := bool(self._state_watch and self._state_watch.end()):
            optimizer.renew_state(state.model)
            places.append(Place(optimizer, ATTRIBUTE, "state"))
        parcel = self._encode(places, watch.reach)
        if self._record:
            self._record.note(others, watch.reach)
        changed_more = bool(others) or changed_state or (was_split and self._state_watch is not None)
        changed_weights = bool(places) or (is_alone and not is_light)
        return _Report(Outcome(stops, changed_data), parcel, changed_weights, changed_more, self._failure is not None)

    def _is_in_data(self, places: list[Place]) -> bool:
        holders = [place.holder for place in places if place.holder in self._data]
        for dataset in self._plan.datasets if holders else ():
            if dataset.is_local and any(holder in Reach({"": dataset.sources}) for holder in holders):
                raise ValueError(
                    "a callback changed the data in a LocalShard, but it runs on rank 0 and cannot reach the other "
                    "ranks' rows; change each shard between calls of fit"
                )
        return bool(holders)

    def _encode(self, places: list[Place], reach: Reach) -> Parcel:
        """Also on one rank, so that the same changes are refused there."""
        if not places:
            return Parcel([], [])
        encoder = Encoder(reach, self._held, arrays_of(self._state.model).values())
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

    def _score(self, rival: Any) -> dict[str, Any]:
        with suppress(ValueError):  # raised on every rank: the rival does not suit this data
            return score_rival(self._plan, self._communicator, *rival)
        return {}


def _verdict(function: Callable[[State], Any], state: State) -> bool:
    result = function(state)
    if result is None or isinstance(result, bool | np.bool_):
        return bool(result)
    raise TypeError(
        f"the callback {getattr(function, '__qualname__', type(function).__name__)} returned {result!r:.60}; "
        "return True to stop the run, and False or None to go on"
    )
