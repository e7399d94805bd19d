"""Descriptions of data and settings, compared across ranks and with a checkpoint's."""

from typing import Any

import numpy as np

from ..core.errors import MismatchError
from ..distributed.communicator import Communicator
from .dataset import Dataset
from .sources import Source, read_rows

_SAMPLED_ROWS, _SAMPLED_VALUES = 128, 4096
_TOLERANCE = 1e-5  # ranks on different processors may round their preprocessing differently


def fingerprint(dataset: Dataset) -> dict[str, Any]:
    """Shapes, and sums over sampled rows, to compare with `differences`."""
    described: dict[str, Any] = {}
    for index, (name, source) in enumerate(zip(dataset.names, dataset.sources, strict=True)):
        if not dataset.is_local:
            described[f"shape of {name}"] = list(source.shape)
            described[f"values of {name}"] = sampled_sums(source, name)
        elif dataset.rows:
            described[f"shape of {name}"] = [dataset.rows, *source.shape[1:]]
            firsts = {key: [_row_sums(rows[index])[key][0] for rows in dataset.first_rows] for key in ("sums", "sizes")}
            described[f"values of {name}"] = firsts | {"split": dataset.shard_sizes}
    if not dataset.is_local and (edges := dataset.chunk_edges()) is not None:  # they decide the order
        described[f"number of {dataset.label}chunks, and rows in the first"] = [len(edges) - 1, *edges[1:2].tolist()]
    return described


def sampled_sums(source: Source, name: str) -> dict[str, list[float]]:
    """`_row_sums` of rows spread over the source."""
    count = min(len(source), _SAMPLED_ROWS, max(2, (1 << 23) // source.row_bytes))
    if count == 0:
        return {"sums": [], "sizes": []}
    if (edges := source.chunk_edges()) is None:
        return _row_sums(read_rows(source, name, np.linspace(0, len(source) - 1, count).astype(np.int64)))
    chunks = sorted({0, (len(edges) - 1) // 2, len(edges) - 2})  # few, since each is unpacked whole
    contents = (read_rows(source, name, range(*edges[chunk : chunk + 2])) for chunk in chunks)
    return _row_sums(np.concatenate([rows[:: 1 + len(chunks) * len(rows) // count].copy() for rows in contents]))


def _row_sums(rows: np.ndarray) -> dict[str, list[float]]:
    """For each row, a weighted sum, and the size that its rounding error scales with."""
    values = rows.reshape(len(rows), -1)
    values = np.nan_to_num(values[:, :: 1 + values.shape[1] // _SAMPLED_VALUES].astype(np.float64), posinf=0, neginf=0)
    weighted = values * (1.5 + np.sin(np.arange(values.shape[1])))
    return {"sums": weighted.sum(1).tolist(), "sizes": abs(weighted).sum(1).tolist()}


def _are_alike(first: Any, second: Any) -> bool:
    if not (isinstance(first, dict) and isinstance(second, dict) and "sums" in first and "sums" in second):
        return bool(first == second)
    if first.get("split") != second.get("split"):
        return True  # shards that were cut elsewhere have no sampled row in common
    if len(first["sums"]) != len(second["sums"]):
        return False
    sizes = np.array(first["sizes"])
    allowed = _TOLERANCE * (sizes + (np.median(sizes) if len(sizes) else 0))
    return bool((abs(np.subtract(first["sums"], second["sums"])) <= allowed).all())


def differences(first: dict[str, Any], second: dict[str, Any], first_name: str, second_name: str) -> list[str]:
    """In words, each setting or array that differs."""
    found = []
    for key in first | second:
        if not _are_alike(first.get(key), second.get(key)):
            is_sampled = isinstance(first.get(key) or second.get(key), dict)
            shown = f"{key} is {first.get(key)} {first_name}, but {second.get(key)} {second_name}"
            found.append(f"the {key} {first_name} are not those {second_name}" if is_sampled else shown)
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
