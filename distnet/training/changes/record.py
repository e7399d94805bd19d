"""All that callbacks have changed since a run's objects were built, for its checkpoints."""

from functools import cached_property
from typing import Any

import numpy as np

from ...core.errors import FormatError, MismatchError
from ...formats.model_file import arrays_of
from ..plan import Plan
from ..state import State
from .data import data_roots
from .decoding import Decoder
from .encoding import Encoder
from .parts import MEMBER
from .reach import Place, Reach


def run_roots(plan: Plan) -> dict[str, Any]:
    """Whatever decides the course of a run can be reached from these."""
    own = {"model": plan.cost.estimator, "optimizer": plan.optimizer, "cost": plan.cost}
    return own | {"transform": plan.transform, "metrics": plan.metrics} | data_roots(plan)


def held_roots(state: State, callbacks: Any) -> dict[str, Any]:
    return {"callbacks": callbacks, "state": state}


class Record:
    """It keeps places, not values, so it does not grow when one is changed again and again."""

    def __init__(self, plan: Plan, state: State, callbacks: Any) -> None:
        self._plan, self._held_roots = plan, held_roots(state, callbacks)
        self._places: dict[tuple[int, str, Any], Place] = {}

    @cached_property
    def origin(self) -> tuple[Reach, Reach]:
        """The run's objects and the callbacks', as a script builds them. Read it before anything changes."""
        return Reach(run_roots(self._plan)), Reach(self._held_roots)

    @property
    def has_changed_data(self) -> bool:
        data = Reach(data_roots(self._plan) if self._places else {})
        return any(place.holder in data for place in self._places.values())

    def note(self, places: list[Place], reach: Reach) -> None:
        """An object that came later is saved whole, as a part of the one that holds it."""
        for place in places:
            while place.holder not in self.origin[0]:
                place = reach.place_of(place.holder)
            self._keep(place)

    def _keep(self, place: Place) -> None:
        place = place._replace(key=None) if place.kind == MEMBER else place
        self._places[id(place.holder), place.kind, place.key] = place

    def saved(self) -> tuple[Any, dict[str, np.ndarray]]:
        if not self._places:
            return None, {}
        encoder = Encoder(*self.origin, arrays_of(self._plan.cost.trainable).values(), for_file=True)
        encoder.add(self._places.values())
        return encoder.objects, {str(number): array for number, array in enumerate(encoder.arrays)}

    def restore(self, objects: Any, arrays: dict[str, np.ndarray]) -> None:
        """The model's arrays that are new hold zeros until they are loaded."""
        if not objects:
            return
        known, held = self.origin
        try:
            listed = [arrays[str(number)] for number in range(len(arrays))]
            places = Decoder(objects, listed, known.roots, held.roots).apply()
        except MismatchError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise FormatError(f"the checkpoint's record of what callbacks changed is damaged: {error!r}") from None
        for place in places:
            if place.holder in known:
                self._keep(place)
