"""Inputs, targets and weights that belong together, checked on one rank and compared across ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import Batch, is_several
from ..core.errors import MismatchError
from ..distributed.communicator import Communicator, on_every_rank
from .sources import ArraySource, as_source, is_path, read_rows

_FORM = ("first_row", "names", "input_count", "has_several", "has_targets", "has_weights")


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
        self.shard_sizes, self.first_rows = [self.rows], list[Any]()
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
        sizes, forms, firsts = zip(*communicator.all_gather((self.local_rows, form, self.first_row)), strict=True)
        self.shard_sizes, self.rows, self.first_rows = list(sizes), sum(sizes), [each for each in firsts if each]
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

    def chunk_edges(self) -> np.ndarray | None:
        """Those of the chunked source with the largest rows, which is the dearest to read out of order."""
        by_width = sorted(self.sources, key=lambda source: -source.row_bytes)
        return next((edges for source in by_width if (edges := source.chunk_edges()) is not None), None)
