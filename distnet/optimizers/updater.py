"""One optimizer step over the pieces of a model that this rank updates: clip, regularize, step."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import NonFiniteError
from ..kernels.elementwise import Summed, assign, identity, multiply, update
from ..kernels.runtime.tape import Tape, empty, host
from ..kernels.runtime.workspace import Workspace, aligned_zeros
from ..kernels.totals import square, total
from .average import AVERAGE, trace_average
from .optimizer import Optimizer, Pace, Rule


@dataclass
class Piece:
    """A whole parameter in its own shape, or a flat slice of one."""

    name: str
    weights: np.ndarray
    terms: np.ndarray | Summed  # the gradient, perhaps still to be summed
    gradient: np.ndarray  # where the gradient may be written
    state: dict[str, np.ndarray]
    regularizers: Sequence[Any]


def _is_a_rule(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, Rule) and type(optimizer).update is Rule.update


def runs_users_code(optimizer: Optimizer, regularizers: Sequence[Any]) -> bool:
    return not _is_a_rule(optimizer) or any(regularizer.runs_in_python for regularizer in regularizers)


def needs_whole_parameters(optimizer: Optimizer, regularizers: Sequence[Any]) -> bool:
    """A subclass that writes its own `update` does not inherit the right to slices."""
    declares = _is_a_rule(optimizer) or not isinstance(optimizer, Rule) or "elementwise" in vars(type(optimizer))
    return not (declares and optimizer.elementwise and all(regularizer.elementwise for regularizer in regularizers))


class Updater:
    """`sum_over_owners` adds a number over ranks whose pieces make up one whole model."""

    def __init__(
        self,
        optimizer: Optimizer,
        pieces: list[Piece],
        dtype: np.dtype,
        sum_over_owners: Callable[[float], float] = float,
    ) -> None:
        self._optimizer, self._sum_over_owners = optimizer, sum_over_owners
        self._rule = optimizer if isinstance(optimizer, Rule) and _is_a_rule(optimizer) else None
        count = 1 + len(self._coefficients())
        paces = {optimizer.pace_of(piece.name) for piece in pieces}
        self._numbers = {pace: np.zeros(count, dtype) for pace in paces}  # the gradient's scale, and the coefficients
        self._pack, self._usual_pace = struct.Struct(f"{count}{dtype.char}").pack_into, Pace()
        self._squares, self._one = np.zeros(1), np.ones((), dtype)
        self._norm, self._step = Tape(Workspace()), Tape(Workspace())
        self._failure: BaseException | None = None
        self._keep, self._undo = Tape(Workspace()), Tape(Workspace())
        self._regularizers = [each for piece in pieces for each in piece.regularizers if each.runs_in_python]
        self._may_fail = runs_users_code(optimizer, self._regularizers)
        if self._may_fail:
            self._record_undoing([array for piece in pieces for array in (piece.weights, *piece.state.values())])
        with self._norm.recording(run=False):
            for piece in pieces if optimizer.clip_norm else ():
                if piece.terms is not piece.gradient:
                    piece.terms = assign(piece.gradient, piece.terms)
                total(square, piece.gradient, self._squares, accumulate=True)
        with self._step.recording(run=False):
            for piece in pieces:
                self._trace(piece)

    @property
    def tapes(self) -> list[Tape]:
        """Those that read the pieces' `terms`."""
        return [self._norm, self._step]

    def _coefficients(self) -> Sequence[float]:
        """The share of the weights that their average takes in, and then the rule's."""
        decay = self._optimizer.average
        intake = 1 - decay if decay and self._optimizer.parameter_step else 1.0
        return intake, *(self._rule.coefficients() if self._rule else ())

    def _record_undoing(self, arrays: list[np.ndarray]) -> None:
        self._copies = [(array, aligned_zeros(array.shape, array.dtype)) for array in arrays]
        with self._keep.recording(run=False):
            for array, copy in self._copies:
                assign(copy, array)
        with self._undo.recording(run=False):
            for array, copy in self._copies:
                assign(array, copy)

    def apply(self, scale: float) -> None:
        """Take a step along `scale` times the gradient, or raise and change nothing. The caller counts it."""
        self.attempt(scale)
        if self._failure:
            self.undo()
            self.raise_failure()

    def attempt(self, scale: float) -> None:
        """Where users' code fails, `raise_failure` says so, and `undo` takes the step back."""
        if limit := self._optimizer.clip_norm:
            self._squares[0] = 0
            self._norm.replay()
            norm = scale * math.sqrt(self._sum_over_owners(float(self._squares[0])))
            scale *= min(1, limit / (norm + 1e-6))
        for pace, numbers in self._numbers.items():
            if pace == self._usual_pace:
                self._pack(numbers.data, 0, scale, *self._coefficients())
            else:
                with self._optimizer.at_pace(pace):
                    self._pack(numbers.data, 0, scale, *self._coefficients())
        if not self._may_fail:
            return self._step.replay()
        self._keep.replay()
        try:
            self._step.replay()
        except Exception as error:
            self._failure = error

    def look_again(self) -> None:
        for regularizer in self._regularizers:
            regularizer.look_again()

    def undo(self) -> None:
        self._undo.replay()

    def _trace(self, piece: Piece) -> None:
        pace = self._optimizer.pace_of(piece.name)
        numbers, state = self._numbers[pace], {key: piece.state[key] for key in self._optimizer.state_names}
        scale, intake, *coefficients = (numbers[index, ...] for index in range(len(numbers)))
        gradient, may_fail = piece.terms, runs_users_code(self._optimizer, piece.regularizers)
        if piece.regularizers or not self._rule:
            update(multiply, (piece.gradient,), gradient, scale)
            gradient, scale = piece.gradient, self._one
        for regularizer in piece.regularizers:
            regularizer.trace_gradient(piece.weights, piece.gradient)
        if self._rule:
            self._rule.trace(piece.name, piece.weights, gradient, scale, list(state.values()), coefficients)
        else:
            host(lambda: self._run_users_update(piece, dict(state), pace))
        for regularizer in piece.regularizers:
            regularizer.trace_projection(piece.weights)
        if self._optimizer.average is not None:
            trace_average(piece.state[AVERAGE], piece.weights, intake)
        if may_fail:
            checksum = total(identity, piece.weights, empty((1,), np.float64))
            host(lambda: None if math.isfinite(checksum[0]) else self._refuse(piece))

    def _run_users_update(self, piece: Piece, state: dict[str, np.ndarray], pace: Pace) -> None:
        with self._optimizer.at_pace(pace):
            returned: Any = self._optimizer.update(piece.weights, piece.gradient, state)  # type: ignore[func-returns-value]
        if returned is not None and returned is not piece.weights:
            raise TypeError(f"{type(self._optimizer).__name__}.update must change weights in place and return nothing")
        for key, array in state.items():
            if key not in piece.state:
                raise KeyError(
                    f"{type(self._optimizer).__name__} must list {key!r} in state_names, so that it is saved"
                )
            if array is not piece.state[key]:
                piece.state[key][...] = array

    def _refuse(self, piece: Piece) -> None:
        raise NonFiniteError(
            f"step {self._optimizer.step + 1} was not taken: the optimizer or a regularizer made {piece.name!r} "
            "NaN or infinite, so it was left as it was, like all other weights"
        )

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
