"""The cost of an estimate that the user has computed, and its gradient by that estimate."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..compile.rows import Split
from ..core.arrays import Batch, is_several, like_batch, loaded_type, members, numeric_batch, numeric_or_masked
from ..core.form import Form
from ..core.tracing import ModelTrace
from ..core.weights import without_masks
from ..tensor.array import Array
from .batches import value_and_gradients, with_equal_rows, with_weights
from .cross_entropy import PROBABILITY_TOLERANCE, Classification
from .measuring import measured, weight_nodes

if TYPE_CHECKING:
    from .cost import Cost


def _holds_probabilities(cost: Cost, estimate: np.ndarray) -> bool:
    loss = cost.losses[0]
    if not isinstance(loss, Classification):
        return False
    if (from_logits := cost.told_of_logits(loss)) is not None:
        return not from_logits
    with cost.runner() as runner:
        verdict = cost.estimator.ends_in(loss.normalization)
        verdict = runner.notes.get("gives probabilities") if verdict is None else verdict
    is_whole = loss.normalization == "sigmoid" or (abs(estimate.sum(-1) - 1) < PROBABILITY_TOLERANCE).all()
    if verdict is None and is_whole and estimate.size and 0 <= estimate.min() <= estimate.max() <= 1:
        raise ValueError("this estimate may hold probabilities or logits; pass from_logits=False or True to Cost")
    return bool(verdict)


def value_and_gradient(cost: Cost, estimate: Any, target: Any) -> tuple[float, Batch]:
    if not cost.needs_targets:
        raise TypeError("an Objective calls the model itself, so it has no cost for an estimate; use its value")
    estimate = numeric_batch(estimate, "estimate")
    estimates = [x if x.dtype.kind == "f" else x.astype(np.float64) for x in members(estimate)]
    pairs = [without_masks(numeric_or_masked(y, "y"), None) for y in (target if is_several(target) else (target,))]
    form = Form(len(estimates), isinstance(estimate, tuple), len(pairs), is_several(target))
    arrays = with_equal_rows([*estimates, *with_weights(pairs, cost.scores_outputs_apart)])
    of_probabilities = _holds_probabilities(cost, estimates[0])

    def measure(trace: ModelTrace, data: list[list[Array]]) -> Any:
        given, y, weights = form.unpack(data[0])
        sources, weights = dict(enumerate(each.node for each in members(given))), weight_nodes(weights, trace)
        if isinstance(given, tuple):
            return cost.measure_estimate(trace, given, y, weights), sources, Split(0)
        return measured(cost.losses[0], given, y, weights, not of_probabilities, trace), sources, Split(0)

    # The estimate's own type counts, unless the loss has parameters.
    model_type = loaded_type(arrays[0].dtype) if cost.trainable is cost.estimator else None
    goal = "estimate of probabilities" if of_probabilities else "estimate"
    value, gradients = value_and_gradients(cost, goal, form, [arrays], measure, model_type=model_type)
    return value, like_batch(estimate, [*gradients.values()])
