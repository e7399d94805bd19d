"""Run a model over many rows, split among the ranks."""

import socket
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...core.arguments import instance
from ...core.arrays import Batch, blocks, members
from ...core.calls import output_build
from ...core.errors import ShapeError
from ...core.function import ParametricFunction
from ...core.parametrized import Parametrized
from ...core.running import Request
from ...core.settings import describe_model
from ...costs.cost import Cost
from ...costs.metrics import named_metrics
from ...data.dataset import Dataset
from ...data.fingerprint import model_contents, require_agreement
from ...data.sets import DataSets
from ...distributed.communicator import SINGLE, Communicator, on_every_rank
from ...distributed.job import resolve
from ..checks.data import data_for, require_rows
from ..checks.identity import settings_of_ranks
from .inference import BATCH_ROWS, PLAINLY, Inference, Setting
from .scoring import score

_ROUND_BYTES = 1 << 24


def _agree(communicator: Communicator, data: DataSets, model: Parametrized, settings: dict[str, Any]) -> None:
    data.join_shards(communicator, is_checked=True)
    described = communicator.together(lambda: data.fingerprint() | settings | model_contents(model))
    require_agreement(communicator, described)


def evaluate(
    cost: Cost,
    x: Any,
    y: Any = None,
    *,
    metrics: Any = (),
    sample_weight: Any = None,
    dropout: bool = False,
    seed: int = 0,
    comm: Any = None,
    stall_timeout: float | None = None,
) -> dict[str, Any]:
    """`{"loss": ..., term: ..., metric: ...}` over exactly these rows, on every rank."""
    communicator, setting = resolve(comm), Setting.of(dropout, seed)
    instance("cost", cost, Cost, "dn.Cost(model, dn.MSE())")
    with communicator.operation("evaluate", stall_timeout) if communicator.size > 1 else nullcontext():
        data = communicator.together(lambda: data_for(cost, x, y, sample_weight))
        if communicator.size > 1:
            _agree(communicator, data, cost.trainable, settings_of_ranks(cost) | {"dropout and seed": [dropout, seed]})
        communicator.together(lambda: require_rows(cost, data))
        named = communicator.together(lambda: named_metrics(metrics, cost.losses, data.outputs))
        require_agreement(communicator, {"metrics": list(named)})
        return score(cost, data, named, communicator, setting)


def predict(
    model: ParametricFunction,
    x: Any,
    *,
    out: Any = None,
    dropout: bool = False,
    seed: int = 0,
    comm: Any = None,
    stall_timeout: float | None = None,
) -> Batch:
    """The model's output for every row, in order, on every rank. For a `LocalShard`, for this rank's rows.

    `out`, such as a memory map, is filled and returned instead of a new array. With `dropout`, layers draw their
    masks as in training, from `seed` and each row's number, while batch norm keeps to its running statistics.
    """
    communicator = resolve(comm)
    setting = Setting.of(dropout, seed)
    if not isinstance(model, ParametricFunction):
        instance("model", model, ParametricFunction, "dn.Sequential(...), or cost.estimator")
    is_one_batch = type(x) is np.ndarray and x.ndim and len(x) <= BATCH_ROWS
    if is_one_batch and communicator.size == 1 and out is None and setting is PLAINLY and not model.is_opaque:
        result = model.output(x)
        if type(result) is np.ndarray and result.shape[:1] == x.shape[:1]:
            return result
    with communicator.operation("predict", stall_timeout):
        data = communicator.together(lambda: DataSets(x, model=model))
        if communicator.size > 1:
            _agree(communicator, data, model, describe_model(model) | {"dropout and seed": [dropout, seed]})
        if data.names:
            raise on_every_rank(TypeError("predict takes one data set, not a dict of them"))
        dataset = data.sets[0]
        build = output_build(model, dataset.form.has_several_inputs)
        with Inference(
            model, dataset, "predict", lambda rows: Request(model, [rows], build), communicator, setting
        ) as inference:
            if dataset.is_local:
                return communicator.together(lambda: _predict(inference, dataset, out, SINGLE))
            return _predict(inference, dataset, out, communicator)


def _predict(inference: Inference, dataset: Dataset, out: Any, communicator: Communicator) -> Batch:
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
