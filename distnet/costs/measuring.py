"""Under a trace: from estimates, targets and weights to the sums that a cost is the quotient of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arrays import map_batch, shape_of
from ..core.errors import ShapeError
from ..core.tracing import ModelTrace
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.errors import refusal
from ..tensor.graph import FLOAT64, Node, Shape
from ..tensor.operands import node_of
from .cross_entropy import PROBABILITY_TOLERANCE, Classification
from .loss import Loss, WithOwnGradient, batched
from .probabilities import are_probabilities, logits_of


@dataclass
class Measurement:
    """The cost of some rows is `loss / weight`. Both are float64, and add up over batches; so do the `terms`."""

    loss: Node
    weight: Node
    terms: dict[str, Node] = field(default_factory=dict)
    shapes: Any = None  # of the estimate, if there is one
    prediction: Any = None  # what metrics get: with a cross-entropy, probabilities
    ranking: Any = None  # the same, or logits, which never round to a tie
    weighed_by: tuple[Node | None, Node | None] = None, None  # the targets' weights, and what the loss counts them as
    of_probabilities: bool = False  # whether the model itself gives them
    outputs: Sequence[Measurement] = ()  # where the cost is a sum over several outputs, each with its own weight


def weight_nodes(weights: Any, trace: ModelTrace) -> Any:
    return None if weights is None else map_batch(lambda each: node_of(each, trace.dtype), weights)


def _mean_over_elements(values: Node) -> Node:
    """Summed over the rows."""
    return p.divide(p.total(p.cast(p.by_rows(values, 0), FLOAT64)), max(1, math.prod(values.shape[1:])))


def _fits(weights: Shape, shape: Shape) -> bool:
    padded = shape + (1,) * (len(weights) - len(shape))
    return all(size in (1, wanted) for size, wanted in zip(weights, padded, strict=False))


def _spread(weights: Node, shape: Shape) -> Node:
    """Weights for rows, or for pixels, with axes added to stretch over the rest."""
    if not _fits(weights.shape, shape):
        raise ShapeError(
            f"sample_weight, or the mask of y, has shape {batched(weights.shape)}, which does not start the "
            f"losses' {batched(shape)}"
        )
    return p.reshape(weights, (weights.shape + (1,) * len(shape))[: len(shape)])


def _weighted(values: Node, weights: Node | None) -> Node:
    """What has weight 0 may be anything. A weight that is negative or NaN gives NaN."""
    if weights is None:
        return values
    weights = p.cast(_spread(weights, values.shape), values.dtype)
    otherwise = p.where(p.apply("equal", weights, 0), p.literal(0, values.dtype), math.nan)
    return p.where(p.apply("less", 0, weights), p.multiply(values, weights), otherwise)


def cleared(target: Array, weights: Node | None) -> Array:
    """With 0 in place of the targets of weight 0, which may be NaN or no label at all."""
    if weights is None:
        return target
    counts = p.apply("not_equal", weights, 0)
    if not _fits(weights.shape, target.shape):
        counts = p.reshape(p.reduce("max", counts, range(1, counts.ndim)), counts.shape[:1])
    return Array(p.where(_spread(counts, target.shape), target.node, 0))


def total_weight(rows: int, weights: Node | None, counts: Node | None = None) -> Node:
    if counts:
        return _mean_over_elements(_weighted(counts, weights))
    return _mean_over_elements(weights or p.full((rows,), 1, FLOAT64))


def summed(values: Any, trace: ModelTrace, weights: Node | None, name: str) -> Node:
    """The mean of `values`, times the batch's weight."""
    node, rows = node_of(values), trace.rows[0]
    node = node if node.is_float else p.cast(node, trace.dtype)
    if node.shape[:1] == (rows,):
        return _mean_over_elements(_weighted(node, weights))
    if weights:
        raise ShapeError(
            f"{name} has shape {node.shape}, so sample_weight, or the mask of y, cannot be applied to it; "
            "return a value for each row or element, and distnet averages them"
        )
    return p.multiply(p.total(p.cast(node, FLOAT64)), rows / max(1, node.size))


def _checked_probabilities(estimate: Array, loss: Loss) -> Array:
    is_wrong: Any = (estimate < 0) | (estimate > 1 + PROBABILITY_TOLERANCE)
    message = f"{type(loss).__name__} expected probabilities, but got {{}}"
    return Array(p.checked(estimate.node, is_wrong.node, ValueError, message))


def _classified(
    loss: Classification, estimate: Array, target: Array, from_logits: bool | None, trace: ModelTrace
) -> tuple[Any, Any, Any, bool]:
    """The losses, the probabilities, what ranks the classes, and whether the estimate is the probabilities."""
    logits = estimate.node if from_logits else logits_of(estimate.node, loss.normalization, trace)
    if logits is None and (from_logits is False or are_probabilities(estimate.node, loss.normalization, trace)):
        return loss.value_of_probabilities(_checked_probabilities(estimate, loss), target), estimate, estimate, True
    scores = Array(logits or estimate.node)
    prediction = loss.probabilities(scores)
    ranking = scores if loss.normalization == "softmax" else prediction
    return trace.run(loss, loss.value, scores, target), prediction, ranking, scores.node is not estimate.node


def _as_read(loss: Loss, estimate: Any, target: Array, weights: Node | None, trace: ModelTrace) -> Array:
    target = Array(node_of(cleared(target, weights), loss.target_type(target.dtype, trace.dtype)))
    return target if isinstance(estimate, tuple) else target.reshape(loss.target_shape(estimate.shape, target.shape))


def measured(
    loss: Loss, estimate: Any, target: Any, weights: Node | None, from_logits: bool | None, trace: ModelTrace
) -> Measurement:
    """Only a plain function is given tuples."""
    if isinstance(target, tuple):
        estimates = estimate if isinstance(estimate, tuple) and len(estimate) == len(target) else ((),) * len(target)
        target = tuple(_as_read(loss, *pair, weights, trace) for pair in zip(estimates, target, strict=True))
    else:
        target = _as_read(loss, estimate, target, weights, trace)
    prediction = ranking = trace.run(loss, loss.prediction, estimate)
    of_probabilities = False
    counts = trace.run(loss, loss.counts, estimate, target)
    if loss.brings_gradient:
        values = trace.call(WithOwnGradient(loss), (estimate, target), "")
    elif isinstance(loss, Classification):
        from_logits = loss.from_logits if from_logits is None else from_logits
        values, prediction, ranking, of_probabilities = _classified(loss, estimate, target, from_logits, trace)
    else:
        values = trace.run(loss, loss.value, *map(trace.anew, (estimate, target)))
    if values is None or isinstance(values, dict | tuple):
        raise refusal(f"the loss {loss!r} must return an array; for several named terms, use dn.Objective")
    rows = trace.rows[0]
    if np.ndim(values) and len(values) != rows:
        raise ShapeError(
            f"the loss {loss!r} must give a loss for each row, or one number, not shape {np.shape(values)}"
        )
    counts = None if counts is None else node_of(counts)
    weight = total_weight(rows, weights, counts)
    total = summed(values, trace, weights, f"the value of {loss!r}")
    return Measurement(total, weight, {}, shape_of(estimate), prediction, ranking, (weights, counts), of_probabilities)


def joined(parts: Sequence[Measurement], weights: Node | None, trace: ModelTrace) -> Measurement:
    """The sum of several outputs' costs. `weights` are those that all share, and any others are divided out."""
    weight, terms = total_weight(trace.rows[0], weights), {}
    for number, part in enumerate(parts):
        factor = p.divide(weight, p.where(p.apply("equal", part.weight, 0), 1, part.weight))
        terms[f"loss_{number}"] = part.loss if part.weighed_by == (weights, None) else p.multiply(part.loss, factor)
    seen: Any = {name: tuple(getattr(part, name) for part in parts) for name in ("shapes", "prediction", "ranking")}
    return Measurement(sum_of(terms.values()), weight, terms, **seen, outputs=parts)


def sum_of(terms: Any) -> Node:
    first, *rest = terms
    for term in rest:
        first = p.add(first, term)
    return first
