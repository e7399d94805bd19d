"""The losses for classification. They work on logits, so no probability is ever rounded to 0 or 1."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import flag, real_number
from ..core.errors import ShapeError
from ..kernels import functions
from ..kernels.activations import sigmoid
from ..kernels.elementwise import apply, formula, update
from ..kernels.runtime.tape import empty, host
from ..kernels.softmax import PROBABILITY_TOLERANCE, cross_entropy, softmax
from ..kernels.vectors import where
from .loss import BuiltInLoss, Measurement, Shape, batched, gradient_scale


class Classification(BuiltInLoss):
    """`class_weights` weighs each class, and the cost is normalised by the global batch's weight.

    `Cost` sees whether the model ends in the loss's own normalization; `from_logits` overrides that.
    """

    normalization: ClassVar[str]

    def __init__(
        self, *, label_smoothing: float = 0.0, class_weights: Any = None, from_logits: bool | None = None
    ) -> None:
        self.label_smoothing = real_number("label_smoothing", label_smoothing, least=0, below=1)
        self.from_logits = None if from_logits is None else flag("from_logits", from_logits)
        self.class_weights = None
        if class_weights is not None:
            if isinstance(class_weights, Mapping) or not isinstance(class_weights, Iterable):
                raise TypeError("class_weights is a list with one weight for each class, in the order of the labels")
            self.class_weights = tuple(real_number("each class weight", weight, least=0) for weight in class_weights)
            if not any(self.class_weights):
                raise ValueError("class_weights must have a weight above 0")
            if self.normalization == "sigmoid":
                self._weights_for(2)

    def _weights_for(self, classes: int) -> tuple[float, ...]:
        if self.class_weights and len(self.class_weights) != classes:
            raise ShapeError(f"there are {len(self.class_weights)} class_weights, but {classes} classes")
        return self.class_weights or (1.0,) * classes

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _log_terms(self, estimate: np.ndarray, target: np.ndarray) -> tuple[Any, Any, Any]:
        """For estimates that are probabilities already: losses, their gradient, and counts."""
        raise NotImplementedError

    def measure_probabilities(self, estimate: np.ndarray, target: np.ndarray, rows: int) -> Measurement:
        shape = estimate.shape if self.normalization == "sigmoid" else (*estimate.shape[:-1], 1)
        losses, gradient, counts = (empty(each, estimate.dtype) for each in (shape, estimate.shape, shape))

        def compute() -> None:
            if estimate.size and (estimate.min() < 0 or estimate.max() > 1 + PROBABILITY_TOLERANCE):
                raise ValueError(
                    f"{type(self).__name__} expected probabilities, but got {estimate.min()} to {estimate.max()}"
                )
            self.check_targets(target, estimate.shape)
            losses[...], gradient[...], counts[...] = self._log_terms(estimate, target)
            np.multiply(gradient, gradient_scale(shape, rows), out=gradient)

        host(compute)
        return Measurement(losses, gradient, counts if self.class_weights else None)


def _negative_log(probabilities: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    limits = np.finfo(probabilities.dtype)
    floored = np.clip(probabilities, limits.tiny / limits.eps, 1)  # leaves room for a weight in the gradient
    return -weights * np.log(floored), -weights / floored


class CrossEntropy(Classification):
    """-Σ target log softmax(estimate) over the last axis; the mean over rows, and over pixels if any.

    Targets are whole-number labels, or probabilities in the estimate's shape.
    """

    normalization = "softmax"

    def target_shape(self, estimate: Shape, target: Shape) -> Shape:
        if len(estimate) < 2 or estimate[-1] < 2:
            raise ShapeError(
                f"CrossEntropy needs an output for each class, but the model gives {batched(estimate)}; "
                "use two outputs, or BinaryCrossEntropy"
            )
        self._weights_for(estimate[-1])
        if target == estimate or target == estimate[:-1]:
            return target
        if target == (*estimate[:-1], 1):
            return estimate[:-1]
        raise ShapeError(
            f"the model gives shape {batched(estimate)}, so the targets must be labels of shape "
            f"{batched(estimate[:-1])} or probabilities of the model's shape, not {batched(target)}"
        )

    def check_targets(self, target: np.ndarray, estimate: Shape) -> None:
        if target.shape[1:] == estimate[1:]:
            sums = target.sum(-1, dtype=np.float64)
            if (wrong := (abs(sums - 1) > PROBABILITY_TOLERANCE) | (target.min(-1) < 0)).any():
                raise ValueError(
                    f"each row of target probabilities must be non-negative and sum to 1, unlike {target[wrong][0]}"
                )
        elif target.dtype.kind == "f" and (wrong := np.isfinite(target) & (target != np.floor(target))).any():
            raise ValueError(
                f"labels must be whole numbers, not fractional like {target[wrong][0]}; for regression use MSE"
            )
        elif (wrong := (target < 0) | (target >= np.int64(estimate[-1]))).any():
            raise ValueError(
                f"label {target[wrong][0]:g} is out of range: the model has {estimate[-1]} outputs, "
                f"so labels run from 0 to {estimate[-1] - 1}"
            )

    def measure(self, estimate: np.ndarray, target: np.ndarray, rows: int) -> Measurement:
        weights = np.array(self._weights_for(estimate.shape[-1]), estimate.dtype)
        scale = gradient_scale(estimate.shape[:-1], rows)
        losses, counts, gradient = cross_entropy(estimate, target, weights, self.label_smoothing, scale)
        return Measurement(losses, gradient, counts if self.class_weights else None)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits)

    def _log_terms(self, estimate: np.ndarray, target: np.ndarray) -> tuple[Any, Any, Any]:
        classes = estimate.shape[-1]
        wanted = target if target.shape == estimate.shape else target[..., None] == np.arange(classes)
        weights = np.array(self._weights_for(classes))
        losses, gradient = _negative_log(
            estimate, weights * (wanted * (1 - self.label_smoothing) + self.label_smoothing / classes)
        )
        return (
            losses.sum(-1, keepdims=True),
            gradient,
            (weights * wanted).sum(-1, keepdims=True) / wanted.sum(-1, keepdims=True),
        )


def _binary_weights(target: Any, smoothing: Any, negative: Any, positive: Any) -> Any:
    """The weights of the losses for a yes and for a no, and the element's count."""
    smooth = target * (1 - smoothing) + 0.5 * smoothing
    return positive * smooth, negative * (1 - smooth), negative + (positive - negative) * target


@formula
def _binary_terms(logit: Any, target: Any, scale: Any, *settings: Any) -> Any:
    yes, no, count = _binary_weights(target, *settings)
    loss = yes * functions.softplus(-logit) + no * functions.softplus(logit)
    gradient = no * functions.sigmoid(logit) - yes * functions.sigmoid(-logit)
    return where((target >= 0) & (target <= 1), loss, math.nan), scale * gradient, count


class BinaryCrossEntropy(Classification):
    """-target log p - (1 - target) log(1 - p) with p = sigmoid(estimate); the mean over all elements.

    `class_weights` is `(weight of 0, weight of 1)`.
    """

    normalization = "sigmoid"

    def check_targets(self, target: np.ndarray, estimate: Shape) -> None:
        if (wrong := (target < 0) | (target > 1)).any():
            raise ValueError(f"BinaryCrossEntropy takes targets from 0 to 1, and {target[wrong][0]:g} is out of range")

    def measure(self, estimate: np.ndarray, target: np.ndarray, rows: int) -> Measurement:
        losses, gradient, counts = outputs = tuple(empty(estimate.shape, estimate.dtype) for _ in range(3))
        scale = gradient_scale(estimate.shape, rows)
        update(_binary_terms, outputs, estimate, target, scale, self.label_smoothing, *self._weights_for(2))
        return Measurement(losses, gradient, counts if self.class_weights else None)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return apply(sigmoid, logits, 0.0)

    def _log_terms(self, estimate: np.ndarray, target: np.ndarray) -> tuple[Any, Any, Any]:
        yes, no, counts = _binary_weights(target, self.label_smoothing, *self._weights_for(2))
        (yes_loss, yes_slope), (no_loss, no_slope) = _negative_log(estimate, yes), _negative_log(1 - estimate, no)
        return yes_loss + no_loss, yes_slope - no_slope, counts
