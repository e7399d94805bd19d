"""Descriptions of data and settings, compared across ranks and with a checkpoint's."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..core.errors import MismatchError
from ..core.parametrized import Parametrized
from ..distributed.communicator import Communicator
from .concatenated import Concatenated
from .dataset import Dataset
from .digest import Digest, combined, differing_columns, digest, digest_in_any_order, digest_rows
from .sources import ArraySource, Repeated, Source, read_rows
from .windows import WindowSource

_SAMPLED_ROWS, _SAMPLED_BYTES = 128, 1 << 23
_SMALL_FILE_BYTES = 1 << 24  # a mapped file of labels, say, is read whole


def outline(dataset: Dataset) -> dict[str, Any]:
    """What can be told without reading the data."""
    sources = zip(dataset.names, dataset.sources, strict=True) if dataset.rows or not dataset.is_local else ()
    described: dict[str, Any] = {f"shape of {name}": [dataset.rows, *source.shape[1:]] for name, source in sources}
    if not dataset.is_local and (edges := dataset.chunk_edges()) is not None:  # they decide the order
        described[f"number of {dataset.label}chunks, and rows in the first"] = [len(edges) - 1, *edges[1:2].tolist()]
    return described


def contents(dataset: Dataset) -> dict[str, Any]:
    """Digests of all the data that is in memory, and of sampled rows of files. Shards differ, and have none."""
    sources = () if dataset.is_local else zip(dataset.names, dataset.sources, strict=True)
    return {f"values of {name}": _digests(source, name) for name, source in sources}


def fingerprint(dataset: Dataset) -> dict[str, Any]:
    return outline(dataset) | contents(dataset)


def shard_contents(dataset: Dataset, communicator: Communicator) -> dict[str, Any]:
    """`contents` of all ranks' shards together. Of two different splits, only the columns' totals can be compared."""

    def own(source: Source, name: str) -> dict[str, Digest]:
        found = {f"{kind} of {dataset.shard_sizes}": each for kind, each in _digests(source, name).items()}
        if isinstance(source, Repeated):
            return found
        return found | ({"totals": _over(source, name, digest_in_any_order)} if _is_read_whole(source) else {})

    sources = list(zip(dataset.sources, dataset.names, strict=True)) if dataset.local_rows else []
    shards = [*filter(None, communicator.all_gather(communicator.together(lambda: [own(*pair) for pair in sources])))]
    return {
        f"values of {name}": {
            kind: combined([each[kind] for each in parts]) for kind in parts[0] if all(kind in each for each in parts)
        }
        for name, parts in zip(dataset.names, zip(*shards, strict=True), strict=False)
    }


def array_contents(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape), "whole": digest(array)}


def model_contents(model: Parametrized) -> dict[str, Any]:
    arrays = (*model.parameters.items(), *model.buffers.items())
    return {f"values of the model's {name!r}": array_contents(array) for name, array in arrays}


def _is_read_whole(source: Source) -> bool:
    if isinstance(source, Concatenated):
        parts = (part for part, _ in source._parts)
        is_of_arrays = all(map(_is_read_whole, parts))
    else:
        is_of_arrays = isinstance(source, ArraySource)
    return is_of_arrays and sum(table.nbytes for _, table in source.mapped_tables()) <= _SMALL_FILE_BYTES


def _over(source: Source, name: str, method: Callable[..., Digest]) -> Digest:
    return method(partial(read_rows, source, name), tuple(source.shape), np.dtype(source.dtype))


def _digests(source: Source, name: str) -> dict[str, Digest]:
    """The sample serves where the same data is a file on one side, and in memory on the other."""
    source = ArraySource(source.row) if isinstance(source, Repeated) else source
    found = {"whole": _over(source, name, digest_rows)} if _is_read_whole(source) else {}
    if isinstance(source, WindowSource) and _is_read_whole(source.series):
        found["series"] = _over(source.series, name, digest_rows)
    if len(source):
        sample = sampled_rows(source, name)
        is_all = "whole" in found and len(sample) == len(source)
        found["sample"] = found["whole"] if is_all else digest(sample)
    return found


def sampled_rows(source: Source, name: str) -> np.ndarray:
    """Rows spread over a source that has some. Stored checkpoints depend on which they are."""
    count = min(len(source), _SAMPLED_ROWS, max(2, _SAMPLED_BYTES // source.row_bytes))
    if (edges := source.chunk_edges()) is None:
        return read_rows(source, name, np.linspace(0, len(source) - 1, count).astype(np.int64))
    chunks = sorted({0, (len(edges) - 1) // 2, len(edges) - 2})  # few, since each is unpacked whole
    unpacked = (read_rows(source, name, range(*edges[chunk : chunk + 2])) for chunk in chunks)
    return np.ma.concatenate([rows[:: 1 + len(chunks) * len(rows) // count].copy() for rows in unpacked])


def glance(dataset: Dataset) -> int:
    """A number that tells one set of inputs and targets from the next, at no cost: it reads no file."""
    number, count = 0, dataset.input_count + dataset.form.targets
    for source, name, first in zip(dataset.sources[:count], dataset.names, dataset.first_row, strict=False):
        rows = sampled_rows(source, name) if len(source) and _is_read_whole(source) else first
        number = zlib.crc32(rows.tobytes(), number)
    return number


def _difference(first: Any, second: Any) -> str | None:
    """`None` if they are alike, and otherwise any words on where they differ."""
    if isinstance(first, float) and isinstance(second, float):
        is_alike = math.isclose(first, second) or (math.isnan(first) and math.isnan(second))
    elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        is_alike = all(_difference(*pair) is None for pair in zip(first, second, strict=True))
    elif not (isinstance(first, dict) and isinstance(second, dict)):
        is_alike = first == second
    elif "digest" in first and "digest" in second:
        columns = differing_columns(first, second)
        is_table = first["axes"] == second["axes"] == 1 and first["columns"] == second["columns"] > 1
        return None if not columns else f" (column {columns[0]} is the first to differ)" if is_table else ""
    elif "python" in first and first["python"] != second.get("python"):
        is_alike = True  # bytecode of different versions cannot be compared
    else:
        found = (_difference(first[kind], second[kind]) for kind in first if kind in second)
        return next((words for words in found if words is not None), None)
    return None if is_alike else ""


def differences(first: dict[str, Any], second: dict[str, Any], first_name: str, second_name: str) -> list[str]:
    """In words, each setting or array that differs."""
    found = []
    for key in first | second:
        one, other = first.get(key), second.get(key)
        if (where := _difference(one, other)) is None:
            continue
        if not (isinstance(one, dict) or isinstance(other, dict)):
            found.append(f"{key} is {one} {first_name}, but {other} {second_name}")
        elif key.startswith("values of"):
            found.append(f"the {key} {first_name} are not those {second_name}{where}")
        else:
            found.append(f"{key} {first_name} is not that {second_name}{where}")
    return found


def require_agreement(communicator: Communicator, description: dict[str, Any]) -> None:
    """Raise on every rank unless all were given the same data and settings."""
    if communicator.size == 1:
        return
    first = communicator.share(description)

    def compare() -> None:
        if found := differences(first, description, "on rank 0", f"on rank {communicator.rank}"):
            raise MismatchError(
                f"the ranks were given different things: {'; '.join(found[:6])}. Every rank must pass the same data "
                "and settings: seed any random split, or wrap each rank's own rows in dn.LocalShard"
            )

    communicator.together(compare)
