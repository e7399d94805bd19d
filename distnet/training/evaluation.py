"""Run a model over many rows, split among the ranks."""

import functools
import itertools
import math
import socket
from typing import Any

import numpy as np

from ..compile.rows import PARTIAL, Split
from ..core.arguments import instance
from ..core.arrays import Batch, blocks, members
from ..core.calls import output_build
from ..core.errors import ShapeError
from ..core.function import ParametricFunction
from ..core.running import Request
from ..core.settings import describe_model
from ..core.tracing import ModelTrace
from ..core.weights import cleared
from ..costs.cost import Cost
from ..costs.metrics import AnyMetric, Metric, named_metrics
from ..costs.weighing import function_result, joined_weights, metric_sums
from ..data.dataset import Dataset
from ..data.feed import Part
from ..data.fingerprint import fingerprint, model_contents, require_agreement
from ..distributed.communicator import SINGLE, Communicator
from ..distributed.job import resolve
from .checks import blame_rows
from .inference import BATCH_ROWS, Inference

_ROUND_BYTES = 1 << 24


def _agree(communicator: Communicator, dataset: Dataset, model: ParametricFunction, settings: dict[str, Any]) -> None:
    dataset.join_shards(communicator)
    described = communicator.together(lambda: fingerprint(dataset) | settings | model_contents(model))
    require_agreement(communicator, described)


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


def _scoring(cost: Cost, dataset: Dataset, has_metrics: bool, step: int) -> Inference:
    """Its outputs are the loss, the weight, each term, and for metrics the prediction and the ranking."""

    def build(trace: ModelTrace, data: Any) -> Any:
        found = cost.measure_batch(trace, dataset.form, data[0])
        if has_metrics and (found.prediction is None or isinstance(found.prediction, tuple)):
            raise ValueError("metrics need a Cost whose model has one output")
        seen = [(each.node, Split(0)) for each in (found.prediction, found.ranking) if has_metrics]
        return [*((node, PARTIAL) for node in (found.loss, found.weight, *found.terms.values())), *seen], list(
            found.terms
        )

    return Inference(cost, dataset, ("score", has_metrics), lambda rows: cost.request([rows], build), step)


def _score_own_rows(
    cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric], rank: int, size: int, step: int
) -> tuple[list[str], list[Any], list[Any]]:
    """The terms' names; the sums for the cost and for each `Metric`; and the rows that functions need."""
    additive, loss = [metric for metric in metrics.values() if isinstance(metric, Metric)], cost.losses[0]
    for metric in additive:
        metric.start(loss, cleared(*dataset.unpack((dataset.first_rows or [dataset.first_row])[0])[1:]))
    kept = []
    with _scoring(cost, dataset, bool(metrics), step) as scoring:
        names = scoring.first.form
        totals: list[Any] = [np.zeros(2 + len(names)), *(None for _ in additive)]
        for numbers, arrays, outputs in scoring.run(*scoring.edges(0, dataset.local_rows, size)[rank : rank + 2]):
            part = Part(min(dataset.local_rows, BATCH_ROWS), 0, numbers, arrays)
            if not math.isfinite(outputs[0]) and (blame := blame_rows(cost, dataset, part)):
                raise ValueError(blame)
            totals[0] += outputs[: len(totals[0])]
            if not metrics:
                continue
            (prediction, ranking), (_, y, weights) = outputs[-2:], dataset.unpack(arrays)
            y = y.reshape(loss.target_shape(prediction.shape, y.shape))  # so that no metric broadcasts
            for index, metric in enumerate(additive, 1):
                found = metric_sums(metric, ranking if metric.ranks_classes else prediction, y, weights)
                totals[index] = _merged(metric, totals[index], found)
            if len(additive) < len(metrics):
                kept.append((prediction.copy(), np.array(y), weights))
    return names, totals, kept


def score(
    cost: Cost, dataset: Dataset, metrics: dict[str, AnyMetric], communicator: Communicator, step: int = 0
) -> dict[str, Any]:
    rank, size = (0, 1) if dataset.is_local else (communicator.rank, communicator.size)
    names, totals, kept = communicator.together(lambda: _score_own_rows(cost, dataset, metrics, rank, size, step))
    communicator.sum_in_place(totals[0])
    (loss, weight, *terms), sums = totals[0].tolist(), iter(totals[1:])
    figures = zip(("loss", *names), (loss, *terms), strict=True)
    results: dict[str, Any] = {name: total / weight if weight else 0.0 for name, total in figures}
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
        dataset.require_rows(with_targets=cost.needs_targets)
        return score(cost, dataset, named, communicator)
    with communicator.operation("evaluate", stall_timeout):
        dataset = communicator.together(lambda: Dataset(x, y, sample_weight, model=cost.estimator))
        _agree(communicator, dataset, cost.estimator, cost.settings() | {"metrics": list(named)})
        communicator.together(lambda: dataset.require_rows(with_targets=cost.needs_targets))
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
    build = output_build(model, dataset.has_several)
    with Inference(model, dataset, "predict", lambda rows: Request(model, [rows], build)) as inference:
        like = tuple(communicator.together(inference.first_outputs))
        results = _fill(inference, like, dataset.local_rows, out, communicator)
        return results if inference.first.form else results[0]


def _fill(inference: Inference, like: Batch, rows: int, out: Any, communicator: Communicator) -> tuple[Any, ...]:
    """Works in rounds, so that only `out` ever has to hold the whole result."""
    result = tuple(np.empty((rows, *y.shape[1:]), y.dtype) for y in like) if out is None else out
    communicator.together(lambda: None if out is None else _check_out(out, like, rows))
    is_direct = out is None or communicator.size == 1
    batches = _ROUND_BYTES // BATCH_ROWS // max(1, sum(y.nbytes for y in like))
    round_rows = max(1, rows) if is_direct else max(1, batches) * BATCH_ROWS
    # Ranks of one node that map one file see each other's writes, so one of them is enough.
    files = communicator.node.all_gather(
        [(socket.gethostname(), _mapped_file(y)) for y in members(result)] if not is_direct else None
    )
    writes = (
        is_direct
        or not all(map(_mapped_file, members(result)))
        or files.index(files[communicator.node.rank]) == communicator.node.rank
    )

    for part in blocks(0, rows, round_rows):
        count = part.stop - part.start
        edges = [edge - part.start for edge in inference.edges(part.start, part.stop, communicator.size)]
        buffers = members(result) if is_direct else [np.empty((count, *y.shape[1:]), y.dtype) for y in members(like)]

        def fill(first: int = part.start, buffers: Any = buffers, edges: list[int] = edges) -> None:
            for numbers, _, outputs in inference.run(
                first + edges[communicator.rank], first + edges[communicator.rank + 1]
            ):
                for buffer, y in zip(buffers, outputs, strict=False):
                    buffer[numbers.start - first : numbers.stop - first] = y

        communicator.together(fill)
        for target, buffer in zip(members(result), buffers, strict=True):
            communicator.gather_rows(buffer, edges)
            if writes and not is_direct:
                target[part] = buffer
    if out is not None:
        communicator.together(lambda: _flush(out))
    return members(result)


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
