"""Inputs, targets and weights that belong together, checked on one rank and compared across ranks."""

from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from ..core.arrays import Batch, is_several, unmasked
from ..core.errors import MismatchError
from ..core.form import Form, plain_targets
from ..core.matching import known_names, matched
from ..core.names import Names, as_table, names_of
from ..core.weights import shape_with_rows
from ..distributed.communicator import Communicator, on_every_rank
from ..kernels.randomness import derive_key
from .sources import ArraySource, Repeated, Source, as_source, is_path, read_rows
from .windows import Windows

_PAIR = Form(1, False, 1)
_FORM = ("first_row", "names", "form", "has_weights", "axis_names")


@dataclass
class LocalShard:
    """This rank's own rows of data that is already split. Sizes may differ, and may be zero."""

    x: Any
    y: Any = None
    sample_weight: Any = None


def _is_tuple_of_sources(data: Any) -> bool:
    return isinstance(data, tuple) and (is_several(data) or any(map(is_path, data)))


def _is_plain(data: Any) -> bool:
    return type(data) is np.ndarray and data.dtype.kind in "fiub" and data.ndim > 0


def _names(name: str, items: list[Any], is_tuple: bool) -> list[str]:
    return [f"{name}[{index}]" for index in range(len(items))] if is_tuple else [name] * len(items)


class Dataset:
    """`sources` holds each input, then the targets and the weights if there are any.

    Named data is put in the order that `model` was trained on. A mask becomes weights as its rows are read, so some
    rows may come with weights where none were given: `unpack` tells. With `masks_apart`, each of several arrays of
    targets gets weights of its own, for all rows if any may be masked.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        label: str = "",
        model: Any = None,
        masks_apart: bool = False,
        name: str = "x",
    ) -> None:
        self.is_local, self.label, self.has_masks_apart = isinstance(x, LocalShard), label, False
        self._allows_masks_apart = False
        if sample_weight is None and _is_plain(x) and _is_plain(y) and len(x) == len(y) and not label:
            self._open_pair(x, y)
        else:
            self._open_any(x, y, sample_weight, model, masks_apart, name)
        self.rows, self.shard_sizes = self.local_rows, [self.local_rows]
        self.first_rows: list[Any] = []

    def _open_pair(self, x: np.ndarray, y: np.ndarray) -> None:
        """The usual case, in which `Trainer` comes here at every step."""
        self.form, self.names, self.has_weights, self.local_rows = _PAIR, ["x", "y"], False, len(x)
        self._given: tuple[list[Any], list[Any], Any] = [x], [y], None
        self.axis_names: Names = {"inputs": [{}], "targets": {}}
        self.sources: list[Source] = [ArraySource(x), ArraySource(y)]
        self.first_row = [x[:1], y[:1]] if len(x) else []

    def _open_any(self, x: Any, y: Any, sample_weight: Any, model: Any, masks_apart: bool, name: str) -> None:
        if self.is_local:
            if y is not None or sample_weight is not None:
                raise TypeError("a LocalShard holds its own targets and weights: pass dn.LocalShard(x, y) alone")
            x, y, sample_weight = x.x, x.y, x.sample_weight
        if y is None and name == "x" and isinstance(x, Windows):
            x, y = x
        has_several, has_several_targets = _is_tuple_of_sources(x), _is_tuple_of_sources(y)
        inputs = [as_table(item) for item in (x if has_several else (x,))]
        targets = [*y] if has_several_targets else [] if y is None else [y]
        self.form = Form(len(inputs), has_several, len(targets), has_several_targets)
        self._given, self.has_weights = (inputs, targets, sample_weight), sample_weight is not None
        names = _names(name, inputs, has_several) + _names("y", targets, has_several_targets)
        self.names = [self.label + each for each in names + ["sample_weight"] * self.has_weights]
        self.axis_names = {"inputs": [{}] * len(inputs), "targets": {}}
        self._allows_masks_apart = masks_apart and len(targets) > 1
        if set(map(type, (*inputs, *targets, sample_weight))) <= {np.ndarray, NoneType}:
            self._open()
        else:
            self._match({} if model is None else known_names(model, inputs))

    @property
    def input_count(self) -> int:
        return self.form.inputs

    @property
    def has_targets(self) -> bool:
        return self.form.targets > 0

    @property
    def given(self) -> dict[str, Any]:
        """By name, what the sources were made from."""
        inputs, targets, weights = self._given
        return dict(zip(self.names, [*inputs, *targets, weights], strict=False))

    def _match(self, known: Names) -> None:
        """Of several arrays of targets, the first one's names are kept, and all are paired with the inputs."""
        inputs, targets, weights = self._given
        if not (self.is_local and hasattr(inputs[0], "__len__") and not len(inputs[0])):
            inputs, first, weights = matched(inputs, targets[0] if targets else None, weights, known, self.label)
            others = [matched(inputs, y, None, {"inputs": known.get("inputs", ())}, self.label)[1] for y in targets[1:]]
            self._given = inputs, (targets := [first, *others][: len(targets)]), weights
        self.axis_names = {"inputs": list(map(names_of, inputs)), "targets": names_of(targets[0]) if targets else {}}
        self._open()

    def _open(self) -> None:
        inputs, targets, weights = self._given
        self.sources = [as_source(item, name) for item, name in zip(inputs, self.names, strict=False)]
        for index, source in enumerate(self.sources):
            if type(source) is not ArraySource:  # two inputs that are drawn at random must not be drawn alike
                self.sources[index] = source.redrawn(derive_key(self.names[index].removeprefix(self.label)))
        self.local_rows = rows = len(self.sources[0])
        for source, name in zip(self.sources, self.names, strict=False):
            if isinstance(source, ArraySource) and isinstance(source.array, np.ma.MaskedArray):
                source.array = unmasked(source.array, name)
        for y in targets:
            self.sources.append(source := as_source(y, self.names[len(self.sources)]).with_nan_masked())
            if self._allows_masks_apart and (type(source) is not ArraySource or np.ma.isMaskedArray(source.array)):
                self.has_masks_apart = True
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
        pairs = zip(self.sources[: self.input_count + self.form.targets], other.sources, strict=False)
        is_reshaped = is_transformed and any(sorted(ours.shape[1:]) != sorted(its.shape[1:]) for ours, its in pairs)
        if self.local_rows and self.has_axis_names and not is_reshaped:
            self._match(other.axis_names)

    @property
    def has_axis_names(self) -> bool:
        return any(self.axis_names["inputs"]) or bool(self.axis_names["targets"])

    def redraw(self, *occasion: Any) -> None:
        """Take other rows from the sources that draw them."""
        for index, source in enumerate(self.sources):
            if type(source) is not ArraySource:
                self.sources[index] = source.redrawn(derive_key(*occasion))

    def read(self, rows: np.ndarray | range) -> list[np.ndarray]:
        arrays = [read_rows(source, name, rows) for source, name in zip(self.sources, self.names, strict=True)]
        return self.plain(arrays, rows)

    def plain(self, arrays: list[np.ndarray], numbers: Any) -> list[np.ndarray]:
        """The rows with these `numbers`, as read from each source, with masks turned into weights."""
        if set(map(type, arrays)) <= {np.ndarray, np.memmap} and not (self.has_masks_apart and arrays):
            return arrays
        inputs = [unmasked(arrays[index], self.names[index], numbers) for index in range(self.input_count)]
        targets = arrays[self.input_count :][: self.form.targets]
        return [*inputs, *plain_targets(targets, self.unpack(arrays)[2], self.has_masks_apart)]

    def for_steps(self, arrays: list[np.ndarray], numbers: Any) -> list[np.ndarray]:
        """As `plain`, but a row with masked inputs is spoiled by NaN, so that all ranks refuse its step together."""
        inputs, rest = arrays[: self.input_count], arrays[self.input_count :]
        gaps = [np.ma.getmaskarray(each).reshape(len(each), -1).any(1) for each in inputs if np.ma.is_masked(each)]
        if not gaps:
            return self.plain(arrays, numbers)
        if not self.has_targets:
            return self.plain(
                [
                    *(np.ma.filled(x, np.nan) if np.ma.is_masked(x) and x.dtype.kind == "f" else x for x in inputs),
                    *rest,
                ],
                numbers,
            )
        filled, end = (
            self.plain([*(np.ma.filled(each, 0) for each in inputs), *rest], numbers),
            len(inputs) + self.form.targets,
        )
        spoiled = np.where(np.any(gaps, 0), np.nan, 1)
        return [*filled[:end], *([(weights.T * spoiled).T for weights in filled[end:]] or [spoiled])]

    def unpack(self, arrays: Any) -> tuple[Batch, Any, Any]:
        """`(x, y, sample_weight)` from the arrays of some rows."""
        return self.form.unpack(arrays)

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
        sizes, forms, firsts, names, are_apart = self._gather_forms(communicator, own)
        if any(are_apart) and not all(are_apart):  # every rank's step must then divide by each output's own weight
            self.has_masks_apart = True
            self.first_row = self.read(range(1)) if self.local_rows else []
            firsts = communicator.all_gather(self.first_row)
        named = list(filter(None, names))
        if any(each != named[0] for each in named):
            communicator.together(lambda: self._match(named[0]) if own else None)
            sizes, forms, firsts, *_ = self._gather_forms(communicator, None)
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
        return zip(
            *communicator.all_gather((self.local_rows, form, self.first_row, names, self.has_masks_apart)), strict=True
        )

    def require_rows(self) -> None:
        if self.rows == 0:
            raise ValueError(f"{self.names[0]} is empty; at least one row is needed")

    def chunk_edges(self) -> np.ndarray | None:
        """Those of the chunked source with the largest rows, which is the dearest to read out of order."""
        by_width = sorted(self.sources, key=lambda source: -source.row_bytes)
        return next((edges for source in by_width if (edges := source.chunk_edges()) is not None), None)
