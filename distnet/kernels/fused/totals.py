"""Reductions under way in vector registers."""

import numpy as np

from ..runtime.tracing import Value, Variable, constant, loop, maximum, minimum, where
from ..vectors import fold, load, stack_array, store
from .operations import COMBINATIONS, cast, identity_of


class Total:
    """A reduction in each lane. A long sum or product of floats runs in float64."""

    def __init__(self, reduction: str, dtype: np.dtype, lanes: int, is_long: bool) -> None:
        self.combine, self.dtype, self.lanes = COMBINATIONS[reduction], dtype, lanes
        self._identity = identity_of(reduction, dtype)
        self._inner = np.float64 if is_long and dtype.kind == "f" and reduction in ("sum", "prod") else dtype
        # A test for NaN within the chain of a running maximum would double its time.
        self._orders = {"max": maximum, "min": minimum}.get(reduction) if dtype.kind == "f" else None

    def begin(self) -> None:
        self._has_nan = Variable(constant(False, bool).splat(self.lanes)) if self._orders else None
        self._running = Variable(constant(self._identity, self._inner).splat(self.lanes))

    def include(self, value: Value, mask: Value | None) -> None:
        value = cast(value, self.dtype).splat(self.lanes)
        value = value if mask is None else where(mask, value, self._identity)
        if self._has_nan:
            self._has_nan.value |= value != value
        self._running.value = (self._orders or self.combine)(self._running.value, value.astype(self._inner))

    def in_each_lane(self) -> Value:
        return self._result().astype(self.dtype)

    def across_lanes(self) -> Value:
        return fold(self._result(), self.combine).astype(self.dtype)

    def _result(self) -> Value:
        return where(self._has_nan.value, np.nan, self._running.value) if self._has_nan else self._running.value


class RowTotals(Total):
    """The reductions of a group of rows. Folding their lanes all together takes one step a row."""

    def __init__(self, reduction: str, dtype: np.dtype, lanes: int, is_long: bool) -> None:
        super().__init__(reduction, dtype, lanes, is_long)
        self._tree = stack_array(dtype, 2 * lanes * lanes)

    def end(self, row: Value) -> None:
        store(self._tree, row * self.lanes, self.in_each_lane())

    def by_row(self) -> Value:
        """Each row's result in a lane. The lanes of rows that the group lacks hold anything."""
        lanes, tree = self.lanes, self._tree
        for node in loop(0, (lanes - 1) * lanes, lanes):
            left, right = (load(tree + 2 * node, child * lanes, width=lanes) for child in range(2))
            halves = (left.shuffle(list(range(first, 2 * lanes, 2)), right) for first in range(2))
            store(tree + node, lanes * lanes, self.combine(*halves))
        return load(tree, (2 * lanes - 2) * lanes, width=lanes)
