"""The losses for classification. They work on logits, so no probability is ever rounded to 0 or 1."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import flag, real_number, whole_number
from ..core.errors import ShapeError
from ..core.weights import weights_like
from ..tensor import special
from ..tensor.graph import Shape
from ..tensor.transforms import stop_gradient
from .loss import Loss, batched, fitted

PROBABILITY_TOLERANCE = 0.02


class Classification(Loss):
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

    def _weights_for(self, classes: int) -> tuple[float, ...] | None:
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise ShapeError(f"there are {len(self.class_weights)} class_weights, but {classes} classes")
        return self.class_weights

    def probabilities(self, logits: Any) -> Any:
        raise NotImplementedError

    def value_of_probabilities(self, estimate: Any, target: Any) -> Any:
        """For estimates whose logits are not to be had. Like `value`, it is NaN for a target that it does not take."""
        raise NotImplementedError


def _floored_log(probabilities: Any) -> Any:
    """The floor leaves room for a weight in the gradient, which keeps pointing away from it."""
    limits = np.finfo(probabilities.dtype)
    lift = np.maximum(float(limits.tiny / limits.eps) - probabilities, 0)
    return np.log(probabilities + stop_gradient(lift))


class CrossEntropy(Classification):
    """-Σ target log softmax(estimate) over the last axis; the mean over rows, and over pixels if any.

    Targets are whole-number labels, or probabilities in the estimate's shape. Places whose label is
    `ignored_label`, such as padding, count neither in the loss nor in the metrics.
    """

    normalization = "softmax"

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        class_weights: Any = None,
        from_logits: bool | None = None,
        ignored_label: int | None = None,
    ) -> None:
        super().__init__(label_smoothing=label_smoothing, class_weights=class_weights, from_logits=from_logits)
        self.ignored_label = None if ignored_label is None else whole_number("ignored_label", ignored_label, -(1 << 31))

    def weights_of(self, target: np.ndarray, weights: np.ndarray | None, estimate: Shape) -> np.ndarray | None:
        if self.ignored_label is None or target.shape[1:] == estimate[1:]:
            return weights
        return (target != self.ignored_label) * (1.0 if weights is None else weights_like(weights, target.shape))

    def _unless_ignored(self, values: Any, estimate: Any, target: Any) -> Any:
        if self.ignored_label is None or (labels := fitted(self, estimate, target)).shape == estimate.shape:
            return values
        return np.where(labels[..., None] == self.ignored_label, 0, values)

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
            return
        target = target if self.ignored_label is None else target[target != self.ignored_label]
        if target.dtype.kind == "f" and (wrong := np.isfinite(target) & (target != np.floor(target))).any():
            raise ValueError(
                f"labels must be whole numbers, not fractional like {target[wrong][0]}; for regression use MSE"
            )
        if (wrong := (target < 0) | (target >= np.int64(estimate[-1]))).any():
            raise ValueError(
                f"label {target[wrong][0]:g} is out of range: the model has {estimate[-1]} outputs, "
                f"so labels run from 0 to {estimate[-1] - 1}"
            )

    def _wanted(self, estimate: Any, target: Any) -> tuple[Any, Any]:
        """The targets as probabilities, and whether each row's is valid."""
        target, classes = fitted(self, estimate, target), estimate.shape[-1]
        if target.shape == estimate.shape:
            is_whole = abs(target.sum(-1, keepdims=True) - 1) <= PROBABILITY_TOLERANCE
            return target, is_whole & (target.min(-1, keepdims=True) >= 0)
        labels = target[..., None]
        wanted = (labels == np.arange(classes)).astype(estimate.dtype)
        return wanted, (labels >= 0) & (labels < classes) & (labels == np.floor(labels))

    def _negative_sum(self, logarithms: Any, target: Any) -> Any:
        (wanted, is_valid), classes = self._wanted(logarithms, target), logarithms.shape[-1]
        if self.label_smoothing:
            wanted = wanted * (1 - self.label_smoothing) + self.label_smoothing / classes
        if self.class_weights is not None:
            wanted = wanted * np.array(self.class_weights)
        # A class that is not wanted may have a logit of minus infinity.
        losses = np.where(is_valid, -special.strong_multiply(wanted, logarithms).sum(-1, keepdims=True), np.nan)
        return self._unless_ignored(losses, logarithms, target)

    def value(self, estimate: Any, target: Any) -> Any:
        return self._negative_sum(special.log_softmax(estimate), target)

    def value_of_probabilities(self, estimate: Any, target: Any) -> Any:
        return self._negative_sum(_floored_log(estimate), target)

    def counts(self, estimate: Any, target: Any) -> Any:
        if self.class_weights is None and self.ignored_label is None:
            return None
        counts = np.ones_like(estimate[..., :1])
        if self.class_weights is not None:
            wanted = self._wanted(estimate, target)[0]
            counts = (wanted * np.array(self.class_weights)).sum(-1, keepdims=True) / wanted.sum(-1, keepdims=True)
        return self._unless_ignored(counts, estimate, target)

    def probabilities(self, logits: Any) -> Any:
        return special.softmax(logits)


class BinaryCrossEntropy(Classification):
    """-target log p - (1 - target) log(1 - p) with p = sigmoid(estimate); the mean over all elements.

    `class_weights` is `(weight of 0, weight of 1)`.
    """

    normalization = "sigmoid"

    def check_targets(self, target: np.ndarray, estimate: Shape) -> None:
        if (wrong := (target < 0) | (target > 1)).any():
            raise ValueError(f"BinaryCrossEntropy takes targets from 0 to 1, and {target[wrong][0]:g} is out of range")

    def _weighed(self, if_yes: Any, if_no: Any, target: Any) -> Any:
        target, (negative, positive) = fitted(self, if_yes, target), self._weights_for(2) or (1.0, 1.0)
        smooth = target * (1 - self.label_smoothing) + 0.5 * self.label_smoothing
        losses = special.strong_multiply(if_yes, positive * smooth) + special.strong_multiply(
            if_no, negative * (1 - smooth)
        )
        return np.where((target >= 0) & (target <= 1), losses, np.nan)

    def value(self, estimate: Any, target: Any) -> Any:
        return self._weighed(special.softplus(-estimate), special.softplus(estimate), target)

    def value_of_probabilities(self, estimate: Any, target: Any) -> Any:
        return self._weighed(-_floored_log(estimate), -_floored_log(1 - estimate), target)

    def counts(self, estimate: Any, target: Any) -> Any:
        weights = self._weights_for(2)
        return None if weights is None else weights[0] + (weights[1] - weights[0]) * target

    def probabilities(self, logits: Any) -> Any:
        return special.sigmoid(logits)
