"""`Cost.update`: optimizer steps on this rank alone, recorded once for as long as nothing they rely on changes."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..core.errors import NonFiniteError, ShapeError
from ..core.flat import Layout
from ..core.parametrized import Parametrized
from ..core.snapshot import Snapshot
from ..core.tree import walk
from ..kernels.elementwise import identity
from ..kernels.runtime.redirection import Redirection, can_stand_for
from ..kernels.runtime.tape import Tape
from ..kernels.runtime.workspace import Workspace, aligned_zeros
from ..kernels.totals import total
from ..optimizers.optimizer import Optimizer
from ..optimizers.updater import Piece, Updater
from .regularizers import as_regularizer

Regularizers = Mapping[str, Sequence[Any]]


def _conditions(optimizer: Optimizer, gradients: Mapping[str, Any], regularizers: Regularizers) -> Any:
    state = [id(array) for arrays in optimizer.state.values() for array in arrays.values()]
    kind = id(optimizer), optimizer.form, optimizer._missed_steps, optimizer._frozen_since
    return kind, state, list(gradients), [(name, *each) for name, each in regularizers.items()]


class Descent:
    def __init__(
        self, model: Parametrized, optimizer: Optimizer, gradients: Mapping[str, Any], regularizers: Regularizers
    ) -> None:
        self.model = model
        optimizer.attach(model)
        if unknown := sorted(gradients.keys() - model.parameters.keys()):
            raise KeyError(f"there is no parameter {unknown[0]!r}; the names are {', '.join(model.parameters)}")
        layout = Layout(model)
        self._is_in_place = not layout.has_own_updates and layout.is_plain
        self._optimizer, self._layout, self._pieces = optimizer, layout, []
        self._given: list[np.ndarray] = []  # where the kernels read each gradient
        slots = [slot for slot in layout.slots if slot.name in gradients]
        optimizer.begin_training({slot.name: slot.array for slot in slots})
        for slot in slots:
            weights = slot.array if self._is_in_place else np.array(slot.array, layout.dtype, order="C")
            terms, gradient = (aligned_zeros(weights.shape, layout.dtype) for _ in range(2))  # memory only if written
            state = optimizer.state_of(slot.name, weights.shape, layout.dtype)
            own = [as_regularizer(each, model) for each in regularizers.get(slot.name, ())]
            self._pieces.append(Piece(slot.name, weights, terms, gradient, state, own))
            self._given.append(terms)
        self._sums, self._sum_each = np.zeros((len(self._pieces), 1)), Tape(Workspace())
        with self._sum_each.recording(run=False):
            for terms, out in zip(self._given, self._sums, strict=True):
                total(identity, terms, out)
        self._updater = Updater(optimizer, self._pieces, layout.dtype)
        self._redirection = Redirection([self._sum_each, *self._updater.tapes])
        holders = (each for listed in regularizers.values() for each in listed)
        self._snapshot = Snapshot([*(function for _, function in walk(model)), *holders])
        self._conditions = _conditions(optimizer, gradients, regularizers)

    def still_fits(self, optimizer: Optimizer, gradients: Mapping[str, Any], regularizers: Regularizers) -> bool:
        is_whole = optimizer._split_by is None and self._snapshot.holds()
        return self._is_in_place and is_whole and self._conditions == _conditions(optimizer, gradients, regularizers)

    def step(self, gradients: Mapping[str, Any]) -> None:
        direct, changed = [], [piece.weights for piece in self._pieces]
        for piece, terms in zip(self._pieces, self._given, strict=True):
            if (shape := np.shape(gradient := gradients[piece.name])) != terms.shape:
                raise ShapeError(f"{piece.name!r} has shape {terms.shape}, but its gradient has {shape}")
            if can_stand_for(gradient, terms) and not any(np.may_share_memory(gradient, each) for each in changed):
                direct.append((gradient, terms))
            else:
                terms[...] = gradient
        with self._redirection.using(direct) if direct else nullcontext():
            self._descend()

    def _descend(self) -> None:
        self._sum_each.replay()
        if not (is_finite := np.isfinite(self._sums)).all():
            name = self._pieces[is_finite.argmin()].name
            raise NonFiniteError(f"the gradient of {name!r} holds NaN or infinity; no weight was changed")
        self._updater.look_again()
        self._updater.apply(1.0)
        if not self._is_in_place:
            self._layout.store({piece.name: piece.weights for piece in self._pieces})
        self._optimizer.step += 1
