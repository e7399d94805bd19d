"""A cost that calls the model itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..compile import place
from ..compile.program import leaves
from ..core.arrays import like_batch, shape_of
from ..core.form import NamedForm, weights_of_each
from ..core.function import ParametricFunction
from ..core.holder import as_parametrized
from ..core.tracing import ModelTrace, output_node
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.errors import refusal
from ..tensor.graph import FLOAT64, Node
from ..tensor.operands import node_of
from .cost import Cost
from .measuring import Measurement, cleared, sum_of, summed, total_weight

_OTHER_FIGURES = ("loss", "learning_rate", "epoch", "step")


def _sets_read(node: Node) -> set[int]:
    return {leaf.setting[1] for leaf in leaves([node]) if leaf.setting[0] in (place.DATA, place.START)}


def _mean_times(node: Node, factor: float) -> Node:
    return p.multiply(p.total(p.cast(node, FLOAT64)), factor / max(1, node.size))


def _share(form: NamedForm, rows: Sequence[int], data_sets: Any) -> float:
    """Of the whole's weight, what falls to this part of the longest of these data sets."""
    longest = max(sorted(data_sets or range(len(rows))), key=form.whole_rows.__getitem__)
    return 0.0 if form.are_repeated[longest] else form.weight * rows[longest] / form.whole_rows[longest]


def _share_of_mean(node: Node, form: NamedForm, rows: Sequence[int]) -> Node:
    """It adds up over the parts to the whole's mean, times its weight. Each addend goes by the rows that it reads."""
    data_sets = _sets_read(node)
    if len(data_sets) > 1 and node.is_map("add", "subtract"):
        return p.apply(node.setting, *(_share_of_mean(each, form, rows) for each in node.inputs))
    if len(data_sets) > 1 and node.is_map("cast") and node.is_float:
        return _share_of_mean(node.inputs[0], form, rows)
    if len(data_sets) > 1 and node.is_map("multiply", "divide"):
        for rest, factor in (node.inputs, node.inputs[::-1])[: 1 + node.is_map("multiply")]:
            if factor.size == 1 and not _sets_read(factor):
                return p.apply(node.setting, _share_of_mean(rest, form, rows), _mean_times(factor, 1))
    return _mean_times(node, share) if (share := _share(form, rows, data_sets)) else p.literal(0, FLOAT64)


def _added(terms: dict[str, Node], weight: Node) -> Measurement:
    return Measurement(sum_of(terms.values()), weight, {name: node for name, node in terms.items() if name != "loss"})


class Objective(Cost):
    """`function(model, x)`, or `function(model, x, y)` where there are targets, in NumPy.

    It returns a number, an array, which is averaged, or a dict of these, which are added and each recorded.
    `x` may be a dict of data sets. `model` is any object that holds layers or a dict of `parameters`.
    """

    needs_targets = False

    def __init__(self, model: Any, function: Callable[..., Any], regularizers: Mapping[str, Any] | None = None) -> None:
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"an Objective takes a function (model, x) or (model, x, y), not {function!r}")
        super().__init__(model, function, regularizers)

    def _require_model(self, model: Any) -> None:
        as_parametrized(model)

    def _terms(self, trace: ModelTrace, *batch: Any) -> dict[str, Node]:
        model = self.estimator
        if type(model) is dict:
            model = {
                name: value if (seen := trace.known_stand_in(value)) is None else seen for name, value in model.items()
            }
        with trace.inside(model), trace.inside(self.loss):
            result = trace.run(self.loss, self.loss, model, *batch)
        named = {str(name): x for name, x in result.items()} if isinstance(result, Mapping) else {"loss": result}
        if not named or any(value is None or isinstance(value, tuple | Mapping) for value in named.values()):
            raise refusal("an Objective's function must return a number, an array, or a dict of these")
        taken = [name for name in named if name in _OTHER_FIGURES or name.startswith("val_")]
        if taken and list(named) != ["loss"]:
            raise ValueError(f"the history uses the name {taken[0]!r} itself; give that term of the objective another")
        return {name: node_of(value) for name, value in named.items()}

    def measure(self, trace: ModelTrace, x: Any, y: Any, weights: Any) -> Measurement:
        targets = () if y is None else (like_batch(y, [cleared(*pair) for pair in weights_of_each(y, weights)]),)
        weight = total_weight(trace.rows[0], weights)

        def total(name: str, node: Node) -> Node:
            if weights and not _sets_read(node):  # such as a penalty on parameters
                return p.multiply(_mean_times(node, 1), weight)
            return summed(Array(node), trace, weights, f"the objective's {name}")

        return _added({name: total(name, node) for name, node in self._terms(trace, x, *targets).items()}, weight)

    def measure_batch(self, trace: ModelTrace, form: Any, data: Sequence[Sequence[Array]]) -> Measurement:
        if not isinstance(form, NamedForm):
            return super().measure_batch(trace, form, data)
        terms = self._terms(trace, form.unpack(data))
        shares = {name: _share_of_mean(node, form, trace.rows) for name, node in terms.items()}
        return _added(shares, p.literal(_share(form, trace.rows, ()), FLOAT64))

    def measure_for_metrics(self, trace: ModelTrace, form: Any, data: Sequence[Sequence[Array]]) -> Measurement:
        if isinstance(form, NamedForm) or not (form.targets and isinstance(self.estimator, ParametricFunction)):
            raise ValueError(
                "metrics compare model(x) with targets, y, so they need both; to record other figures of an "
                "Objective, return them as terms"
            )
        output = trace.call(self.estimator, form.unpack(data[0])[0])
        estimate = (
            tuple(Array(output_node(y)) for y in output) if isinstance(output, tuple) else Array(output_node(output))
        )
        return replace(
            self.measure_batch(trace, form, data), shapes=shape_of(estimate), prediction=estimate, ranking=estimate
        )
