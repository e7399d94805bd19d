"""The regularizers as a term of the function that a line search descends: a value, and its gradient."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...costs.regularizers import L1, L2, Regularizer, _Penalized
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import Workspace


def value_function(regularizer: Regularizer) -> Callable[[np.ndarray], object]:
    """Its result is summed."""
    match regularizer:
        case L2():
            return lambda weights: regularizer.strength / 2 * np.square(weights, dtype=np.float64)
        case L1():
            return lambda weights: regularizer.strength * np.abs(weights, dtype=np.float64)
        case _Penalized():
            return lambda weights: regularizer.penalty(weights.copy())
    if type(regularizer).project is not Regularizer.project:
        raise ValueError(
            f"LBFGS cannot keep to the constraint {regularizer!r}, since its steps follow straight lines; "
            "make it a penalty, or use another optimizer"
        )
    if not hasattr(regularizer, "value"):
        raise ValueError(
            f"LBFGS needs the penalty of {regularizer!r} as well as its gradient; give the class a method "
            "value(weights), or use a function of the weights as the regularizer"
        )
    return regularizer.value


class Penalties:
    """Of the parameters in `weights`. Those that are frozen would add a constant."""

    def __init__(
        self,
        regularizers: Mapping[str, Sequence[Regularizer]],
        weights: Mapping[str, np.ndarray],
        gradients: Mapping[str, np.ndarray],
    ) -> None:
        applied = [(each, name) for name in weights for each in regularizers.get(name, ())]
        self._values = [(value_function(each), weights[name]) for each, name in applied]
        self._in_python, self._add = [each for each, _ in applied if each.runs_in_python], Tape(Workspace())
        self.may_fail = bool(self._in_python)
        with self._add.recording(run=False):
            for each, name in applied:
                each.trace_gradient(weights[name], gradients[name])

    def look_again(self) -> None:
        for regularizer in self._in_python:
            regularizer.look_again()

    def add(self) -> float:
        """Add their gradients to `gradients`, and return their sum."""
        self._add.replay()
        return sum(float(np.sum(np.asarray(value(weights)))) for value, weights in self._values)
