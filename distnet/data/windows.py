"""Runs of consecutive steps of long series, as rows."""

import copy
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..core.arguments import whole_number
from .concatenated import Concatenated
from .sources import Source, is_path, read_rows

_CHUNK_BYTES = 1 << 22


def _joined(series: Any) -> Concatenated:
    are_several = isinstance(series, list | tuple) and any(is_path(x) or getattr(x, "shape", ()) for x in series)
    return series if isinstance(series, Concatenated) else Concatenated(series if are_several else [series])


class WindowSource(Source):
    """A window spans `span` steps, and a row has `length` of them, from `offset` on."""

    _reads_any_rows = True

    def __init__(self, series: Concatenated, offset: int, length: int, span: int, stride: int) -> None:
        self.series, self._steps, self._stride = series, offset + np.arange(length), stride
        self._joints = series.joints()
        self._firsts = np.cumsum([0, *np.maximum((np.diff(self._joints) - span) // stride + 1, 0)])  # of each series
        self.shape, self.dtype = (int(self._firsts[-1]), length, *series.shape[1:]), series.dtype

    def read(self, rows: np.ndarray) -> np.ndarray:
        number = np.searchsorted(self._firsts, rows, "right") - 1
        steps = (self._joints[number] + (rows - self._firsts[number]) * self._stride)[:, None] + self._steps
        if steps.size and (stop := steps.max() + 1) - (start := steps.min()) <= steps.size:
            return read_rows(self.series, "the series", range(start, stop))[steps - start]
        return read_rows(self.series, "the series", steps.ravel()).reshape(len(rows), *self.shape[1:])

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self.read(np.arange(start, stop))

    def with_nan_masked(self) -> Source:
        masking = copy.copy(self)
        masking.series = self.series.with_nan_masked()
        return masking

    def needs_main_thread(self) -> bool:
        return self.series.needs_main_thread()

    def chunk_edges(self) -> np.ndarray | None:
        """The windows that start in one chunk go together, as far as they fit in a few megabytes."""
        if (edges := self.series.chunk_edges()) is None:
            return None
        number = np.searchsorted(self._joints, edges[:-1], "right") - 1
        rows = np.minimum(
            self._firsts[number] - (self._joints[number] - edges[:-1]) // self._stride, self._firsts[number + 1]
        )
        rows, most = np.unique([*rows, len(self)]), max(1, _CHUNK_BYTES // self.row_bytes)
        return np.concatenate([*(np.arange(*pair, most) for pair in pairwise(rows)), rows[-1:]])


class Windows(tuple[Source, Source]):
    """`(x, y)`: each row of `x` has `inputs` consecutive steps, and that of `y` the `targets` steps after them.

    `series` has time on its first axis. Several, in a list or a `Concatenated`, share no window. A window starts at
    every `stride`-th step, and `gap` steps lie between its inputs and targets; below 0, they overlap. The targets are
    taken from `target_series` if that is given.
    """

    __slots__ = ()

    def __new__(
        cls, series: Any, inputs: int, targets: int = 1, *, stride: int = 1, gap: int = 0, target_series: Any = None
    ) -> Self:
        inputs, targets, stride = (
            whole_number("inputs", inputs),
            whole_number("targets", targets),
            whole_number("stride", stride),
        )
        offset = inputs + whole_number("gap", gap, least=-inputs)
        x, span = _joined(series), max(inputs, offset + targets)
        y = x if target_series is None else _joined(target_series)
        lengths, target_lengths = np.diff(x.joints()).tolist(), np.diff(y.joints()).tolist()
        if lengths != target_lengths:
            raise ValueError(f"series has {lengths} steps, but target_series has {target_lengths}; they must match")
        if max(lengths) < span:
            raise ValueError(
                f"a window spans {span} steps, but the longest series has {max(lengths)} on its first axis"
            )
        return super().__new__(
            cls, (WindowSource(x, 0, inputs, span, stride), WindowSource(y, offset, targets, span, stride))
        )

    def __reduce__(self) -> Any:
        return tuple.__new__, (type(self), tuple(self))
