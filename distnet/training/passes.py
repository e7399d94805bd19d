"""Forward and backward over one shape of batch, recorded once and then replayed."""

import struct
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from ..core.arrays import input_types, members
from ..core.context import Context
from ..costs.cost import Cost
from ..data.dataset import Dataset
from ..data.feed import Part
from ..distributed.strategies import Strategy
from ..distributed.strategies.factors import Factors
from ..kernels.elementwise import assign
from ..kernels.lookup import take_rows
from ..kernels.runtime.tape import Tape, empty
from ..kernels.runtime.workspace import Workspace
from .profile import Profile

_write_place = struct.Struct("qq").pack_into


def batch_types(cost: Cost, dtype: np.dtype, x: Any, y: np.ndarray, weights: Any) -> list[np.dtype]:
    kinds = [*input_types(x, dtype), cost.loss.target_type(y.dtype, dtype)]
    return kinds if weights is None else [*kinds, dtype]


class Pass:
    """Writes a part's gradient and loss into the strategy's buffers, or adds them there."""

    def __init__(
        self,
        cost: Cost,
        strategy: Strategy,
        context: Context,
        workspace: Workspace,
        profile: Profile,
        dataset: Dataset,
        part: Part,
        batch_rows: int,
        is_last: bool,
        factors: Factors | None,
    ) -> None:
        self._cost, self._strategy, self._context, self._profile = cost, strategy, context, profile
        self._unpack: Callable[[Any], Any] = dataset.unpack
        self._batch_rows, self._is_last, self._workspace, self.factors = batch_rows, is_last, workspace, factors
        context.takes_factors = factors.offer if factors else None
        self._gather, self._forward, self._backward = (Tape(workspace) for _ in range(3))
        self._is_recorded, self._place = False, context.place.data
        self._numbers = np.zeros(context.local_rows, np.int64)
        with self._gather.recording(run=False):
            kinds = batch_types(cost, context.dtype, *dataset.unpack(part.arrays))
            self._arrays = [
                empty((context.local_rows, *a.shape[1:]), kind) for a, kind in zip(part.arrays, kinds, strict=True)
            ]
            for table, array in zip(part.arrays if part.is_table else (), self._arrays, strict=False):
                take_rows(table, self._numbers, array)

    def run(self, part: Part, step: int) -> None:
        _write_place(self._place, 8, step, part.first_row)
        if part.is_table:
            self._numbers[:] = part.numbers
            self._gather.replay()
        else:
            for array, given in zip(self._arrays, part.arrays, strict=True):
                array[...] = given
        if not self._is_recorded:
            return self._record()
        self._strategy.use(self.factors)
        loaded = perf_counter()
        self._forward.replay()
        forwarded = perf_counter()
        self._backward.replay()
        self._profile.note_pass(loaded, forwarded, perf_counter())

    def _record(self) -> None:
        context, loaded = self._context, perf_counter()
        x, y, weights = self._unpack(self._arrays)
        context.constants += members(x)
        with self._forward.recording():
            estimate, backward = context.call("", self._cost.scorer, x)
            sums = np.zeros(2) if context.stands_in else self._strategy.status
            gradient = self._cost.measure(estimate, y, weights, self._batch_rows, sums)
        forwarded = perf_counter()
        with self._backward.recording(), self._strategy.overlapping() as on_gradient:
            context.on_gradient = on_gradient if self._is_last else None
            backward(gradient)
            for key, unreached in context.gradients.items():
                if key not in context.written:
                    assign(unreached, 0.0)
        if self.factors and self.factors.pairs:
            self.factors.record(self._workspace)
        else:
            self.factors = None
        self._strategy.use(self.factors)
        self._is_recorded = True
        self._profile.note_pass(loaded, forwarded, perf_counter())
