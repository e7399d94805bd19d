"""Inputs, targets and weights that belong together, checked on one rank and compared across ranks."""

from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from ..core.arrays import Batch, is_several, unmasked
from ..core.errors import MismatchError
from ..core.form import Form
from ..core.matching import known_names, matched
from ..core.names import Names, as_table, names_of
from ..core.weights import shape_with_rows, without_masks
from ..distributed.communicator import Communicator, on_every_rank
from .sources import ArraySource, Repeated, Source, as_source, is_path, read_rows

_FORM = ("first_row", "names", "input_count", "has_several", "has_targets", "has_weights", "axis_names")


@dataclass
class LocalShard:
    """This rank's own rows of data that is already split. Sizes may differ, and may be zero."""

    x: Any
    y: Any = None
    sample_weight: Any = None


class Dataset:
    """`sources` holds each input, then the targets and the weights if there are any.

    Named data is put in the order that `model` was trained on. A mask becomes weights as its rows are read, so some
    rows may come with weights where none were given: `unpack` tells.
    """

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, label: str = "", model: Any = None) -> None:
        self.is_local = isinstance(x, LocalShard)
        if self.is_local:
            if y is not None or sample_weight is not None:
                raise TypeError("a LocalShard holds its own targets and weights: pass dn.LocalShard(x, y) alone")
            x, y, sample_weight = x.x, x.y, x.sample_weight
        self.has_several = is_several(x) or (isinstance(x, tuple) and any(map(is_path, x)))
        inputs = [as_table(item) for item in (x if self.has_several else (x,))]
        self.input_count, self.label, self._given = len(inputs), label, (inputs, y, sample_weight)
        self.has_targets, self.has_weights = y is not None, sample_weight is not None
        names = [f"x[{index}]" for index in range(len(inputs))] if self.has_several else ["x"]
        self.names = [label + name for name in names + ["y"] * self.has_targets + ["sample_weight"] * self.has_weights]
        self.axis_names: Names = {"inputs": [{}] * len(inputs), "targets": {}}
        if set(map(type, (*inputs, y, sample_weight))) <= {np.ndarray, NoneType}:  # `Trainer` comes here every step
            self._open()
        else:
            self._match({} if model is None else known_names(model, inputs))
        self.rows = self.local_rows
        self.shard_sizes, self.first_rows = [self.rows], list[Any]()

    def _match(self, known: Names) -> None:
        first = self._given[0][0]
        if not (self.is_local and hasattr(first, "__len__") and not len(first)):
            self._given = matched(*self._given, known, self.label)
        self.axis_names = {"inputs": list(map(names_of, self._given[0])), "targets": names_of(self._given[1])}
        self._open()

    def _open(self) -> None:
        inputs, y, weights = self._given
        self.sources = [as_source(item, name) for item, name in zip(inputs, self.names, strict=False)]
        self.local_rows = rows = len(self.sources[0])
        for source, name in zip(self.sources, self.names, strict=False):
            if isinstance(source, ArraySource) and isinstance(source.array, np.ma.MaskedArray):
                source.array = unmasked(source.array, name)
        if y is not None:
            self.sources.append(as_source(y, self.names[self.input_count]).with_nan_masked())
        if weights is not None:
            self.sources.append(self._weights_source(as_source(weights, self.names[-1]).with_nan_masked()))
        for name, source in zip(self.names, self.sources, strict=True):
            if len(source) != rows:
                hint = f" (one set of weights for all rows is {name}[None])" * name.endswith("sample_weight")
                raise ValueError(
                    f"{self.names[0]} has {rows} rows, but {name} has {len(source)}; they must match{hint}"
                )
        self.first_row = self.read(range(1)) if rows else []

    def _weights_source(self, source: Source) -> Source:
        shape = (
            shape_with_rows(source.shape, self.sources[-1].shape, self.names[-1]) if self.local_rows else source.shape
        )
        if shape[0] != 1 and (self.local_rows or len(shape) < 2):
            return source
        if shape[0] != 1:
            return ArraySource(np.empty((0, *shape[1:])))
        row = np.ma.filled(read_rows(source, self.names[-1], range(len(source))), 0)
        return Repeated(row.reshape(shape), self.local_rows)

    def follow(self, other: Dataset, is_transformed: bool) -> None:
        """Take the order of `other`'s names, unless a transform gives its rows another shape."""
        pairs = zip(self.sources[: self.input_count + 1], other.sources, strict=False)
        is_reshaped = is_transformed and any(sorted(ours.shape[1:]) != sorted(its.shape[1:]) for ours, its in pairs)
        if self.local_rows and self.has_axis_names and not is_reshaped:
            self._match(other.axis_names)

    @property
    def has_axis_names(self) -> bool:
        return any(self.axis_names["inputs"]) or bool(self.axis_names["targets"])

    def read(self, rows: np.ndarray | range) -> list[np.ndarray]:
        arrays = [read_rows(source, name, rows) for source, name in zip(self.sources, self.names, strict=True)]
        return self.plain(arrays, rows)

    def plain(self, arrays: list[np.ndarray], numbers: Any) -> list[np.ndarray]:
        """The rows with these `numbers`, as read from each source, with masks turned into weights."""
        if set(map(type, arrays)) <= {np.ndarray, np.memmap}:
            return arrays
        inputs = [unmasked(arrays[index], self.names[index], numbers) for index in range(self.input_count)]
        if not self.has_targets:
            return inputs
        y, weights = without_masks(*self.unpack(arrays)[1:])
        return [*inputs, y] if weights is None else [*inputs, y, weights]

    def for_steps(self, arrays: list[np.ndarray], numbers: Any) -> list[np.ndarray]:
        """As `plain`, but a row with masked inputs gets a weight of NaN, so that all ranks refuse its step together."""
        inputs, rest = arrays[: self.input_count], arrays[self.input_count :]
        gaps = [np.ma.getmaskarray(each).reshape(len(each), -1).any(1) for each in inputs if np.ma.is_masked(each)]
        if not (gaps and self.has_targets):
            return self.plain(arrays, numbers)
        filled = self.plain([*(np.ma.filled(each, 0) for each in inputs), *rest], numbers)
        weights, spoiled = self.unpack(filled)[2], np.where(np.any(gaps, 0), np.nan, 1)
        return [*filled[: self.input_count + 1], spoiled if weights is None else (weights.T * spoiled).T]

    def unpack(self, arrays: Any) -> tuple[Batch, Any, Any]:
        """`(x, y, sample_weight)` from the arrays of some rows."""
        return self.form.unpack(arrays)

    @property
    def form(self) -> Form:
        return Form(self.input_count, self.has_several, int(self.has_targets))

    def in_memory(self) -> list[np.ndarray | None]:
        """For each source, its array if that can be checked whole at little cost. It may be masked."""
        return [s.array if isinstance(s, ArraySource) and not s.mapped_tables() else None for s in self.sources]

    def join_shards(self, communicator: Communicator) -> None:
        """Learn the other ranks' sizes, and take the order of the first one's names.

        A rank with no rows borrows one to learn their form.
        """
        if not self.is_local:
            return
        own = self.axis_names if self.local_rows and self.has_axis_names else None
        sizes, forms, firsts, names = self._gather_forms(communicator, own)
        named = list(filter(None, names))
        if any(each != named[0] for each in named):
            communicator.together(lambda: self._match(named[0]) if own else None)
            sizes, forms, firsts, _ = self._gather_forms(communicator, None)
        self.axis_names = named[0] if named else self.axis_names
        self.shard_sizes, self.rows, self.first_rows = list(sizes), sum(sizes), [each for each in firsts if each]
        filled = [rank for rank, rows in enumerate(sizes) if rows]
        if odd := [rank for rank in filled if forms[rank] != forms[filled[0]]]:
            shown = (f"rank {rank} has {forms[rank]}" for rank in (filled[0], odd[0]))
            raise on_every_rank(MismatchError(f"the shards' rows differ in shape: {', but '.join(shown)}"))
        if 0 < len(filled) < communicator.size:
            lent = communicator.share({name: getattr(self, name) for name in _FORM}, filled[0])
            if not self.local_rows:
                vars(self).update(lent)
                self.sources = [ArraySource(row[:0]) for row in self.first_row[: len(self.names)]]

    def _gather_forms(self, communicator: Communicator, names: Names | None) -> Any:
        form = {name: source.shape[1:] for name, source in zip(self.names, self.sources, strict=True)}
        return zip(*communicator.all_gather((self.local_rows, form, self.first_row, names)), strict=True)

    def require_rows(self, with_targets: bool) -> None:
        if self.rows == 0:
            raise ValueError(f"{self.names[0]} is empty; at least one row is needed")
        if with_targets and not self.has_targets:
            raise TypeError(f"the targets, {self.label}y, are missing")

    def chunk_edges(self) -> np.ndarray | None:
        """Those of the chunked source with the largest rows, which is the dearest to read out of order."""
        by_width = sorted(self.sources, key=lambda source: -source.row_bytes)
        return next((edges for source in by_width if (edges := source.chunk_edges()) is not None), None)
