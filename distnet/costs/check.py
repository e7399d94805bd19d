"""Compare backpropagation with finite differences.

Both run in float64: float32 leaves a difference quotient two or three digits, too few to tell right from wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arguments import real_number
from ..core.conversion import in_float64

_STEP = 1e-6
_NOISE = 1e-4  # times the cost: a gradient below this is compared absolutely


def _slopes(values: np.ndarray, cost: Callable[[], float]) -> np.ndarray:
    """The cost's slope to the left of each value, and to its right."""
    slopes, level = np.zeros((2, *values.shape)), cost()
    for index in np.ndindex(values.shape):
        centre = values[index]
        try:
            for side, sign in enumerate((-1, 1)):
                values[index] = centre + sign * _STEP * max(1.0, abs(float(centre)))
                slopes[side, *index] = (cost() - level) / (values[index] - centre)
        finally:
            values[index] = centre
    return slopes


def central_differences(cost: Any, x: Any, y: Any, **settings: Any) -> dict[str, np.ndarray]:
    dtype = cost.trainable.dtype
    with in_float64(cost.trainable):
        return {
            name: np.asarray(_slopes(values, lambda: cost.value(x, y, **settings)).mean(0), dtype)
            for name, values in cost.trainable.parameters.items()
        }


@dataclass(frozen=True)
class GradientCheck:
    """True if every parameter is within `tolerance`. `errors` are relative to each one's largest gradient."""

    errors: dict[str, float]
    tolerance: float

    @property
    def parameter(self) -> str:
        """The worst one."""
        return max(self.errors, key=self.errors.__getitem__)

    @property
    def error(self) -> float:
        return self.errors[self.parameter]

    def __bool__(self) -> bool:
        return self.error <= self.tolerance

    def __repr__(self) -> str:
        verdict = "agree" if self else "DO NOT agree"
        return (
            f"gradients {verdict}: the worst parameter is {self.parameter!r}, with a relative error of {self.error:.1e}"
        )


def check_gradients(
    cost: Any, x: Any, y: Any = None, *, sample_weight: Any = None, training: bool = True, tolerance: float = 1e-4
) -> GradientCheck:
    """Check `cost.gradients`, leaving the model as it was. Each value costs two passes, so keep it small.

    At a kink, such as a ReLU whose input is exactly 0, any slope between the left and the right one is right.
    """
    tolerance, model = real_number("tolerance", tolerance, above=0), cost.trainable
    if not model.parameters:
        raise ValueError("the model has no parameters to check; put a dn.Dense before the layer")
    settings, errors = {"sample_weight": sample_weight, "training": training}, {}
    with in_float64(model):
        floor = _NOISE * abs(cost.value(x, y, **settings)) + np.finfo(np.float64).tiny
        for name, found in cost.gradients(x, y, **settings).items():
            slopes = _slopes(model.parameters[name], lambda: cost.value(x, y, **settings))
            expected = np.clip(found, slopes.min(0), slopes.max(0))
            size = np.abs([found, expected]).max(initial=floor)
            errors[name] = float(np.nan_to_num(abs(found - expected).max(initial=0) / size, nan=np.inf))
    return GradientCheck(errors, tolerance)
