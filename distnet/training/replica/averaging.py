"""Show the average of the weights in the model between steps, and take the trained weights up again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ...optimizers.average import AVERAGE, TRAINED, put_back
from .shares import State

if TYPE_CHECKING:
    from .replica import Replica


class Averaging:
    """Every rank makes the same calls. Without an average they do nothing."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._swapped: State = {}  # while the average is shown: it, and the trained weights

    def show(self) -> None:
        replica = self._replica
        if AVERAGE not in replica.shares.keys or self._swapped:
            return
        replica.synchronize()
        replica.store()
        averages = replica.shares.whole(AVERAGE)
        for slot in replica.strategy.layout.slots:
            self._swapped[slot.name] = {AVERAGE: averages[slot.name], TRAINED: slot.array.copy()}
            slot.array[...] = averages[slot.name]

    def hide(self) -> None:
        replica, swapped, self._swapped = self._replica, self._swapped, {}
        if not swapped:
            return
        for slot in replica.strategy.layout.slots:
            if (arrays := swapped.get(slot.name)) and arrays[TRAINED].shape == slot.array.shape:
                average = put_back(slot.array, arrays[AVERAGE], arrays[TRAINED])
                if not np.array_equal(average, arrays[AVERAGE]):
                    replica.shares.set(slot, AVERAGE, average)
        replica.load()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """An error leaves it shown, since the ranks may be out of step."""
        was_shown = bool(self._swapped)
        self.show()
        yield
        if not was_shown:
            self.hide()

    def with_trained(self, state: State) -> State:
        """The optimizer's whole state, as it must be for a model that holds the average."""
        return state | {name: state[name] | arrays for name, arrays in self._swapped.items() if name in state}
