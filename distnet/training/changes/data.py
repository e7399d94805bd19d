"""Tell whether callbacks changed a run's data, without reading it where that can be avoided."""

from typing import Any

import numpy as np

from ...kernels.lookup import can_take_from
from ..plan import Plan
from .reach import Place, Reach, owner_of
from .watch import Watch


def data_roots(plan: Plan) -> dict[str, Any]:
    return {name: source for each in plan.datasets for name, source in zip(each.names, each.sources, strict=True)}


class DataWatch:
    """`held` is what the callbacks reach. A change need only be found if it `is_told` to other ranks or a file."""

    def __init__(self, plan: Plan, held: Reach, is_told: bool) -> None:
        self._plan = plan
        self._catch_up()
        # Lists and frames were copied at the start, unless their memory could be used as it is.
        given = (pair for each in plan.datasets for pair in each.given.items())
        self._copied = {name: Watch({name: item}) for name, item in given if item in held and _is_copied(item)}
        self.unseen: list[np.ndarray] = []  # they may change unnoticed, so they are read anew after each hook
        if not (is_told or self._copied):
            others = Reach({"cost": plan.cost, "optimizer": plan.optimizer, "transform": plan.transform})
            matter = {id(owner_of(array)) for array in (*others.arrays, *self._shards.arrays)}
            tables = (array for array in self.reach.arrays if array.ndim and can_take_from(array))  # read in place
            self.unseen = [array for array in tables if id(owner_of(array)) not in matter]

    def _catch_up(self) -> None:
        """The data may have gained arrays, such as a mask."""
        self.reach = Reach(data_roots(self._plan))
        self._shards = Reach({each.names[0]: each.sources for each in self._plan.datasets if each.is_local})

    def begin(self) -> None:
        for watch in self._copied.values():
            watch.catch_up()
            watch.begin()

    def end(self, places: list[Place]) -> bool:
        """Whether any of the places that changed is in the data. Raises if a change to the data would not hold."""
        if places:
            self._catch_up()
        if any(place.holder in self._shards for place in places):
            raise ValueError(
                "a callback changed the data in a LocalShard, but it runs on rank 0 and cannot reach the other "
                "ranks' rows; change each shard between calls of fit"
            )
        for name, watch in self._copied.items():
            if watch.end() and not any(place.holder in Reach({name: self.reach.roots[name]}) for place in places):
                kind = type(watch.reach.roots[name]).__name__
                raise ValueError(
                    f"a callback changed {name}, but fit reads a copy of that {kind}; "
                    "pass a NumPy array, and change it in place"
                )
        return any(place.holder in self.reach for place in places)


def _is_copied(given: Any) -> bool:
    return isinstance(given, list) or hasattr(given, "iloc")
