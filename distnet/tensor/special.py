"""Functions that NumPy lacks, for stand-ins and for real arrays alike."""

from functools import partial
from typing import Any

import numpy as np

from . import primitives as p
from .array import Array
from .maps import MAPS
from .operands import nodes_of
from .stand_in import StandIn
from .transforms import stop_gradient


def _mapped(name: str, x: Any, *settings: Any) -> Any:
    if any(isinstance(each, StandIn) for each in (x, *settings)):
        return Array(p.apply(name, *nodes_of(x, *settings, as_float=True)))
    return MAPS[name].evaluate(x, *settings)


sigmoid, softplus, ndtr = (partial(_mapped, name) for name in ("sigmoid", "softplus", "ndtr"))
leaky_relu, strong_multiply = partial(_mapped, "leaky_relu"), partial(_mapped, "strong_multiply")


def _below_peak(x: Any) -> Any:
    return x - stop_gradient(x).max(-1, keepdims=True)


def softmax(x: Any) -> Any:
    grown = np.exp(_below_peak(x))
    return grown / grown.sum(-1, keepdims=True)


def log_softmax(x: Any) -> Any:
    shifted = _below_peak(x)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
