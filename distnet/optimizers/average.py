"""The exponential average of the weights, and how it takes their place in a model for a while."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..kernels.elementwise import Operand, formula, update
from ..kernels.vectors import where

AVERAGE = "average"
TRAINED = "trained"  # in a parameter's state while the model holds its average: the weights that training goes on from


@formula
def _taken_in(average: Any, weights: Any, intake: Any) -> Any:
    return where(intake < 1, average + intake * (weights - average), weights)


def trace_average(average: np.ndarray, weights: np.ndarray, intake: Operand) -> None:
    update(_taken_in, (average,), average, weights, intake)


def put_back(weights: np.ndarray, average: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Swap `trained` into `weights`, which were given `average`. A value that was set since then stays, in both.

    Returns the new average.
    """
    shown = weights.copy()
    np.copyto(weights, trained, where=shown == average.astype(weights.dtype, copy=False))
    return shown


def resume_training(
    state: dict[str, dict[str, np.ndarray]], parameters: Mapping[str, np.ndarray], keeps_average: bool
) -> None:
    """Give `parameters` their trained weights again. The others, being frozen, are their own average."""
    for name, arrays in state.items():
        trained = arrays.pop(TRAINED, None)
        if name not in parameters:
            arrays.pop(AVERAGE, None)
        elif trained is not None and AVERAGE in arrays and trained.shape == parameters[name].shape:
            arrays[AVERAGE] = put_back(parameters[name], arrays[AVERAGE], trained)
    for name, weights in parameters.items() if keeps_average else ():
        if AVERAGE not in state.setdefault(name, {}):
            state[name][AVERAGE] = weights.copy()
