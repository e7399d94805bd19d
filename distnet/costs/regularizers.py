"""Penalties and constraints on one parameter."""

from typing import Any, ClassVar

import numpy as np

from ..core.arguments import real_number
from ..core.errors import ShapeError
from ..core.settings import describe
from ..core.tree import Watched
from ..kernels.elementwise import Summed, formula, multiply, sum_columns, update
from ..kernels.functions import sign, sqrt
from ..kernels.runtime.tape import empty, host
from ..kernels.totals import square
from ..kernels.vectors import minimum


class Regularizer:
    """A subclass writes `gradient`, for a penalty, or `project`, for a constraint, or both."""

    elementwise: ClassVar[bool] = False  # if true, it may be given any flat slice of a parameter
    is_built_in: ClassVar[bool] = False

    def gradient(self, weights: np.ndarray) -> Any:
        """What to add to the parameter's gradient, once a step."""
        return 0.0

    def project(self, weights: np.ndarray) -> None:
        """Change the parameter in place after each step."""

    def trace_gradient(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        def add() -> None:
            penalty = self.gradient(weights)
            if np.ndim(penalty) and np.shape(penalty) != weights.shape:
                raise ShapeError(f"{self!r} gave a gradient of shape {np.shape(penalty)} for {weights.shape}")
            np.add(gradient, penalty, out=gradient)

        host(add)

    def trace_projection(self, weights: np.ndarray) -> None:
        host(lambda: self.project(weights))

    def __repr__(self) -> str:
        return describe(self)


class _BuiltIn(Watched, Regularizer):
    is_built_in = True

    def __init_subclass__(cls) -> None:
        if vars(cls).keys() & {"gradient", "project"}:
            raise TypeError("to write gradient or project, subclass dn.Regularizer")

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        weights = np.require(weights, np.result_type(weights, np.float32), "C")
        self.trace_gradient(weights, penalty := np.zeros_like(weights))
        return penalty

    def project(self, weights: np.ndarray) -> None:
        self.trace_projection(weights)

    def trace_gradient(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        pass

    def trace_projection(self, weights: np.ndarray) -> None:
        pass


class _Penalty(_BuiltIn):
    elementwise = True
    add_penalty: ClassVar[Any]

    def __init__(self, strength: float) -> None:
        self.strength = real_number("strength", strength, least=0)

    def trace_gradient(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        update(self.add_penalty, (gradient,), gradient, weights, self.strength)


class L2(_Penalty):
    """Adds `strength * w` to the gradient."""

    @staticmethod
    @formula
    def add_penalty(g: Any, w: Any, strength: Any) -> Any:
        return g + strength * w


class L1(_Penalty):
    """Adds `strength * sign(w)` to the gradient."""

    @staticmethod
    @formula
    def add_penalty(g: Any, w: Any, strength: Any) -> Any:
        return g + strength * sign(w)


@formula
def _shrink_factor(squares: Any, limit: Any) -> Any:
    return minimum(limit / sqrt(squares), 1)


class MaxNorm(_BuiltIn):
    """After each step, shrink the weights into each output (the last axis) to a norm of at most `limit`."""

    def __init__(self, limit: float) -> None:
        self.limit = real_number("limit", limit, above=0)

    def trace_projection(self, weights: np.ndarray) -> None:
        by_output = weights if weights.ndim > 1 else weights.reshape(-1, 1)
        factors = empty(by_output.shape[-1:], weights.dtype)
        update(_shrink_factor, (factors,), Summed(sum_columns(square, by_output).terms[:, 0]), self.limit)
        update(multiply, (by_output,), by_output, factors)
