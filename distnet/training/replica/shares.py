"""The slices of weights and optimizer state that this rank updates."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.flat import Slot, Span
from ...costs.cost import Cost
from ...costs.regularizers import Regularizer, as_regularizer, checked_regularizers
from ...distributed.strategies import Strategy
from ...kernels.elementwise import Summed
from ...kernels.runtime.workspace import aligned_zeros
from ...optimizers.optimizer import Optimizer
from ...optimizers.updater import Piece

State = dict[str, dict[str, np.ndarray]]


def regularizers_by_name(cost: Cost) -> dict[str, list[Regularizer]]:
    """A callback may add to `cost.regularizers` whatever the constructor takes: a glob, and one without a list."""
    given = checked_regularizers(cost.regularizers, cost.trainable)
    return {name: [as_regularizer(each, cost.trainable) for each in listed] for name, listed in given.items()}


class Shares:
    """Where ranks split the update, each takes its slices out of the optimizer and drops the rest."""

    def __init__(self, cost: Cost, optimizer: Optimizer, strategy: Strategy, holder: Any) -> None:
        self._cost, self._optimizer, self._strategy = cost, optimizer, strategy
        self._is_split, self.keys, dtype = strategy.owners.size > 1, optimizer.kept_names, strategy.layout.dtype
        optimizer.begin_training({slot.name: slot.array for slot in strategy.layout.slots})
        self._state: list[dict[str, np.ndarray]] = []
        for slot, (start, stop) in self._spans():
            if not self._is_split:
                self._state.append(optimizer.state_of(slot.name, slot.array.shape, dtype))
                continue
            self._state.append({key: aligned_zeros((stop - start,), dtype) for key in self.keys})
            for key, whole in optimizer.state.get(slot.name, {}).items():
                if key in self.keys:
                    self._state[-1][key][...] = whole.reshape(-1)[start - slot.start : stop - slot.start]
        if self._is_split:
            optimizer._split_by = holder
            for slot in strategy.layout.slots:
                optimizer.state.pop(slot.name, None)

    def _spans(self) -> Iterator[tuple[Slot, Span]]:
        for slot in self._strategy.layout.slots:
            yield from ((slot, span) for span in map(slot.overlap, self._strategy.owned) if span)

    def pieces(self) -> list[Piece]:
        strategy, pieces, regularizers = self._strategy, [], regularizers_by_name(self._cost)
        for (slot, span), state in zip(self._spans(), self._state, strict=True):
            is_whole = span == (slot.start, slot.stop)
            shape = slot.array.shape if is_whole else (span[1] - span[0],)
            weights, terms = strategy.weights[slice(*span)].reshape(shape), strategy.terms(span)
            gradient = (strategy.gradient[slice(*span)] if isinstance(terms, Summed) else terms).reshape(shape)
            summed = Summed(terms.terms.reshape(-1, *shape)) if isinstance(terms, Summed) else gradient
            arrays = {key: state[key].reshape(shape) for key in self.keys}
            pieces.append(Piece(slot.name, weights, summed, gradient, arrays, regularizers.get(slot.name, ())))
        return pieces

    def follow_layout(self) -> None:
        """Learn which of the model's arrays each owned slice comes from."""
        self._loads: list[tuple[np.ndarray, np.ndarray, slice | None]] = []
        for slot, (start, stop) in self._spans():
            if (start, stop) == (slot.start, slot.stop):
                self._loads.append((slot.view(self._strategy.weights), slot.array, None))
            else:
                part = slice(start - slot.start, stop - slot.start)
                self._loads.append((self._strategy.weights[start:stop], slot.array, part))

    def load_weights(self) -> None:
        for weights, array, part in self._loads:
            weights[...] = array if part is None else array.reshape(-1)[part]

    def set(self, slot: Slot, key: str, values: np.ndarray) -> None:
        """Every rank gives one whole array of a parameter's state."""
        for (own, (start, stop)), state in zip(self._spans(), self._state, strict=True):
            if own is slot and key in state:
                state[key].reshape(-1)[...] = values.reshape(-1)[start - slot.start : stop - slot.start]
        if key in (gathered := self._optimizer.state.get(slot.name, {})):
            gathered[key][...] = values

    def whole(self, key: str) -> dict[str, np.ndarray]:
        """One array of each trained parameter's state, on every rank. Ranks that each have their own average it."""
        strategy, pairs = self._strategy, zip(self._spans(), self._state, strict=True)
        flat = strategy.gather([(span, state[key]) for (_, span), state in pairs])
        if strategy.drifting.size > 1:
            strategy.drifting.sum_in_place(flat)
            flat /= strategy.drifting.size
        return strategy.layout.views(flat)

    def whole_state(self) -> State:
        """All of the optimizer's state, on every rank."""
        strategy, whole = self._strategy, dict(self._optimizer.state)
        if not self._is_split and strategy.drifting.size == 1:
            return whole
        whole |= {slot.name: {} for slot in strategy.layout.slots}
        for key in self.keys:
            for name, view in self.whole(key).items():
                whole[name][key] = view
        return whole

    def give_back(self) -> None:
        if self._is_split and self._optimizer._split_by is not None:
            self._optimizer.state.update(self.whole_state())
            self._optimizer._split_by = None
