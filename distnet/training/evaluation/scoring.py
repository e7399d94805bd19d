"""A cost and its metrics over all rows of some data, split among the ranks."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ...compile.rows import PARTIAL, Split
from ...core.arrays import members
from ...core.errors import ShapeError
from ...core.form import weights_of_each
from ...core.running import Build
from ...core.tracing import ModelTrace
from ...core.weights import cleared
from ...costs.cost import Cost
from ...costs.metrics import AnyMetric, Metric, output_of
from ...costs.weighing import for_metrics, function_result, joined_weights, metric_sums
from ...data.dataset import Dataset
from ...data.parts import Part
from ...data.sets import DataSets
from ...distributed.communicator import Communicator
from ..checks.data import blame_rows, each_shape, require_one_prediction_each
from .inference import BATCH_ROWS, PLAINLY, Inference, Setting
from .named_inference import sums_over_sets


class _Sums(NamedTuple):
    """What a program's first outputs are: the loss and its weight, and then each term with its weight."""

    terms: tuple[str, ...]
    are_outputs: bool  # then the cost is the sum of their means
    shapes: Any  # of the estimates

    @property
    def size(self) -> int:
        return 2 + 2 * len(self.terms)

    def figures(self, sums: np.ndarray) -> dict[str, Any]:
        loss, *terms = (total / weight if weight else 0.0 for total, weight in sums.reshape(-1, 2).tolist())
        return {"loss": sum(terms) if self.are_outputs else loss, **dict(zip(self.terms, terms, strict=True))}


def _build(cost: Cost, form: Any, has_metrics: bool) -> Build:
    """After the sums come, for metrics, each output's prediction and then each one's ranking."""

    def build(trace: ModelTrace, data: Any) -> Any:
        found = (cost.measure_for_metrics if has_metrics else cost.measure_batch)(trace, form, data)
        terms = [(part.loss, part.weight) for part in found.outputs] or [
            (x, found.weight) for x in found.terms.values()
        ]
        whole = terms[0] if found.outputs else (found.loss, found.weight)
        outputs: list[Any] = [(node, PARTIAL) for node in itertools.chain(whole, *terms)]
        if has_metrics:
            require_one_prediction_each(found.shapes, form)
            outputs += [(each.node, Split(0)) for each in (*members(found.prediction), *members(found.ranking))]
        return outputs, _Sums(tuple(found.terms), bool(found.outputs), found.shapes)

    return build


def _merged(metric: Metric, first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return second if first is None else first
    if first.shape != second.shape:
        raise ShapeError(
            f"{type(metric).__name__}.sums gave shapes {first.shape} and {second.shape}; it must sum over the rows"
        )
    return metric.merge(first, second)


def _over_ranks(metric: Metric, own: np.ndarray | None, communicator: Communicator) -> np.ndarray | None:
    if communicator.size == 1:
        return own
    if type(metric).merge is Metric.merge:
        shapes = set(communicator.all_gather(None if own is None else own.shape)) - {None}
        if len(shapes) == 1:
            communicator.sum_in_place(total := np.zeros(shapes.pop()) if own is None else own)
            return total
    each = communicator.all_gather(own)
    return communicator.together(lambda: functools.reduce(functools.partial(_merged, metric), each))


class _Metrics:
    """This rank's sums for each `Metric`, and the rows that functions need."""

    def __init__(self, cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric]) -> None:
        self._dataset, self._metrics, losses = dataset, metrics, cost.losses
        self._losses = losses if len(losses) > 1 else losses * dataset.form.targets
        self._outputs = {name: output_of(name, dataset.form.has_several_targets) for name in metrics}
        self._sums: dict[str, Any] = {name: None for name, metric in metrics.items() if isinstance(metric, Metric)}
        self._kept: dict[int, list[Any]] = {at: [] for name, at in self._outputs.items() if name not in self._sums}

    def start(self) -> None:
        first = weights_of_each(*self._dataset.unpack((self._dataset.first_rows or [self._dataset.first_row])[0])[1:])
        for name, metric in self._metrics.items():
            if isinstance(metric, Metric):
                metric.start(self._losses[self._outputs[name]], cleared(*first[self._outputs[name]]))

    def add(self, arrays: list[np.ndarray], outputs: list[np.ndarray], shapes: Any) -> None:
        pairs = weights_of_each(*self._dataset.unpack(arrays)[1:])
        for at, (shape, pair) in enumerate(zip(each_shape(shapes), pairs, strict=True)):
            prediction, ranking = outputs[at], outputs[len(pairs) + at]
            target, weights = for_metrics(self._losses[at], shape, *pair)
            for name, metric in self._metrics.items():
                if isinstance(metric, Metric) and self._outputs[name] == at:
                    found = metric_sums(metric, ranking if metric.ranks_classes else prediction, target, weights)
                    self._sums[name] = _merged(metric, self._sums[name], found)
            if at in self._kept:
                self._kept[at].append((prediction.copy(), np.array(target), weights))

    def results(self, communicator: Communicator) -> dict[str, Any]:
        @functools.cache
        def whole(at: int) -> tuple[Any, ...]:
            predictions, targets, weights = zip(*itertools.chain(*communicator.all_gather(self._kept[at])), strict=True)
            return np.concatenate(predictions), np.concatenate(targets), joined_weights(targets, weights)

        results = {}
        for name, metric in self._metrics.items():
            if isinstance(metric, Metric):
                total = _over_ranks(metric, self._sums[name], communicator)
                results[name] = math.nan if total is None else metric.result(total)
            else:
                compute = functools.partial(function_result, name, metric, *whole(self._outputs[name]))
                results[name] = communicator.on_first_rank(compute, patiently=True)
        return results


def _own_sums(
    cost: Cost, dataset: Dataset, scoring: Inference, tally: _Metrics | None, communicator: Communicator
) -> np.ndarray:
    rank, size = (0, 1) if dataset.is_local else (communicator.rank, communicator.size)
    sums = np.zeros(scoring.first.form.size)
    if tally:
        tally.start()
    for numbers, arrays, outputs in scoring.run(*scoring.edges(0, dataset.local_rows, size)[rank : rank + 2]):
        part = Part(min(dataset.local_rows, BATCH_ROWS), 0, numbers, arrays)
        if not all(map(math.isfinite, outputs[: len(sums) : 2])) and (blame := blame_rows(cost, dataset, part)):
            raise ValueError(blame)
        sums += outputs[: len(sums)]
        if tally:
            tally.add(arrays, outputs[len(sums) :], scoring.first.form.shapes)
    return sums


def score(
    cost: Cost, data: DataSets, metrics: dict[str, AnyMetric], communicator: Communicator, setting: Setting = PLAINLY
) -> dict[str, Any]:
    """On every rank: the loss, its terms and the metrics."""
    if data.names:
        layout, sums = sums_over_sets(cost, data, lambda form: _build(cost, form, bool(metrics)), communicator, setting)
        return layout.figures(sums)
    dataset, build = data.sets[0], _build(cost, data.sets[0].form, bool(metrics))
    tally = _Metrics(cost, dataset, metrics) if metrics else None
    with Inference(
        cost, dataset, ("score", bool(metrics)), lambda rows: cost.request([rows], build), communicator, setting
    ) as scoring:
        sums = communicator.together(lambda: _own_sums(cost, dataset, scoring, tally, communicator))
        communicator.sum_in_place(sums)
        figures = scoring.first.form.figures(sums)
    if twice := figures.keys() & metrics.keys():
        raise ValueError(f"a term of the cost and a metric are both called {twice.pop()!r}; rename one")
    return figures | (tally.results(communicator) if tally else {})
