"""A model tied to a loss and to regularizers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arguments import flag, instance
from ..core.arrays import Batch, as_input, members, numeric, row_count, shape_of
from ..core.context import Context
from ..core.errors import NonFiniteError, ShapeError
from ..core.flat import Layout
from ..core.function import ParametricFunction
from ..core.settings import describe_model
from ..core.tree import matching
from ..kernels.elementwise import add, apply, formula, identity, multiply, update
from ..kernels.runtime.tape import unrecorded
from ..kernels.totals import total
from ..kernels.vectors import where
from ..optimizers.optimizer import Optimizer
from ..optimizers.updater import Piece, Updater
from .check import central_differences
from .cross_entropy import Classification, CrossEntropy
from .loss import Loss, Shape, batched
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

    def _mean(self, estimate: Batch, target: Any, sample_weight: Any, **kind: bool) -> tuple[float, np.ndarray]:
        """The cost of one whole batch, and its gradient by the estimate."""
        target, rows, sums = numeric(target, "y"), row_count(estimate), np.zeros(2)
        weights = None if sample_weight is None else numeric(sample_weight, "sample_weight")
        if rows == 0:
            raise ValueError("the batch is empty; at least one row is needed")
        for name, array in (("y", target), ("sample_weight", weights)):
            if array is not None and len(array) != rows:
                raise ShapeError(f"the batch has {rows} rows, but {name} has {len(array)}; they must match")
        self.check_targets(shape_of(estimate), target, weights)
        target = np.require(target, self.loss.target_type(target.dtype, estimate.dtype), ("C", "A"))
        with unrecorded():
            weights = None if weights is None else np.require(weights, estimate.dtype, ("C", "A"))
            gradient = self.measure(estimate, target, weights, rows, sums, **kind)
        loss, weight = sums.tolist()
        return (loss / weight, gradient * (rows / weight)) if weight else (0.0, gradient * 0)

    def _for_estimate(self, estimate: Any, target: Any) -> tuple[float, np.ndarray]:
        estimate = numeric(estimate, "estimate")
        dtype = np.float32 if estimate.dtype.char == "f" else np.float64
        return self._mean(
            np.require(estimate, dtype, ("C", "A")), target, None, of_probabilities=self.estimates_probabilities
        )

    def cost_for_estimate(self, estimate: Any, target: Any) -> float:
        """The mean loss of the estimator's output `estimate`, without the regularizers."""
        return self._for_estimate(estimate, target)[0]

    def gradient_for_estimate(self, estimate: Any, target: Any) -> np.ndarray:
        """The gradient of `cost_for_estimate`, ready for `estimator.gradients`."""
        return self._for_estimate(estimate, target)[1]

    def _forward(self, x: Any, y: Any, sample_weight: Any, context: Context) -> tuple[float, np.ndarray, Any]:
        x = as_input(x, context.dtype)
        context.rows = context.local_rows = row_count(x)
        context.constants += members(x)
        estimate, backward = context.call("", self.scorer, x)
        self.check_scores(estimate)
        return *self._mean(
            estimate if isinstance(estimate, tuple) else context.real(estimate), y, sample_weight
        ), backward

    def gradients(self, x: Any, y: Any, *, sample_weight: Any = None, training: bool = False) -> dict[str, np.ndarray]:
        """Each parameter's gradient by backpropagation, without the regularizers.

        With `training`, dropout uses a fixed mask and batch norm uses the batch, keeping no statistics.
        """
        context, gradients = Context.collecting(self.estimator, training=training)
        with unrecorded():
            _, gradient, backward = self._forward(x, y, sample_weight, context)
            backward(gradient)
        return gradients

    def numerical_gradients(
        self, x: Any, y: Any, *, sample_weight: Any = None, training: bool = False
    ) -> dict[str, np.ndarray]:
        """The same as `gradients`, by moving each value of each parameter in turn, in float64."""
        return central_differences(self, x, y, sample_weight=sample_weight, training=training)

    def value(self, x: Any, y: Any, *, sample_weight: Any = None, training: bool = False) -> float:
        """The cost that `gradients` differentiates."""
        with unrecorded():
            return self._forward(x, y, sample_weight, Context(self.estimator.dtype, training))[0]

    def update(self, gradients: Mapping[str, Any], optimizer: Optimizer) -> None:
        """One optimizer step, with each parameter's own regularizers, on this rank alone."""
        instance("optimizer", optimizer, Optimizer, "dn.Adam()").attach(self.estimator)
        layout, pieces = Layout(self.estimator), []
        if unknown := sorted(gradients.keys() - self.estimator.parameters.keys()):
            raise KeyError(
                f"there is no parameter {unknown[0]!r}; the names are {', '.join(self.estimator.parameters)}"
            )
        for slot in (slot for slot in layout.slots if slot.name in gradients):
            weights, gradient = (np.array(x, layout.dtype, order="C") for x in (slot.array, gradients[slot.name]))
            if gradient.shape != weights.shape:
                raise ShapeError(f"{slot.name!r} has shape {weights.shape}, but its gradient has {gradient.shape}")
            if not np.isfinite(gradient).all():
                raise NonFiniteError(f"the gradient of {slot.name!r} holds NaN or infinity; no weight was changed")
            state = optimizer.state_of(slot.name, weights.shape, layout.dtype)
            pieces.append(Piece(slot.name, weights, gradient, gradient, state, self.regularizers.get(slot.name, ())))
        updater = Updater(optimizer, pieces, layout.dtype)
        updater.apply(1.0)
        layout.store({piece.name: piece.weights for piece in pieces})
        optimizer.step += 1
        updater.raise_failure()


def _spread(weights: np.ndarray, shape: Shape) -> np.ndarray:
    """Weights for rows, or for pixels, with axes added to stretch over the rest."""
    if weights.shape != shape[: weights.ndim] and weights.shape != (*shape[: weights.ndim - 1], 1):
        raise ShapeError(
            f"sample_weight has shape {batched(weights.shape)}, which does not start the losses' {batched(shape)}"
        )
    return weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))
