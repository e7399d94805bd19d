"""Where each trained parameter lies in the flat buffers, and the way back into the model."""

import itertools
from dataclasses import dataclass

import numpy as np

from .parametrized import Parametrized
from .tree import walk

ALIGNMENT = 16  # elements: every parameter starts on a cache line
Span = tuple[int, int]


@dataclass(frozen=True)
class Slot:
    name: str
    array: np.ndarray
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.array.size

    def view(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.start : self.stop].reshape(self.array.shape)

    def overlap(self, span: Span) -> Span | None:
        start, stop = max(span[0], self.start), min(span[1], self.stop)
        return (start, stop) if start < stop else None


class Layout:
    """The model's arrays are never moved or replaced, so every reference to one stays good."""

    def __init__(self, model: Parametrized) -> None:
        self.dtype, self.size = model.dtype, 0
        self.slots: list[Slot] = []
        frozen = model.frozen
        for name, array in model.parameters.items():
            if name not in frozen:
                if not array.flags.writeable:
                    raise ValueError(f"parameter {name!r} is read-only; give the layer a copy, or freeze it")
                self.slots.append(Slot(name, array, self.size))
                self.size += -(-array.size // ALIGNMENT) * ALIGNMENT
        by_address = sorted(self.slots, key=lambda slot: np.lib.array_utils.byte_bounds(slot.array))
        for first, second in itertools.pairwise(by_address):
            if np.shares_memory(first.array, second.array):
                raise ValueError(
                    f"parameters {first.name!r} and {second.name!r} overlap in memory; to tie them, "
                    "list the same array twice and take the view inside the layer"
                )
        self._own_updates = _own_updates(model, {id(slot.array): slot.name for slot in self.slots})
        self._updated_by_layers = {name for _, names in self._own_updates for name in names.values()}

    @property
    def has_own_updates(self) -> bool:
        return bool(self._own_updates)

    @property
    def is_plain(self) -> bool:
        """Whether each array is laid out as its part of the flat buffers is."""
        return all(slot.array.dtype == self.dtype and slot.array.flags.carray for slot in self.slots)

    def views(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        return {slot.name: slot.view(flat) for slot in self.slots}

    def store(self, values: dict[str, np.ndarray]) -> None:
        """Give the model new values, as steps where a layer has an `update` of its own."""
        for slot in self.slots:
            if slot.name in values and slot.name not in self._updated_by_layers:
                slot.array[...] = values[slot.name]
        for function, names in self._own_updates:
            own = function.parameters
            function.update({local: own[local] - values[name] for local, name in names.items() if name in values})

    def split(self, span: Span, parts: int, whole_parameters: bool) -> list[Span]:
        """Cut a span into nearly equal ones, between parameters only if they must stay whole."""
        start, stop = span
        cuts = [start + (stop - start) // ALIGNMENT * part // parts * ALIGNMENT for part in range(parts + 1)]
        if whole_parameters:
            edges = [*(slot.start for slot in self.slots), self.size]
            cuts = [min(edges, key=lambda edge, cut=cut: abs(edge - cut)) for cut in cuts]  # type: ignore[misc]
        return list(itertools.pairwise(cuts))


def _own_updates(model: Parametrized, trained: dict[int, str]) -> list[tuple[Parametrized, dict[str, str]]]:
    """The outermost functions that define `update`, with the model's name for each of their own."""
    found = []
    for _, function in walk(model):
        if getattr(function.update, "__func__", None) is not Parametrized.update:
            names = {
                name: trained.pop(id(array)) for name, array in function.parameters.items() if id(array) in trained
            }
            if names:
                found.append((function, names))
    return found
