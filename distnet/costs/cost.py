"""A model tied to a loss and to regularizers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..compile.rows import PARTIAL, Split
from ..core.arguments import flag, instance
from ..core.arrays import (
    Batch,
    is_several,
    like_batch,
    loaded_type,
    map_batch,
    members,
    numeric,
    numeric_batch,
    numeric_or_masked,
)
from ..core.calls import with_runner
from ..core.errors import ShapeError
from ..core.form import Form
from ..core.function import ParametricFunction
from ..core.matching import in_known_order
from ..core.parametrized import Parametrized
from ..core.running import Build, HasRunner, Request, Runner, key_of
from ..core.settings import describe_model
from ..core.tracing import Mode, ModelTrace, Rows, output_node
from ..core.weights import only_weighted, plain_batch, without_masks
from ..optimizers.optimizer import Optimizer
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.graph import Node, Shape
from ..tensor.operands import node_of
from .check import central_differences
from .cross_entropy import PROBABILITY_TOLERANCE, Classification
from .descent import Descent
from .loss import FunctionLoss, Loss
from .measuring import Measurement, joined, measured, total_weight
from .regularizers import as_regularizer, checked_regularizers
from .trainable import trainable


def _as_loss(given: Any) -> Loss:
    if callable(given) and not isinstance(given, type | Loss | ParametricFunction):
        return FunctionLoss(given)
    return instance("loss", given, Loss, "dn.MSE(), or a function (estimate, target)")


class Cost(HasRunner):
    """`loss` is a `Loss` or a function `(estimate, target)`, or a tuple of them for a model with several outputs.

    `regularizers` maps a parameter's name, or a glob, to a regularizer or a list of them.
    """

    __slots__ = ("_descent", "_trainable")
    needs_targets = True

    def __init__(
        self,
        estimator: ParametricFunction,
        loss: Any,
        regularizers: Mapping[str, Any] | None = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        self.estimator = instance("estimator", estimator, ParametricFunction, "dn.Sequential(...)")
        self.loss = loss
        self.from_logits = None if from_logits is None else flag("from_logits", from_logits)
        self.regularizers = checked_regularizers(regularizers, self.trainable)

    @property
    def losses(self) -> list[Loss]:
        """`loss`, as objects."""
        return [_as_loss(each) for each in (self.loss if isinstance(self.loss, tuple | list) else (self.loss,))]

    @property
    def trainable(self) -> Parametrized:
        """All that training changes: the estimator, with the parameters of the loss if it has any."""
        self._trainable: Parametrized = trainable(self.estimator, self.losses, getattr(self, "_trainable", None))
        return self._trainable

    @property
    def all_regularizers(self) -> list[Any]:
        return [each for listed in checked_regularizers(self.regularizers, self.trainable).values() for each in listed]

    def settings(self) -> dict[str, Any]:
        """What must be the same on every rank, and for a run to resume."""

        def described(loss: Loss) -> str:
            is_told = isinstance(loss, Classification) and self._from_logits(loss) is False
            return f"{loss!r}{' of probabilities' * (is_told and not self.estimator.ends_in(loss.normalization))}"  # type: ignore[attr-defined]

        regularizers = {
            name: [*map(as_regularizer, each)]
            for name, each in checked_regularizers(self.regularizers, self.trainable).items()
        }
        named = {"loss": ", ".join(map(described, self.losses)), "regularizers": repr(regularizers)}
        return describe_model(self.estimator) | named

    def _from_logits(self, loss: Classification) -> bool | None:
        return loss.from_logits if self.from_logits is None else self.from_logits

    def request(self, rows: Sequence[Rows], build: Build, mode: Mode | None = None) -> Request:
        return Request(self.trainable, rows, build, mode or Mode(), (self, *self.losses))

    def measure_batch(self, trace: ModelTrace, form: Form, arrays: Sequence[Array]) -> Measurement:
        x, y, weights = form.unpack(arrays)
        return self.measure(trace, x, y, None if weights is None else node_of(weights, trace.dtype))

    def measure(self, trace: ModelTrace, x: Any, y: Any, weights: Node | None) -> Measurement:
        """Under a trace, the cost of one batch."""
        output = trace.call(self.estimator, x)
        estimate = tuple(Array(output_node(each)) for each in members(output))
        return self._measure_estimate(trace, estimate if isinstance(output, tuple) else estimate[0], y, weights)

    def _measure_estimate(self, trace: ModelTrace, estimate: Any, y: Any, weights: Node | None) -> Measurement:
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
        triples = list(zip(losses, estimates, targets, strict=True))
        parts = [measured(*triple, weights, self.from_logits, trace) for triple in triples]
        are_counted = [getattr(loss, "class_weights", None) is not None for loss in losses]
        return joined(parts, are_counted, total_weight(trace.rows[0], weights))

    def check_targets(self, estimate: Any, target: Any, weights: np.ndarray | None = None) -> None:
        """Raise if these rows do not suit estimates of shape `estimate`, whose first size is ignored.

        For several outputs, both are tuples. A target of weight 0 may hold anything.
        """
        if weights is not None and weights.size and not 0 <= weights.min() <= weights.max() < np.inf:
            raise ValueError("sample_weight must be finite and not negative")
        if not estimate:
            return
        shapes: Sequence[Shape] = estimate if isinstance(estimate[0], tuple) else (estimate,)
        losses = self.losses if len(self.losses) > 1 else self.losses * len(shapes)
        for loss, shape, y in zip(losses, shapes, members(target), strict=False):
            if not isinstance(loss, FunctionLoss):
                counted = only_weighted(y, weights)
                shape = (len(counted), *shape[1:])
                fitted = counted.reshape(loss.target_shape(shape, counted.shape))
                if len(fitted):
                    loss.check_targets(fitted, shape)

    def plain_batch(self, x: Any, y: Any, sample_weight: Any) -> tuple[Form, list[np.ndarray]]:
        """Users' batch as plain arrays, and how those make it up."""
        if y is None and self.needs_targets:
            raise TypeError("the targets, y, are missing")
        given, targets, weights = y if is_several(y) else (y,), [], None
        for each in given if y is not None else ():
            matched, target, weights = plain_batch(
                self.estimator, x, each, sample_weight if weights is None else weights
            )
            targets.append(target)
        if y is None:
            matched, weights = (
                in_known_order(self.estimator, x),
                None if sample_weight is None else numeric(sample_weight, "sample_weight"),
            )
        inputs = numeric_batch(matched, "x")
        arrays = [*members(inputs), *targets, *(() if weights is None else (weights,))]
        return Form(len(members(inputs)), isinstance(inputs, tuple), len(targets), is_several(y)), _with_equal_rows(
            arrays
        )

    def _run(self, goal: str, form: Form, arrays: list[np.ndarray], training: bool = False) -> tuple[float, Any]:
        """The cost of one whole batch, and for the goal "gradients" or "estimate" its gradients."""
        is_estimate = goal.startswith("estimate")

        def build(trace: ModelTrace, data: list[list[Array]]) -> Any:
            x, y, weights = form.unpack(data[0])
            weights = None if weights is None else node_of(weights, trace.dtype)
            sources: list[Any] = []
            if is_estimate:
                sources = [each.node for each in members(x)]
                found = self._given_estimate(trace, x, y, weights, goal == "estimate of probabilities")
            else:
                found = self.measure(trace, x, y, weights)
                sources = list(trace.parameters.values()) if goal == "gradients" else []
                trace.notes["gives probabilities"] = found.of_probabilities
            seed = p.divide(1, found.weight)
            gradients = trace.gradients([found.loss], [p.where(p.apply("equal", found.weight, 0), 0, seed)], sources)
            placement = Split(0) if is_estimate else PARTIAL
            outputs = [(found.loss, PARTIAL), (found.weight, PARTIAL), *((each, placement) for each in gradients)]
            return outputs, map_batch(
                lambda each: each.shape, found.prediction
            ) if found.prediction is not None else None

        def work(runner: Runner) -> tuple[list[np.ndarray], Any, bool]:
            key = goal, training, form, key_of(arrays)
            if not (traced := runner.cached(key)):
                request = self.request([Rows(len(arrays[0]), arrays)], build, Mode(training))
                if is_estimate and request.model is self.estimator:
                    request.model = Parametrized().astype(
                        loaded_type(arrays[0].dtype) if arrays[0].dtype.kind == "f" else np.float64
                    )
                traced = runner.traced(key, request)
            runner.place.set_rows(0, 0)
            return runner.results(traced, arrays), traced.form, traced.snapshot is None

        (loss, weight, *gradients), shape, traced_users_code = with_runner(self, work)
        _, y, weights = form.unpack(arrays)
        # Built-in losses give NaN for a target that they do not take.
        if not math.isfinite(loss) or traced_users_code:
            self.check_targets(shape, y, weights)
        return float(loss / weight) if weight else 0.0, gradients

    def _given_estimate(
        self, trace: ModelTrace, estimate: Any, y: Any, weights: Node | None, of_probabilities: bool
    ) -> Measurement:
        if isinstance(estimate, tuple):
            return self._measure_estimate(trace, estimate, y, weights)
        return measured(self.losses[0], estimate, y, weights, not of_probabilities, trace)

    def _gives_probabilities(self, estimate: np.ndarray) -> bool:
        loss = self.losses[0]
        if not isinstance(loss, Classification):
            return False
        if (from_logits := self._from_logits(loss)) is not None:
            return not from_logits
        with self.runner() as runner:
            verdict = self.estimator.ends_in(loss.normalization)
            verdict = runner.notes.get("gives probabilities") if verdict is None else verdict
        is_whole = loss.normalization == "sigmoid" or (abs(estimate.sum(-1) - 1) < PROBABILITY_TOLERANCE).all()
        if verdict is None and is_whole and estimate.size and 0 <= estimate.min() <= estimate.max() <= 1:
            raise ValueError("this estimate may hold probabilities or logits; pass from_logits=False or True to Cost")
        return bool(verdict)

    def _for_estimate(self, estimate: Any, target: Any) -> tuple[float, Batch]:
        estimate = numeric_batch(estimate, "estimate")
        estimates = [x if x.dtype.kind == "f" else x.astype(np.float64) for x in members(estimate)]
        given = target if is_several(target) else (target,)
        pairs = [without_masks(numeric_or_masked(each, "y"), None) for each in given]
        form = Form(len(estimates), isinstance(estimate, tuple), len(pairs), is_several(target))
        arrays = [*estimates, *(y for y, _ in pairs), *[weights for _, weights in pairs if weights is not None][:1]]
        goal = "estimate of probabilities" if self._gives_probabilities(estimates[0]) else "estimate"
        cost, gradients = self._run(goal, form, _with_equal_rows(arrays))
        return cost, like_batch(estimate, gradients)

    def cost_for_estimate(self, estimate: Any, target: Any) -> float:
        """The mean loss of the estimator's output `estimate`, without the regularizers."""
        return self._for_estimate(estimate, target)[0]

    def gradient_for_estimate(self, estimate: Any, target: Any) -> Batch:
        """The gradient of `cost_for_estimate`, ready for `estimator.gradients`."""
        return self._for_estimate(estimate, target)[1]

    def gradients(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, training: bool = False
    ) -> dict[str, np.ndarray]:
        """Each parameter's gradient by backpropagation, without the regularizers.

        With `training`, dropout uses a fixed mask and batch norm uses the batch, keeping no statistics.
        """
        gradients = self._run("gradients", *self.plain_batch(x, y, sample_weight), training)[1]
        return dict(zip(self.trainable.parameters, gradients, strict=True))

    def numerical_gradients(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, training: bool = False
    ) -> dict[str, np.ndarray]:
        """The same as `gradients`, by moving each value of each parameter in turn, in float64."""
        return central_differences(self, x, y, sample_weight=sample_weight, training=training)

    def value(self, x: Any, y: Any = None, *, sample_weight: Any = None, training: bool = False) -> float:
        """The cost that `gradients` differentiates."""
        return self._run("value", *self.plain_batch(x, y, sample_weight), training)[0]

    def update(self, gradients: Mapping[str, Any], optimizer: Optimizer) -> None:
        """One optimizer step, with each parameter's own regularizers, on this rank alone."""
        model = self.trainable
        regularizers = checked_regularizers(self.regularizers, model)
        setting = instance("optimizer", optimizer, Optimizer, "dn.Adam()"), gradients, regularizers
        descent = getattr(self, "_descent", None)
        if descent is None or descent.model is not model or not descent.still_fits(*setting):
            self._descent = descent = Descent(model, *setting)
        descent.step(gradients)


def _with_equal_rows(arrays: list[np.ndarray]) -> list[np.ndarray]:
    if not (rows := len(arrays[0])):
        raise ValueError("the batch is empty; at least one row is needed")
    if wrong := [len(array) for array in arrays if len(array) != rows]:
        raise ShapeError(f"the batch has {rows} rows, but y has {wrong[0]}; they must match")
    return arrays
