"""A model tied to a loss and to regularizers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..compile.rows import PARTIAL
from ..core.arguments import flag, instance
from ..core.arrays import Batch, like_batch, members
from ..core.errors import ShapeError
from ..core.form import weights_of_each
from ..core.function import ParametricFunction
from ..core.holder import as_parametrized
from ..core.parametrized import Parametrized
from ..core.running import Build, HasRunner, Request
from ..core.settings import describe_model
from ..core.tracing import Mode, ModelTrace, Rows, output_node
from ..core.weights import only_weighted
from ..optimizers.optimizer import Optimizer
from ..tensor.array import Array
from ..tensor.graph import Shape
from .batches import plain_data, value_and_gradients
from .check import central_differences
from .cross_entropy import Classification
from .descent import Descent
from .estimates import value_and_gradient
from .loss import FunctionLoss, Loss
from .measuring import Measurement, joined, measured, weight_nodes
from .regularizers import as_regularizer, checked_regularizers
from .trainable import trainable


def _as_loss(given: Any) -> Loss:
    if callable(given) and not isinstance(given, type | Loss | Parametrized):
        return FunctionLoss(given)
    return instance("loss", given, Loss, "dn.MSE(), or a function (estimate, target)")


class Cost(HasRunner):
    """`loss` is a `Loss` or a function `(estimate, target)`, or a tuple of them for a model with several outputs.

    `regularizers` maps a parameter's name, or a glob, to a regularizer or a list of them.
    """

    __slots__ = ("_descent", "_parametrized", "_trainable")
    needs_targets = True

    def __init__(
        self,
        estimator: ParametricFunction,
        loss: Any,
        regularizers: Mapping[str, Any] | None = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        self._require_model(estimator)
        self.estimator, self.loss = estimator, loss
        self.from_logits = None if from_logits is None else flag("from_logits", from_logits)
        self.regularizers = checked_regularizers(regularizers, self.trainable)

    def _require_model(self, model: Any) -> None:
        instance("estimator", model, ParametricFunction, "dn.Sequential(...)")

    def require_data(self, is_dict: bool, has_targets: bool, label: str = "") -> None:
        if self.needs_targets and is_dict:
            raise TypeError(f"{label}x must be an array, or a tuple of them; a dict of data sets needs a dn.Objective")
        if self.needs_targets and not has_targets:
            raise TypeError(f"the targets, {label}y, are missing")

    @property
    def scores_outputs_apart(self) -> bool:
        """Whether each of several outputs has a loss to itself. One plain function gets them all."""
        return isinstance(self.loss, tuple | list | Loss)

    @property
    def parametrized(self) -> Parametrized:
        """The estimator, or a view of the layers and parameters that it holds."""
        self._parametrized: Parametrized = as_parametrized(self.estimator, getattr(self, "_parametrized", None))
        return self._parametrized

    @property
    def losses(self) -> list[Loss]:
        """`loss`, as objects."""
        return [_as_loss(each) for each in (self.loss if isinstance(self.loss, tuple | list) else (self.loss,))]

    @property
    def trainable(self) -> Parametrized:
        """All that training changes: the estimator, with the parameters of the loss if it has any."""
        self._trainable: Parametrized = trainable(self.parametrized, self.losses, getattr(self, "_trainable", None))
        return self._trainable

    @property
    def all_regularizers(self) -> list[Any]:
        return [each for listed in checked_regularizers(self.regularizers, self.trainable).values() for each in listed]

    def settings(self) -> dict[str, Any]:
        """What must be the same on every rank, and for a run to resume."""

        def described(loss: Loss) -> str:
            is_told = isinstance(loss, Classification) and self.told_of_logits(loss) is False
            return f"{loss!r}{' of probabilities' * (is_told and not self.estimator.ends_in(loss.normalization))}"  # type: ignore[attr-defined]

        regularizers = {
            name: [*map(as_regularizer, each)]
            for name, each in checked_regularizers(self.regularizers, self.trainable).items()
        }
        named = {"loss": ", ".join(map(described, self.losses)), "regularizers": repr(regularizers)}
        return describe_model(self.parametrized) | named  # type: ignore[arg-type]

    def told_of_logits(self, loss: Classification) -> bool | None:
        return loss.from_logits if self.from_logits is None else self.from_logits

    def request(self, rows: Sequence[Rows], build: Build, mode: Mode | None = None) -> Request:
        return Request(self.trainable, rows, build, mode or Mode(), (self, *self.losses))

    def measure_batch(self, trace: ModelTrace, form: Any, data: Sequence[Sequence[Array]]) -> Measurement:
        """Under a trace, the cost of one batch, from each data set's arrays."""
        x, y, weights = form.unpack(data[0])
        return self.measure(trace, x, y, weight_nodes(weights, trace))

    def measure_for_metrics(self, trace: ModelTrace, form: Any, data: Sequence[Sequence[Array]]) -> Measurement:
        """The same, with a prediction."""
        return self.measure_batch(trace, form, data)

    def measure(self, trace: ModelTrace, x: Any, y: Any, weights: Any) -> Measurement:
        output = trace.call(self.estimator, x)
        estimate = like_batch(output, [Array(output_node(each)) for each in members(output)])
        return self.measure_estimate(trace, estimate, y, weights)

    def measure_estimate(self, trace: ModelTrace, estimate: Any, y: Any, weights: Any) -> Measurement:
        losses, is_listed = self.losses, isinstance(self.loss, tuple | list)
        if not is_listed and (isinstance(losses[0], FunctionLoss) or not isinstance(estimate, tuple)):
            if isinstance(y, tuple) and not isinstance(losses[0], FunctionLoss):
                raise ShapeError(f"the model has one output, but there are {len(y)} arrays of targets")
            return measured(losses[0], estimate, y, weights, self.from_logits, trace)
        estimates, targets = members(estimate), members(y)
        losses = losses if is_listed else losses * len(estimates)
        if not len(estimates) == len(targets) == len(losses):
            raise ShapeError(
                f"the model has {len(estimates)} outputs, but there are {len(targets)} arrays of targets and "
                f"{len(losses)} losses; give a tuple with one for each, or join the outputs with dn.Concatenate"
            )
        triples = zip(losses, estimates, weights_of_each(y, weights), strict=True)
        parts = [measured(loss, output, *pair, self.from_logits, trace) for loss, output, pair in triples]
        return joined(parts, None if isinstance(weights, tuple) else weights, trace)

    def check_targets(self, estimate: Any, target: Any, weights: Any = None) -> None:
        """Raise if these rows do not suit estimates of shape `estimate`, whose first size is ignored.

        For several outputs, both are tuples. A target of weight 0 may hold anything.
        """
        for each in members(weights):
            if each is not None and each.size and not 0 <= each.min() <= each.max() < np.inf:
                raise ValueError("sample_weight must be finite and not negative")
        if not (estimate and self.needs_targets):
            return
        shapes: Sequence[Shape] = estimate if isinstance(estimate[0], tuple) else (estimate,)
        losses = self.losses if len(self.losses) > 1 else self.losses * len(shapes)
        for loss, shape, (y, own) in zip(losses, shapes, weights_of_each(target, weights), strict=False):
            if not isinstance(loss, FunctionLoss):
                counted = only_weighted(y, own)
                shape = (len(counted), *shape[1:])
                fitted = counted.reshape(loss.target_shape(shape, counted.shape))
                if len(fitted):
                    loss.check_targets(fitted, shape)

    def _run(self, goal: str, batch: tuple[Any, Any, Any], training: bool) -> tuple[float, dict[str, np.ndarray]]:
        form, data = plain_data(self, *batch)

        def measure(trace: ModelTrace, arrays: list[list[Array]]) -> Any:
            found = self.measure_batch(trace, form, arrays)
            trace.notes["gives probabilities"] = found.of_probabilities
            by_name = dict(zip(self.trainable.parameters, trace.parameters.values(), strict=True))
            return found, by_name if goal == "gradients" else {}, PARTIAL

        return value_and_gradients(self, goal, form, data, measure, training)

    def cost_for_estimate(self, estimate: Any, target: Any) -> float:
        """The mean loss of the estimator's output `estimate`, without the regularizers."""
        return value_and_gradient(self, estimate, target)[0]

    def gradient_for_estimate(self, estimate: Any, target: Any) -> Batch:
        """The gradient of `cost_for_estimate`, ready for `estimator.gradients`."""
        return value_and_gradient(self, estimate, target)[1]

    def gradients(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, training: bool = False
    ) -> dict[str, np.ndarray]:
        """Each parameter's gradient by backpropagation, without the regularizers.

        With `training`, dropout uses a fixed mask and batch norm uses the batch, keeping no statistics.
        """
        return self._run("gradients", (x, y, sample_weight), training)[1]

    def numerical_gradients(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, training: bool = False
    ) -> dict[str, np.ndarray]:
        """The same as `gradients`, by moving each value of each parameter in turn, in float64."""
        return central_differences(self, x, y, sample_weight=sample_weight, training=training)

    def value(self, x: Any, y: Any = None, *, sample_weight: Any = None, training: bool = False) -> float:
        """The cost that `gradients` differentiates."""
        return self._run("value", (x, y, sample_weight), training)[0]

    def update(self, gradients: Mapping[str, Any], optimizer: Optimizer) -> None:
        """One optimizer step, with each parameter's own regularizers, on this rank alone."""
        model = self.trainable
        regularizers = checked_regularizers(self.regularizers, model)
        setting = instance("optimizer", optimizer, Optimizer, "dn.Adam()"), gradients, regularizers
        descent = getattr(self, "_descent", None)
        if descent is None or descent.model is not model or not descent.still_fits(*setting):
            self._descent = descent = Descent(model, *setting)
        descent.step(gradients)
