"""The activations that a matrix product can apply to a tile while it is in the cache."""

from typing import Any

from . import functions
from .runtime.tracing import Variable, traced, when
from .vectors import maximum, where


@traced
def relu(x: Any, _slope: Any) -> Any:
    return maximum(x, 0)


@traced
def leaky_relu(x: Any, slope: Any) -> Any:
    return where(x < 0, x * slope, x)


@traced
def tanh(x: Any, _slope: Any) -> Any:
    return functions.tanh(x)


@traced
def sigmoid(x: Any, _slope: Any) -> Any:
    return functions.sigmoid(x)


FUSABLE = (None, relu, leaky_relu, tanh, sigmoid)


@traced
def activate(choice: Any, x: Any, slope: Any) -> Any:
    """`FUSABLE[choice]`, chosen at run time so that one compiled product serves them all."""
    result = Variable(x)
    for number, activation in enumerate(FUSABLE):
        if activation:
            with when(choice == number):
                result.value = activation(x, slope)
    return result.value
