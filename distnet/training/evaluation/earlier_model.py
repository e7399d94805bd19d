"""Score a model from an earlier stage as this run's own would be scored."""

import copy
from typing import Any

from ...core.function import ParametricFunction
from ...costs.cost import Cost
from ...distributed.communicator import Communicator
from ...formats.container import Tensors
from ...formats.model_file import arrays_of, set_arrays
from ..plan import Plan
from .scoring import score


def score_earlier(plan: Plan, communicator: Communicator, earlier: ParametricFunction | Tensors, figure: str) -> Any:
    """On every rank. `earlier` is a model of its own, or other arrays for the one in training."""

    def figures(cost: Cost) -> dict[str, Any]:
        if not figure.startswith("val_"):
            return score(cost, plan.data, {}, communicator)
        scores = score(cost, plan.validation, plan.metrics, communicator) if plan.validation else {}
        return {f"val_{name}": value for name, value in scores.items()}

    if isinstance(earlier, ParametricFunction):
        cost = copy.copy(plan.cost)
        cost.estimator, cost.regularizers = earlier, {}
        return figures(cost)
    model = plan.cost.parametrized
    own = {name: array.copy() for name, array in arrays_of(model).items()}
    set_arrays(model, earlier)
    try:
        return figures(plan.cost)
    finally:
        set_arrays(model, own)
