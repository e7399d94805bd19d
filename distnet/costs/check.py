"""Compare backpropagation with finite differences."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

_STEP = 1e-6
_NOISE = 1e-4  # times the cost: a gradient below this is compared absolutely


def _in_float64(cost: Any) -> Any:
    """float32 leaves a difference quotient two or three digits, too few to tell right from wrong."""
    cost = copy.deepcopy(cost)
    cost.estimator.astype(np.float64)
    cost.scorer.astype(np.float64)
    return cost


def central_differences(cost: Any, x: Any, y: Any, sample_weight: Any, training: bool) -> dict[str, np.ndarray]:
    dtype, precise, gradients = cost.estimator.dtype, _in_float64(cost), {}
    for name, values in precise.estimator.parameters.items():
        gradients[name] = np.zeros(values.shape, dtype)
        for index in np.ndindex(values.shape):
            centre = values[index]
            step, costs = _STEP * max(1, abs(centre)), []
            for moved in (centre + step, centre - step):
                values[index] = moved
                costs.append(precise.value(x, y, sample_weight=sample_weight, training=training))
            values[index] = centre
            gradients[name][index] = (costs[0] - costs[1]) / (2 * step)
    return gradients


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
    cost: Any, x: Any, y: Any, *, sample_weight: Any = None, training: bool = True, tolerance: float = 1e-4
) -> GradientCheck:
    """Check `cost.gradients` on a float64 copy of the model. Each value costs two passes, so keep it small."""
    precise = _in_float64(cost)
    if not precise.estimator.parameters:
        raise ValueError("the model has no parameters to check; put a dn.Dense before the layer")
    settings = {"sample_weight": sample_weight, "training": training}
    found, expected = precise.gradients(x, y, **settings), precise.numerical_gradients(x, y, **settings)
    floor = _NOISE * abs(precise.value(x, y, **settings)) + np.finfo(np.float64).tiny

    def error(name: str) -> float:
        size = max(abs(found[name]).max(initial=floor), abs(expected[name]).max(initial=floor))
        return float(np.nan_to_num(abs(found[name] - expected[name]).max(initial=0) / size, nan=np.inf))

    return GradientCheck({name: error(name) for name in found}, tolerance)
