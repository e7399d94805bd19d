"""A cost that calls the model itself."""

from collections.abc import Callable, Mapping
from typing import Any

from ..core.arrays import map_batch
from ..core.tracing import ModelTrace
from ..tensor.errors import refusal
from ..tensor.graph import Node
from .cost import Cost
from .measuring import Measurement, cleared, sum_of, summed, total_weight


class Objective(Cost):
    """`function(model, x)`, or `function(model, x, y)` where there are targets, in NumPy.

    It returns a number, an array, which is averaged, or a dict of these, which are added and each recorded.
    """

    needs_targets = False

    def __init__(self, model: Any, function: Callable[..., Any], regularizers: Mapping[str, Any] | None = None) -> None:
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"an Objective takes a function (model, x) or (model, x, y), not {function!r}")
        super().__init__(model, function, regularizers)

    def measure(self, trace: ModelTrace, x: Any, y: Any, weights: Node | None) -> Measurement:
        given = (x,) if y is None else (x, map_batch(lambda target: cleared(target, weights), y))
        with trace.inside(self.estimator):
            result = trace.run(self.loss, self.loss, self.estimator, *given)
        named = result if isinstance(result, Mapping) else {"": result}
        if not named or any(value is None or isinstance(value, tuple | Mapping) for value in named.values()):
            raise refusal("an Objective's function must return a number, an array, or a dict of these")
        terms = {
            str(name): summed(value, trace, weights, f"the objective {name}".strip()) for name, value in named.items()
        }
        return Measurement(
            sum_of(terms.values()), total_weight(trace.rows[0], weights), terms if named is result else {}
        )
