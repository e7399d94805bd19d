"""The activations that a matrix product can apply to a tile while it is in the cache."""

from typing import Any

from . import functions
from .vectors import maximum, where


def relu(x: Any, _slope: Any) -> Any:
    return maximum(x, 0)


def leaky_relu(x: Any, slope: Any) -> Any:
    return where(x < 0, x * slope, x)


def tanh(x: Any, _slope: Any) -> Any:
    return functions.tanh(x)


def sigmoid(x: Any, _slope: Any) -> Any:
    return functions.sigmoid(x)


# Those whose gradient follows from their output, so that their input need not be kept.
FUSABLE = (None, relu, leaky_relu, tanh, sigmoid)
