"""The loss protocol, and the losses for regression."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import real_number
from ..core.errors import ShapeError
from ..core.foreign import own_copy
from ..core.settings import describe
from ..core.tree import Watched
from ..kernels.elementwise import formula, update
from ..kernels.functions import sign
from ..kernels.runtime.tape import empty, host
from ..kernels.vectors import maximum, minimum

Shape = tuple[int, ...]


@dataclass
class Measurement:
    """The cost is `losses.sum() / counts.sum()`, where no counts means all ones."""

    losses: np.ndarray
    gradient: np.ndarray  # of losses.sum() / losses[0].size / rows
    counts: np.ndarray | None = None


class Loss:
    """A subclass writes `value` and `gradient`. The library averages, weights and shares them."""

    # Set to False for targets that need not have the estimate's shape, such as labels.
    matching_shapes: ClassVar[bool] = True

    def value(self, estimate: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The loss of each row, or of each element, with the batch axis first."""
        raise NotImplementedError(f"{type(self).__name__} must define value(estimate, target)")

    def gradient(self, estimate: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The derivative of `value(estimate, target).sum()` by the estimate."""
        raise NotImplementedError(f"{type(self).__name__} must define gradient(estimate, target)")

    def target_type(self, given: np.dtype, model: np.dtype) -> np.dtype:
        return np.dtype(np.int64) if given.kind in "iu" and not self.matching_shapes else model

    def target_shape(self, estimate: Shape, target: Shape) -> Shape:
        """The shape to read the targets in. Raises if they cannot belong to such estimates."""
        if not self.matching_shapes or target == estimate:
            return target
        if (*target, 1) == estimate or (target == (*estimate, 1) and len(estimate) == 1):
            return estimate
        hint = "" if isinstance(self, BuiltInLoss) else " (a loss that expects this sets matching_shapes = False)"
        raise ShapeError(
            f"the model gives shape {batched(estimate)}, but the targets have shape {batched(target)}{hint}"
        )

    def check_targets(self, target: np.ndarray, estimate: Shape) -> None:
        """Raise if the loss is not defined for these values."""

    def measure(self, estimate: np.ndarray, target: np.ndarray, rows: int) -> Measurement:
        """Launch what computes the losses of some of a batch's `rows` rows, so that a tape can record it."""

        def values() -> np.ndarray:
            losses = np.asarray(self.value(own_copy(estimate), own_copy(target)))
            if losses.shape[:1] != estimate.shape[:1]:
                raise ShapeError(f"{type(self).__name__}.value must give a loss for each row, not shape {losses.shape}")
            return losses

        first = [values()]
        result = Measurement(empty(first[0].shape, estimate.dtype), empty(estimate.shape, estimate.dtype))
        scale = gradient_scale(result.losses.shape, rows)

        def compute() -> None:
            result.losses[...] = first.pop() if first else values()
            gradient = self.gradient(own_copy(estimate), own_copy(target))
            if np.shape(gradient) != estimate.shape:
                raise ShapeError(
                    f"{type(self).__name__}.gradient must have shape {estimate.shape}, not {np.shape(gradient)}"
                )
            np.multiply(gradient, scale, out=result.gradient)

        host(compute)
        return Measurement(result.losses, result.gradient)

    def __repr__(self) -> str:
        return describe(self)


def batched(shape: Shape) -> str:
    return f"({', '.join(['batch', *map(str, shape[1:])])}{',' * (len(shape) == 1)})"


def gradient_scale(losses: Shape, rows: int) -> float:
    return 1 / max(1, rows * math.prod(losses[1:]))


class BuiltInLoss(Watched, Loss):
    """Writes `measure` as kernels; `value` and `gradient` follow from it."""

    def __init_subclass__(cls) -> None:
        if vars(cls).keys() & {"value", "gradient"}:
            raise TypeError("to write value and gradient, subclass dn.Loss; it may call a built-in loss's")

    def _measured(self, estimate: Any, target: Any) -> Measurement:
        estimate = np.ascontiguousarray(estimate, np.result_type(np.asarray(estimate), np.float32))
        shape = self.target_shape(estimate.shape, np.shape(target))
        return self.measure(estimate, np.ascontiguousarray(target, estimate.dtype).reshape(shape), 1)

    def value(self, estimate: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self._measured(estimate, target).losses

    def gradient(self, estimate: np.ndarray, target: np.ndarray) -> np.ndarray:
        measured = self._measured(estimate, target)
        return measured.gradient * math.prod(measured.losses.shape[1:])


class _Regression(BuiltInLoss):
    terms: ClassVar[Any]  # (estimate, target, scale, delta) -> loss, scale * gradient
    delta = 0.0

    def measure(self, estimate: np.ndarray, target: np.ndarray, rows: int) -> Measurement:
        outputs = empty(estimate.shape, estimate.dtype), empty(estimate.shape, estimate.dtype)
        update(self.terms, outputs, estimate, target, gradient_scale(estimate.shape, rows), self.delta)
        return Measurement(*outputs)


class MSE(_Regression):
    """The mean of (estimate - target)² over all elements."""

    @staticmethod
    @formula
    def terms(estimate: Any, target: Any, scale: Any, _delta: Any) -> Any:
        error = estimate - target
        return error * error, 2 * scale * error


class MAE(_Regression):
    """The mean of |estimate - target| over all elements."""

    @staticmethod
    @formula
    def terms(estimate: Any, target: Any, scale: Any, _delta: Any) -> Any:
        return abs(estimate - target), scale * sign(estimate - target)


class Huber(_Regression):
    """Half the squared error up to `delta`, and a straight line beyond."""

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = real_number("delta", delta, above=0)

    @staticmethod
    @formula
    def terms(estimate: Any, target: Any, scale: Any, delta: Any) -> Any:
        error = estimate - target
        clipped = minimum(maximum(error, -delta), delta)
        return clipped * (error - 0.5 * clipped), scale * clipped
