"""Run a model over many rows, split among the ranks."""

import functools
import itertools
import math
import socket
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import inference
from ..core.arguments import instance
from ..core.arrays import Batch, even_edge, input_types, like_batch, map_batch, members
from ..core.context import Backward, Context, no_gradient
from ..core.errors import ShapeError
from ..core.function import ParametricFunction
from ..core.layer import Layer
from ..core.settings import describe_model
from ..core.weights import cleared
from ..costs.cost import Cost
from ..costs.cross_entropy import Classification
from ..costs.metrics import AnyMetric, Metric, named_metrics
from ..costs.weighing import function_result, joined_weights, metric_sums
from ..data.dataset import Dataset
from ..data.feed import Part
from ..data.fingerprint import fingerprint, model_contents, require_agreement
from ..data.sources import runs_of
from ..distributed.communicator import SINGLE, Communicator
from ..distributed.job import resolve
from ..kernels.elementwise import assign
from ..kernels.runtime.tape import empty
from .checks import blame_rows

_ROUND_BYTES, _READ_BYTES = 1 << 24, 1 << 23


def _blocks(dataset: Dataset, start: int, stop: int, block_rows: int) -> Iterator[tuple[range, list[np.ndarray]]]:
    """Rows in order. They are read in larger runs that end where the source's chunks do."""
    widest = max(dataset.sources, key=lambda source: source.row_bytes)
    for run in runs_of(widest, range(start, stop), max(1, _READ_BYTES // widest.row_bytes // block_rows) * block_rows):
        arrays = dataset.read(run)
        for block in inference.blocks(0, len(run), block_rows):
            yield run[block], [array[block] for array in arrays]


def _agree(communicator: Communicator, dataset: Dataset, model: ParametricFunction, settings: dict[str, Any]) -> None:
    dataset.join_shards(communicator)
    described = communicator.together(lambda: fingerprint(dataset) | settings | model_contents(model))
    require_agreement(communicator, described)


class _Scoring(Layer):
    """A cost as a function, so that one tape holds the model and the loss: `(x..., y, weights?)`."""

    takes_anything = True

    def __init__(self, cost: Cost, dataset: Dataset) -> None:
        self.scorer, self._cost = cost.scorer, weakref.ref(cost)
        self._form = dataset.has_several, dataset.input_count

    def trace(self, batch: Batch, context: Context) -> tuple[Batch, Backward]:
        cost, (has_several, count) = self._cost(), self._form
        assert cost is not None
        x = batch[:count] if has_several else batch[0]
        if not has_several and input_types(x, context.dtype) == (context.dtype,):
            x = context.real(x)
        scores = context.call("", self.scorer, x)[0]
        y = batch[count]
        y = context.real(y) if cost.loss.target_type(y.dtype, context.dtype) == context.dtype else y
        sums = assign(empty((2,), np.float64), 0.0)
        cost.measure(scores, y, context.real(batch[-1]) if len(batch) > count + 1 else None, 1, sums)
        is_logits = isinstance(cost.loss, Classification) and not cost.scores_probabilities
        prediction = cost.loss.probabilities(scores) if is_logits else scores
        ranking = scores if getattr(cost.loss, "normalization", None) == "softmax" else prediction
        return (sums, prediction, ranking), no_gradient


_scorings: weakref.WeakKeyDictionary[Cost, dict[Any, _Scoring]] = weakref.WeakKeyDictionary()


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


def _score_own_rows(
    cost: Cost, dataset: Dataset, rows: range, metrics: dict[str, AnyMetric]
) -> tuple[list[Any], list[Any]]:
    """The sums for the loss and for each `Metric`, and the predictions, targets and weights that functions need."""
    scorings, form = _scorings.setdefault(cost, {}), (dataset.has_several, dataset.input_count)
    scoring = scorings.get(form) or scorings.setdefault(form, _Scoring(cost, dataset))
    additive = [metric for metric in metrics.values() if isinstance(metric, Metric)]
    for metric in additive:
        metric.start(cost.loss, cleared(*dataset.unpack((dataset.first_rows or [dataset.first_row])[0])[1:]))
    totals: list[Any] = [np.zeros(2), *(None for _ in additive)]
    is_checked = False
    kept, runner = [], inference.acquire(scoring)
    size = runner.measure(scoring, tuple(dataset.first_row))[0]
    for numbers, arrays in _blocks(dataset, rows.start, rows.stop, size):
        sums, prediction, ranking = runner.run(scoring, tuple(arrays))
        if not math.isfinite(sums[0]) and (blame := blame_rows(cost, dataset, Part(0, 0, numbers, arrays))):
            raise ValueError(blame)
        if not is_checked:
            cost.check_scores(ranking)
            is_checked = True
        _, y, weights = dataset.unpack(arrays)
        y = y.reshape(cost.loss.target_shape(prediction.shape, y.shape))  # so that no metric broadcasts
        totals[0] += sums
        for index, metric in enumerate(additive, 1):
            found = metric_sums(metric, ranking if metric.ranks_classes else prediction, y, weights)
            totals[index] = _merged(metric, totals[index], found)
        if len(additive) < len(metrics):
            kept.append((prediction.copy(), np.array(y), weights))
    inference.release(scoring, runner)
    return totals, kept


def score(cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric], communicator: Communicator) -> dict[str, Any]:
    rank, size = (0, 1) if dataset.is_local else (communicator.rank, communicator.size)
    rows = range(even_edge(dataset.local_rows, rank, size), even_edge(dataset.local_rows, rank + 1, size))
    totals, kept = communicator.together(lambda: _score_own_rows(cost, dataset, rows, metrics))
    communicator.sum_in_place(totals[0])
    (loss, weight), sums = totals[0].tolist(), iter(totals[1:])
    results: dict[str, Any] = {"loss": loss / weight if weight else 0.0}
    whole: list[Any] = []
    for name, metric in metrics.items():
        if isinstance(metric, Metric):
            total = _over_ranks(metric, next(sums), communicator)
            results[name] = math.nan if total is None else metric.result(total)
            continue
        if not whole:
            predictions, targets, weights = zip(*itertools.chain(*communicator.all_gather(kept)), strict=True)
            whole = [np.concatenate(predictions), np.concatenate(targets), joined_weights(targets, weights)]
        compute = functools.partial(function_result, name, metric, *whole)
        results[name] = communicator.on_first_rank(compute, patiently=True)
    return results


def evaluate(
    cost: Cost,
    x: Any,
    y: Any = None,
    *,
    metrics: Any = (),
    sample_weight: Any = None,
    comm: Any = None,
    stall_timeout: float | None = None,
) -> dict[str, Any]:
    """`{"loss": ..., metric: ...}` over exactly these rows, on every rank."""
    communicator = resolve(comm)
    named = named_metrics(metrics, instance("cost", cost, Cost, "dn.Cost(model, dn.MSE())").loss)
    if communicator.size == 1:
        dataset = Dataset(x, y, sample_weight, model=cost.estimator)
        dataset.require_rows(with_targets=True)
        return score(cost, dataset, named, communicator)
    with communicator.operation("evaluate", stall_timeout):
        dataset = communicator.together(lambda: Dataset(x, y, sample_weight, model=cost.estimator))
        _agree(communicator, dataset, cost.estimator, cost.settings() | {"metrics": list(named)})
        communicator.together(lambda: dataset.require_rows(with_targets=True))
        return score(cost, dataset, named, communicator)


def predict(
    model: ParametricFunction, x: Any, *, out: Any = None, comm: Any = None, stall_timeout: float | None = None
) -> Batch:
    """The model's output for every row, in order, on every rank. For a `LocalShard`, for this rank's rows.

    `out`, such as a memory map, is filled and returned instead of a new array.
    """
    communicator = resolve(comm)
    if not isinstance(model, ParametricFunction):
        instance("model", model, ParametricFunction, "dn.Sequential(...), or cost.estimator")
    if communicator.size == 1 and out is None and type(x) is np.ndarray and x.ndim and len(x) <= 2:
        return model.output(x)
    with communicator.operation("predict", stall_timeout):
        dataset = communicator.together(lambda: Dataset(x, model=model))
        if communicator.size > 1:
            _agree(communicator, dataset, model, describe_model(model))
        if dataset.is_local:
            return communicator.together(lambda: _predict(model, dataset, out, SINGLE))
        return _predict(model, dataset, out, communicator)


def _predict(model: ParametricFunction, dataset: Dataset, out: Any, communicator: Communicator) -> Batch:
    """Works in rounds, so that only `out` ever has to hold the whole result."""
    rows, runner = dataset.local_rows, inference.acquire(model)
    sample = dataset.unpack(dataset.first_row or [np.zeros((1, *s.shape[1:]), s.dtype) for s in dataset.sources])[0]
    size, like = communicator.together(lambda: runner.measure(model, sample))
    result = map_batch(lambda y: np.empty((rows, *y.shape[1:]), y.dtype), like) if out is None else out
    communicator.together(lambda: None if out is None else _check_out(out, like, rows))
    is_direct = out is None or communicator.size == 1
    round_rows = max(
        1, rows if is_direct else communicator.size * size, _ROUND_BYTES // max(1, sum(y.nbytes for y in members(like)))
    )
    # Ranks of one node that map one file see each other's writes, so one of them is enough.
    files = communicator.node.all_gather(
        [(socket.gethostname(), _mapped_file(y)) for y in members(result)] if not is_direct else None
    )
    writes = (
        is_direct
        or not all(map(_mapped_file, members(result)))
        or files.index(files[communicator.node.rank]) == communicator.node.rank
    )

    for part in inference.blocks(0, rows, round_rows):
        count = part.stop - part.start
        edges = [even_edge(count, rank, communicator.size) for rank in range(communicator.size + 1)]
        buffers = members(result) if is_direct else [np.empty((count, *y.shape[1:]), y.dtype) for y in members(like)]

        def fill(first: int = part.start, buffers: Any = buffers, edges: list[int] = edges) -> None:
            for numbers, arrays in _blocks(
                dataset, first + edges[communicator.rank], first + edges[communicator.rank + 1], size
            ):
                for buffer, y in zip(buffers, members(runner.run(model, dataset.unpack(arrays)[0])), strict=True):
                    buffer[numbers.start - first : numbers.stop - first] = y

        communicator.together(fill)
        for target, buffer in zip(members(result), buffers, strict=True):
            communicator.gather_rows(buffer, edges)
            if writes and not is_direct:
                target[part] = buffer
    inference.release(model, runner)
    if out is not None:
        communicator.together(lambda: _flush(out))
    return like_batch(like, list(members(result)))


def _flush(out: Batch) -> None:
    for array in members(out):
        if isinstance(array, np.memmap):
            array.flush()


def _mapped_file(array: Any) -> Any:
    is_shared = isinstance(array, np.memmap) and array.mode != "c" and array.filename and array.base is array._mmap  # type: ignore[attr-defined]
    return (str(array.filename), array.offset) if is_shared else None


def _check_out(out: Any, like: Batch, rows: int) -> None:
    wanted = [(rows, *y.shape[1:]) for y in members(like)]
    if (given := [getattr(y, "shape", None) for y in members(out)]) != wanted:
        raise ShapeError(f"out must have shape {', '.join(map(str, wanted))}, not {', '.join(map(str, given))}")
    if any(
        np.dtype(y.dtype).kind != "f" or not getattr(getattr(y, "flags", None), "writeable", True) for y in members(out)
    ):
        raise ValueError('out must be a writable array of floats; open a memory map with mode "w+" or "r+"')
