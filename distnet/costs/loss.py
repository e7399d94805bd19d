"""The loss protocol, and the losses for regression."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import real_number
from ..core.errors import ShapeError
from ..core.function import ParametricFunction
from ..core.settings import describe
from ..tensor.graph import Shape


class Loss:
    """A subclass writes `value` in NumPy. distnet differentiates, averages, weights and shares it.

    It may set `self.parameters`, which are then trained with the model's. Where `value` cannot be traced, the
    subclass writes `gradient` too.
    """

    # Set to False for targets that need not have the estimate's shape, such as labels.
    matching_shapes: ClassVar[bool] = True

    def value(self, estimate: Any, target: Any) -> Any:
        """The loss of each row, or of each element, with the batch axis first."""
        raise NotImplementedError(f"{type(self).__name__} must define value(estimate, target)")

    def gradient(self, estimate: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The derivative of `value(estimate, target).sum()` by the estimate."""
        estimate, target = np.asarray(estimate), np.asarray(target)
        function = _Valued(self).astype(np.result_type(estimate, np.float32))
        x = estimate, target.reshape(self.target_shape(estimate.shape, target.shape))
        return function.gradients(x, np.ones_like(function.output(x)))[0][0]

    def counts(self, _estimate: Any, _target: Any) -> Any:
        """What each value counts for in the mean, or None for 1."""
        return None

    def prediction(self, estimate: Any) -> Any:
        """The part of the estimate that metrics compare with the targets."""
        return estimate

    def weights_of(self, _target: np.ndarray, weights: np.ndarray | None, _estimate: Shape) -> np.ndarray | None:
        """The weights for metrics: those given, with 0 for the targets that the loss leaves out."""
        return weights

    @property
    def brings_gradient(self) -> bool:
        """Whether the class that writes `value` writes `gradient` too, or a later one does."""
        written = (vars(kind).keys() & {"value", "gradient"} for kind in type(self).__mro__ if kind is not Loss)
        return "gradient" in next(filter(None, written), ())

    def target_type(self, given: np.dtype, model: np.dtype) -> np.dtype:
        return np.dtype(np.int64) if given.kind in "iu" and not self.matching_shapes else model

    def target_shape(self, estimate: Shape, target: Shape) -> Shape:
        """The shape to read the targets in. Raises if they cannot belong to such estimates."""
        if not self.matching_shapes or target == estimate:
            return target
        if _lacks_last_axis(estimate, target):
            return estimate
        is_own = not type(self).__module__.startswith("distnet.")
        hint = " (a loss that expects this sets matching_shapes = False)" * is_own
        raise ShapeError(
            f"the model gives shape {batched(estimate)}, but the targets have shape {batched(target)}{hint}"
        )

    def check_targets(self, target: np.ndarray, estimate: Shape) -> None:
        """Raise if the loss is not defined for these values."""

    def __repr__(self) -> str:
        return describe(self)


def _lacks_last_axis(estimate: Shape, target: Shape) -> bool:
    return (*target, 1) == estimate or (target == (*estimate, 1) and len(estimate) == 1)


def batched(shape: Shape) -> str:
    return f"({', '.join(['batch', *map(str, shape[1:])])}{',' * (len(shape) == 1)})"


class _Valued(ParametricFunction):
    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def compute(self, x: Any) -> Any:
        return self.loss.value(*x)


class WithOwnGradient(ParametricFunction):
    """A loss that writes `gradient`, as an opaque layer from `(estimate, target)` to its values."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def output(self, x: Any) -> Any:
        losses = np.asarray(self.loss.value(*x))
        if losses.shape[:1] != x[0].shape[:1]:
            raise ShapeError(f"{self!r}.value must give a loss for each row, not shape {losses.shape}")
        return losses.astype(x[0].dtype)

    def gradients(self, x: Any, output_gradient: Any) -> Any:
        shape, gradient = x[0].shape, self.loss.gradient(*x)
        if np.shape(gradient) != shape:
            raise ShapeError(f"{self!r}.gradient must have shape {shape}, not {np.shape(gradient)}")
        weights = output_gradient
        while weights.shape != shape[: weights.ndim]:
            weights = weights.mean(-1)
        weights = weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))
        return (np.where(weights == 0, 0, gradient) * weights, None), {}

    def __repr__(self) -> str:
        return type(self.loss).__name__


class FunctionLoss(Loss):
    """A plain function `(estimate, target) -> losses`. Targets `(n,)` suit estimates `(n, 1)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.value = function  # type: ignore[method-assign]

    def target_type(self, given: np.dtype, model: np.dtype) -> np.dtype:
        return given

    def target_shape(self, estimate: Shape, target: Shape) -> Shape:
        return estimate if _lacks_last_axis(estimate, target) else target

    def __repr__(self) -> str:
        return describe(self.value)


class MSE(Loss):
    """The mean of (estimate - target)² over all elements."""

    def value(self, estimate: Any, target: Any) -> Any:
        return np.square(estimate - fitted(self, estimate, target))


class MAE(Loss):
    """The mean of |estimate - target| over all elements."""

    def value(self, estimate: Any, target: Any) -> Any:
        return abs(estimate - fitted(self, estimate, target))


class Huber(Loss):
    """Half the squared error up to `delta`, and a straight line beyond."""

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = real_number("delta", delta, above=0)

    def value(self, estimate: Any, target: Any) -> Any:
        size = abs(error := estimate - fitted(self, estimate, target))
        return np.where(size <= self.delta, 0.5 * np.square(error), self.delta * (size - 0.5 * self.delta))


class GaussianLikelihood(Loss):
    """The mean of -log N(target; mean, variance), with its constant, over all elements.

    The last axis of the estimate holds the means and then the logarithms of the variances, so it is twice the
    targets'. Metrics get the means.
    """

    def target_shape(self, estimate: Shape, target: Shape) -> Shape:
        if len(estimate) > 1 and estimate[-1] % 2 == 0:
            means = (*estimate[:-1], estimate[-1] // 2)
            if means in (target, (*target, 1)):
                return means
        raise ShapeError(
            f"GaussianLikelihood needs a mean and a log variance for each of the targets {batched(target)}, so a last "
            f"axis twice as long, but the model gives {batched(estimate)}"
        )

    def prediction(self, estimate: Any) -> Any:
        return np.split(estimate, 2, -1)[0]

    def value(self, estimate: Any, target: Any) -> Any:
        target, (mean, log_variance) = fitted(self, estimate, target), np.split(estimate, 2, -1)
        return 0.5 * (np.square(mean - target) * np.exp(-log_variance) + log_variance + math.log(2 * math.pi))


def fitted(loss: Loss, estimate: Any, target: Any) -> Any:
    """The targets in the shape that the loss reads them in."""
    return np.reshape(target, loss.target_shape(np.shape(estimate), np.shape(target)))
