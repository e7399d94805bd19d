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
from ..core.arrays import Batch, even_edge, like_batch, map_batch, members
from ..core.context import Backward, Context, no_gradient
from ..core.errors import ShapeError
from ..core.function import ParametricFunction
from ..core.layer import Layer
from ..core.settings import describe_model
from ..costs.cost import Cost
from ..costs.cross_entropy import Classification
from ..costs.metrics import AnyMetric, Metric, named_metrics
from ..data.dataset import Dataset
from ..data.feed import Part
from ..data.fingerprint import fingerprint, require_agreement, sampled_sums
from ..data.sources import ArraySource
from ..distributed.communicator import SINGLE, Communicator
from ..distributed.job import resolve
from ..kernels.elementwise import assign
from ..kernels.runtime.tape import empty
from .checks import blame_rows

_ROUND_BYTES, _READ_BYTES = 1 << 24, 1 << 23


def _blocks(dataset: Dataset, start: int, stop: int, block_rows: int) -> Iterator[tuple[range, list[np.ndarray]]]:
    """Rows in order. They are read in larger runs that end where the source's chunks do."""
    widest = max(dataset.sources, key=lambda source: source.row_bytes)
    edges, run_rows = widest.chunk_edges(), max(1, _READ_BYTES // widest.row_bytes // block_rows) * block_rows
    while start < stop:
        end = min(stop, start + run_rows)
        end = end if edges is None else min(stop, int(edges[np.searchsorted(edges, end)]))
        arrays = dataset.read(range(start, end))
        for block in inference.blocks(0, end - start, block_rows):
            yield range(start + block.start, start + block.stop), [array[block] for array in arrays]
        start = end


def _agree(communicator: Communicator, dataset: Dataset, model: ParametricFunction, settings: dict[str, Any]) -> None:
    def describe() -> dict[str, Any]:
        weights = {name: ArraySource(np.atleast_1d(array)) for name, array in model.parameters.items()}
        sampled = {f"values of the model's {name!r}": sampled_sums(source, name) for name, source in weights.items()}
        return fingerprint(dataset) | settings | sampled

    dataset.join_shards(communicator)
    require_agreement(communicator, communicator.together(describe))


class _Scoring(Layer):
    """A cost as a function, so that one tape holds the model and the loss: `(x..., y, weights?)`."""

    takes_anything = True

    def __init__(self, cost: Cost, dataset: Dataset) -> None:
        self.scorer, self._cost = cost.scorer, weakref.ref(cost)
        self._form = dataset.has_several, dataset.input_count, dataset.has_weights

    def trace(self, batch: Batch, context: Context) -> tuple[Batch, Backward]:
        cost, (has_several, count, has_weights) = self._cost(), self._form
        assert cost is not None
        x = batch[:count] if has_several else context.real(batch[0]) if batch[0].dtype.kind == "f" else batch[0]
        scores = context.call("", self.scorer, x)[0]
        y = batch[count]
        y = context.real(y) if cost.loss.target_type(y.dtype, context.dtype) == context.dtype else y
        sums = assign(empty((2,), np.float64), 0.0)
        cost.measure(scores, y, context.real(batch[-1]) if has_weights else None, 1, sums)
        is_logits = isinstance(cost.loss, Classification) and not cost.scores_probabilities
        prediction = cost.loss.probabilities(scores) if is_logits else scores
        ranking = scores if getattr(cost.loss, "normalization", None) == "softmax" else prediction
        return (sums, prediction, ranking), no_gradient


_scorings: weakref.WeakKeyDictionary[Cost, dict[Any, _Scoring]] = weakref.WeakKeyDictionary()


def _score_own_rows(
    cost: Cost, dataset: Dataset, rows: range, metrics: dict[str, AnyMetric]
) -> tuple[list[Any], list[Any]]:
    """The sums for the loss and for each `Metric`, and the predictions and targets that functions need."""
    scorings, form = _scorings.setdefault(cost, {}), (dataset.has_several, dataset.input_count, dataset.has_weights)
    scoring = scorings.get(form) or scorings.setdefault(form, _Scoring(cost, dataset))
    additive = [metric for metric in metrics.values() if isinstance(metric, Metric)]
    for metric in additive:
        metric.start(cost.loss, dataset.first_row[dataset.input_count])
    totals: list[Any] = []
    kept, runner = [], inference.acquire(scoring)
    size = runner.measure(scoring, tuple(dataset.first_row))[0]
    # A rank with no rows scores one all the same, to learn the shapes of the sums.
    for numbers, arrays in _blocks(dataset, rows.start, rows.stop, size) if rows else [(rows, dataset.first_row)]:
        sums, prediction, ranking = runner.run(scoring, tuple(arrays))
        if not math.isfinite(sums[0]) and (blame := blame_rows(cost, dataset, Part(0, 0, numbers, arrays))):
            raise ValueError(blame)
        if not totals:
            cost.check_scores(ranking)
        y = arrays[dataset.input_count]
        y = y.reshape(cost.loss.target_shape(prediction.shape, y.shape))  # so that no metric broadcasts
        found = [sums, *(metric.sums(ranking if metric.ranks_classes else prediction, y) for metric in additive)]
        found = [np.array(each, np.float64) if numbers else np.zeros(np.shape(each)) for each in found]
        totals = [total + each for total, each in zip(totals, found, strict=True)] if totals else found
        if len(additive) < len(metrics) and numbers:
            kept.append((prediction.copy(), np.array(y)))
    inference.release(scoring, runner)
    return totals, kept


def score(cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric], communicator: Communicator) -> dict[str, Any]:
    rank, size = (0, 1) if dataset.is_local else (communicator.rank, communicator.size)
    rows = range(even_edge(dataset.local_rows, rank, size), even_edge(dataset.local_rows, rank + 1, size))
    totals, kept = communicator.together(lambda: _score_own_rows(cost, dataset, rows, metrics))
    for total in totals:
        communicator.sum_in_place(total)
    (loss, weight), sums = totals[0].tolist(), iter(totals[1:])
    results: dict[str, Any] = {"loss": loss / weight if weight else 0.0}
    whole: list[np.ndarray] = []
    for name, metric in metrics.items():
        if isinstance(metric, Metric):
            results[name] = metric.result(next(sums))
            continue
        if not whole:
            pairs = itertools.chain.from_iterable(communicator.all_gather(kept))
            whole = list(map(np.concatenate, zip(*pairs, strict=True)))
        results[name] = communicator.on_first_rank(functools.partial(_mean_of, metric, *whole), patiently=True)
    return results


def _mean_of(metric: Any, prediction: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(metric(prediction, y)))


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
    """`{"loss": ..., metric: ...}` over exactly these rows, on every rank. Weights count in the loss alone."""
    communicator = resolve(comm)
    named = named_metrics(metrics, instance("cost", cost, Cost, "dn.Cost(model, dn.MSE())").loss)
    if communicator.size == 1:
        dataset = Dataset(x, y, sample_weight)
        dataset.require_rows(with_targets=True)
        return score(cost, dataset, named, communicator)
    with communicator.operation("evaluate", stall_timeout):
        dataset = communicator.together(lambda: Dataset(x, y, sample_weight))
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
        dataset = communicator.together(lambda: Dataset(x))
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
