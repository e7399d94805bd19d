"""A model tied to a loss and to regularizers."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arguments import flag, instance
from ..core.arrays import Batch, as_input, like_batch, members, numeric, row_count, shape_of
from ..core.context import Context
from ..core.differentiation import Arrays, differentiate
from ..core.errors import ShapeError
from ..core.function import ParametricFunction
from ..core.inference import dtype_of
from ..core.layer import Layer
from ..core.settings import describe_model
from ..core.tree import matching
from ..kernels.elementwise import add, apply, assign, formula, identity, multiply, update
from ..kernels.runtime.tape import empty
from ..kernels.totals import total
from ..kernels.vectors import where
from ..optimizers.optimizer import Optimizer
from .check import central_differences
from .cross_entropy import Classification, CrossEntropy
from .descent import Descent
from .loss import BuiltInLoss, Loss, Shape, batched
from .regularizers import Regularizer


@formula
def _weighted(losses: Any, weights: Any) -> Any:
    return where(weights >= 0, losses * weights, math.nan)


class Cost:
    """`regularizers` maps a parameter's name, or a glob, to a regularizer or a list of them."""

    def __init__(
        self,
        estimator: ParametricFunction,
        loss: Loss,
        regularizers: Mapping[str, Any] | None = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        self.estimator = instance("estimator", estimator, ParametricFunction, "dn.Sequential(...)")
        self.loss = instance("loss", loss, Loss, "dn.MSE()")
        if not isinstance(regularizers, Mapping | None):
            raise TypeError('regularizers must map names to regularizers, as in {"*.weight": dn.L2(1e-4)}')
        self.regularizers: dict[str, list[Regularizer]] = {}
        for pattern, given in (regularizers or {}).items():
            each = [
                instance("a regularizer", item, Regularizer, "dn.L2(1e-4)")
                for item in (given if isinstance(given, list | tuple) else [given])
            ]
            for name in matching(estimator.parameters, pattern, "regularizers"):
                self.regularizers.setdefault(name, []).extend(each)

        # `scorer` is what training runs: the estimator, less a final layer that the loss does itself.
        self.scorer: ParametricFunction = estimator
        self.estimates_probabilities = self.assumes_logits = False
        if isinstance(loss, Classification):
            from_logits = loss.from_logits if from_logits is None else flag("from_logits", from_logits)
            shorter = None if from_logits else estimator.without_final(loss.normalization)
            self.scorer = estimator if shorter is None else shorter
            self.estimates_probabilities = shorter is not None or from_logits is False
            self.assumes_logits = shorter is None and from_logits is None

    @property
    def scores_probabilities(self) -> bool:
        return self.estimates_probabilities and self.scorer is self.estimator

    @property
    def all_regularizers(self) -> list[Regularizer]:
        return [each for listed in self.regularizers.values() for each in listed]

    def settings(self) -> dict[str, Any]:
        """What must be the same on every rank, and for a run to resume."""
        loss = f"{self.loss!r}{' of probabilities' * self.scores_probabilities}"
        return describe_model(self.estimator) | {"loss": loss, "regularizers": repr(self.regularizers)}

    def check_targets(self, estimate: Any, target: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Raise if these rows do not suit estimates of shape `estimate`, whose first size is ignored."""
        if not isinstance(estimate[0], int):
            raise ShapeError("a cost needs a model with one output; join them with dn.Concatenate")
        estimate = (len(target), *estimate[1:])
        self.loss.check_targets(target.reshape(self.loss.target_shape(estimate, target.shape)), estimate)
        if weights is not None and not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("sample_weight must be finite and not negative")

    def check_scores(self, scores: Batch) -> None:
        """Raise if a softmax hides in the model, as in a layer of the user's, where the loss would repeat it."""
        if self.assumes_logits and isinstance(self.loss, CrossEntropy) and not isinstance(scores, tuple):
            row = scores[(0,) * (scores.ndim - 1)] if scores.size and scores.ndim > 1 else np.zeros(1)
            # Round numbers can be logits that sum to 1 by design.
            if row.min() > 0 and abs(row.sum() - 1) < 5e-7 and (row.round(4) != row).any():
                raise ValueError(
                    "the model's outputs are probabilities, but its last layer is not dn.Softmax, so CrossEntropy "
                    "would apply softmax twice; leave that step out, or pass from_logits=False to Cost "
                    "(from_logits=True if they are logits after all)"
                )

    def measure(
        self,
        estimate: Batch,
        target: np.ndarray,
        weights: np.ndarray | None,
        rows: int,
        sums: np.ndarray,
        of_probabilities: bool | None = None,
    ) -> np.ndarray:
        """Add these rows' loss and weight to `sums`, and return the gradient of their loss / `rows`."""
        if isinstance(estimate, tuple):
            self.check_targets(shape_of(estimate), target)
        of_probabilities = self.scores_probabilities if of_probabilities is None else of_probabilities
        measure = self.loss.measure_probabilities if of_probabilities else self.loss.measure
        measured = measure(estimate, target.reshape(self.loss.target_shape(estimate.shape, target.shape)), rows)
        losses, counts, gradient = measured.losses, measured.counts, measured.gradient
        if weights is not None:
            losses = apply(_weighted, losses, _spread(weights, losses.shape))
            gradient = apply(multiply, gradient, _spread(weights, gradient.shape))
            counts = weights if counts is None else apply(multiply, counts, _spread(weights, counts.shape))
        total(identity, losses, sums[:1], 1 / math.prod(losses.shape[1:]), accumulate=True)
        if counts is None:
            update(add, (sums[1:2],), sums[1:2], float(len(losses)))
        else:
            total(identity, counts, sums[1:2], 1 / math.prod(counts.shape[1:]), accumulate=True)
        return gradient

    def _run(
        self, x: Batch, y: Any, sample_weight: Any, dtype: np.dtype, goal: str, training: bool = False
    ) -> tuple[float, Any]:
        """The cost of one whole batch, with the "gradients" of the parameters or, for an "estimate" x, its own."""
        count, rows, target = len(members(x)), row_count(x), numeric(y, "y")
        weights = () if sample_weight is None else (numeric(sample_weight, "sample_weight"),)
        if rows == 0:
            raise ValueError("the batch is empty; at least one row is needed")
        for name, array in zip(("y", "sample_weight"), (target, *weights), strict=False):
            if len(array) != rows:
                raise ShapeError(f"the batch has {rows} rows, but {name} has {len(array)}; they must match")
        model = _NO_MODEL if goal == "estimate" else self.scorer
        of_probabilities = self.estimates_probabilities if goal == "estimate" else self.scores_probabilities

        def trace(arrays: Arrays, context: Context) -> Arrays:
            estimate = like_batch(x, list(arrays[:count]))
            if goal != "estimate":
                context.constants += arrays[:count]
                estimate, backward = context.call("", model, estimate)
                estimate = estimate if isinstance(estimate, tuple) else context.real(estimate)
            sums = assign(empty((2,), np.float64), 0.0)
            gradient = self.measure(
                estimate, arrays[count], arrays[-1] if weights else None, rows, sums, of_probabilities
            )
            if goal == "gradients":
                backward(gradient)
            return sums, gradient if goal == "estimate" else estimate

        kinds = (self.loss.target_type(target.dtype, dtype), dtype)
        arrays = (*members(x), *map(_as_kernels_read, (target, *weights), kinds))
        # A tape refers to a user's loss, which may not be hashable, so its id cannot be reused.
        loss = self.loss if isinstance(self.loss, BuiltInLoss) else id(self.loss)
        key = loss, goal, of_probabilities, count, isinstance(x, tuple)
        (sums, result), gradients = differentiate(model, arrays, trace, key, training)
        summed_loss, weight = sums.tolist()
        # Built-in losses give NaN for a target that they do not take.
        if not (math.isfinite(summed_loss) and isinstance(self.loss, BuiltInLoss)):
            self.check_targets(result.shape, target, *weights)
        if goal != "estimate":
            self.check_scores(result)
        for array in () if weight == rows else (result, *gradients.values()):
            array *= rows / weight if weight else 0
        return summed_loss / weight if weight else 0.0, result if goal == "estimate" else gradients

    def _for_estimate(self, estimate: Any, target: Any) -> tuple[float, np.ndarray]:
        estimate = numeric(estimate, "estimate")
        dtype = np.dtype(np.float32 if estimate.dtype.char == "f" else np.float64)
        return self._run(_as_kernels_read(estimate, dtype), target, None, dtype, "estimate")

    def cost_for_estimate(self, estimate: Any, target: Any) -> float:
        """The mean loss of the estimator's output `estimate`, without the regularizers."""
        return self._for_estimate(estimate, target)[0]

    def gradient_for_estimate(self, estimate: Any, target: Any) -> np.ndarray:
        """The gradient of `cost_for_estimate`, ready for `estimator.gradients`."""
        return self._for_estimate(estimate, target)[1]

    def gradients(self, x: Any, y: Any, *, sample_weight: Any = None, training: bool = False) -> dict[str, np.ndarray]:
        """Each parameter's gradient by backpropagation, without the regularizers.

        With `training`, dropout uses a fixed mask and batch norm uses the batch, keeping no statistics.
        """
        dtype = dtype_of(self.scorer)
        return self._run(as_input(x, dtype), y, sample_weight, dtype, "gradients", training)[1]

    def numerical_gradients(
        self, x: Any, y: Any, *, sample_weight: Any = None, training: bool = False
    ) -> dict[str, np.ndarray]:
        """The same as `gradients`, by moving each value of each parameter in turn, in float64."""
        return central_differences(self, x, y, sample_weight=sample_weight, training=training)

    def value(self, x: Any, y: Any, *, sample_weight: Any = None, training: bool = False) -> float:
        """The cost that `gradients` differentiates."""
        dtype = dtype_of(self.scorer)
        return self._run(as_input(x, dtype), y, sample_weight, dtype, "value", training)[0]

    def update(self, gradients: Mapping[str, Any], optimizer: Optimizer) -> None:
        """One optimizer step, with each parameter's own regularizers, on this rank alone."""
        setting = instance("optimizer", optimizer, Optimizer, "dn.Adam()"), gradients, self.regularizers
        if self not in _descents or not _descents[self].still_fits(*setting):
            _descents[self] = Descent(self.estimator, *setting)
        _descents[self].step(gradients)


# Kept outside the cost, so that it can still be copied and pickled.
_descents: weakref.WeakKeyDictionary[Cost, Descent] = weakref.WeakKeyDictionary()
_NO_MODEL = Layer()  # holds the tapes of losses on given estimates


def _as_kernels_read(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def _spread(weights: np.ndarray, shape: Shape) -> np.ndarray:
    """Weights for rows, or for pixels, with axes added to stretch over the rest."""
    if weights.shape != shape[: weights.ndim] and weights.shape != (*shape[: weights.ndim - 1], 1):
        raise ShapeError(
            f"sample_weight has shape {batched(weights.shape)}, which does not start the losses' {batched(shape)}"
        )
    return weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))
