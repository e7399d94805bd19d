"""Inputs, targets and weights that belong together, checked on one rank and compared across ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import Batch, is_several
from ..core.errors import MismatchError
from ..distributed.communicator import Communicator, on_every_rank
from .sources import ArraySource, Source, as_source, is_path, read_rows

_SAMPLED_ROWS, _SAMPLED_VALUES = 128, 4096
_FORM = ("first_row", "names", "input_count", "has_several", "has_targets", "has_weights")
_TOLERANCE = 1e-5  # ranks on different processors may round their preprocessing differently


@dataclass
class LocalShard:
    """This rank's own rows of data that is already split. Sizes may differ, and may be zero."""

    x: Any
    y: Any = None
    sample_weight: Any = None


class Dataset:
    """`sources` holds each input, then the targets and the weights if there are any."""

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, label: str = "") -> None:
        self.is_local = isinstance(x, LocalShard)
        if self.is_local:
            if y is not None or sample_weight is not None:
                raise TypeError("a LocalShard holds its own targets and weights: pass dn.LocalShard(x, y) alone")
            x, y, sample_weight = x.x, x.y, x.sample_weight
        self.has_several = is_several(x) or (isinstance(x, tuple) and any(map(is_path, x)))
        given = {f"x[{index}]": item for index, item in enumerate(x)} if self.has_several else {"x": x}
        self.input_count, self.label = len(given), label
        given |= {name: item for name, item in (("y", y), ("sample_weight", sample_weight)) if item is not None}
        self.names = [label + name for name in given]
        self.sources = [as_source(item, name) for name, item in zip(self.names, given.values(), strict=True)]
        self.has_targets, self.has_weights = y is not None, sample_weight is not None
        self.local_rows = self.rows = len(self.sources[0])
        self.shard_sizes, self._shard_sums = [self.rows], list[Any]()
        for name, source in zip(self.names, self.sources, strict=True):
            if len(source) != self.rows:
                raise ValueError(f"{self.names[0]} has {self.rows} rows, but {name} has {len(source)}; they must match")
        self.first_row = self.read(range(1)) if self.rows else []

    def read(self, rows: np.ndarray | range) -> list[np.ndarray]:
        return [read_rows(source, name, rows) for source, name in zip(self.sources, self.names, strict=True)]

    def unpack(self, arrays: Any) -> tuple[Batch, Any, Any]:
        """`(x, y, sample_weight)` from one array for each source."""
        count = self.input_count
        x = tuple(arrays[:count]) if self.has_several else arrays[0]
        return x, arrays[count] if self.has_targets else None, arrays[-1] if self.has_weights else None

    def in_memory(self) -> list[np.ndarray | None]:
        """The arrays that can be checked whole at little cost, and `None` for the others."""
        return [s.array if isinstance(s, ArraySource) and not s.mapped_tables() else None for s in self.sources]

    def join_shards(self, communicator: Communicator) -> None:
        """Learn the other ranks' sizes. A rank with no rows borrows one to learn their form."""
        if not self.is_local:
            return
        form = {name: row.shape[1:] for name, row in zip(self.names, self.first_row, strict=False)}
        sizes, forms, sums = zip(
            *communicator.all_gather((self.local_rows, form, [_row_sums(row) for row in self.first_row])), strict=True
        )
        self.shard_sizes, self.rows, self._shard_sums = list(sizes), sum(sizes), [each for each in sums if each]
        filled = [rank for rank, rows in enumerate(sizes) if rows]
        if odd := [rank for rank in filled if forms[rank] != forms[filled[0]]]:
            shown = (f"rank {rank} has {forms[rank]}" for rank in (filled[0], odd[0]))
            raise on_every_rank(MismatchError(f"the shards' rows differ in shape: {', but '.join(shown)}"))
        if 0 < len(filled) < communicator.size:
            lent = communicator.share({name: getattr(self, name) for name in _FORM}, filled[0])
            if not self.local_rows:
                vars(self).update(lent)
                self.sources = [ArraySource(row[:0]) for row in self.first_row]

    def require_rows(self, with_targets: bool) -> None:
        if self.rows == 0:
            raise ValueError(f"{self.names[0]} is empty; at least one row is needed")
        if with_targets and not self.has_targets:
            raise TypeError(f"the targets, {self.label}y, are missing")

    def fingerprint(self) -> dict[str, Any]:
        """Shapes, and sums over sampled rows, to compare with `differences`."""
        described: dict[str, Any] = {}
        for index, (name, source) in enumerate(zip(self.names, self.sources, strict=True)):
            if not self.is_local:
                described[f"shape of {name}"] = list(source.shape)
                described[f"values of {name}"] = sampled_sums(source, name)
            elif self.rows:
                described[f"shape of {name}"] = [self.rows, *source.shape[1:]]
                firsts = {key: [shard[index][key][0] for shard in self._shard_sums] for key in ("sums", "sizes")}
                described[f"values of {name}"] = firsts | {"split": self.shard_sizes}
        if not self.is_local and (edges := self.chunk_edges()) is not None:  # they decide the order
            described[f"number of {self.label}chunks, and rows in the first"] = [len(edges) - 1, *edges[1:2].tolist()]
        return described

    def chunk_edges(self) -> np.ndarray | None:
        """Those of the chunked source with the largest rows, which is the dearest to read out of order."""
        by_width = sorted(self.sources, key=lambda source: -source.row_bytes)
        return next((edges for source in by_width if (edges := source.chunk_edges()) is not None), None)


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
