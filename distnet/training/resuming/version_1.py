"""How checkpoints of format version 1 describe their data: by a weighted sum of each of a few rows."""

from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...data.fingerprint import sampled_rows

_SAMPLED_VALUES, _TOLERANCE = 4096, 1e-5


def _row_sums(rows: np.ndarray) -> np.ndarray:
    values = np.asarray(rows).reshape(len(rows), -1)
    values = np.nan_to_num(values[:, :: 1 + values.shape[1] // _SAMPLED_VALUES].astype(np.float64), posinf=0, neginf=0)
    return (values * (1.5 + np.sin(np.arange(values.shape[1])))).sum(1)


def data_differences(stored: dict[str, Any], dataset: Dataset) -> list[str]:
    found = []
    for index, (name, source) in enumerate(zip(dataset.names, dataset.sources, strict=True)):
        entry = stored.get(f"values of {name}")
        if entry is None or entry.get("split") != (dataset.shard_sizes if dataset.is_local else None):
            continue  # shards that were cut elsewhere have no sampled row in common
        firsts = [rows[index] for rows in dataset.first_rows]
        sums = _row_sums(np.concatenate(firsts) if dataset.is_local else sampled_rows(source, name))
        allowed = _TOLERANCE * np.add(entry["sizes"], np.median(entry["sizes"]))
        if len(sums) != len(allowed) or not (abs(sums - entry["sums"]) <= allowed).all():
            found.append(f"the values of {name} in the checkpoint are not those now")
    return found
