"""Local SGD: each rank follows its own rows' gradient, and the ranks average every few steps.

This changes the mathematics, and is never chosen unasked.
"""

from time import perf_counter
from typing import Any

import numpy as np

from ...core.flat import Layout
from ...kernels.elementwise import add, formula, update
from ...kernels.runtime.workspace import aligned_zeros
from ..communicator import Communicator
from ..transfer import BFLOAT16, FOUR_BITS, Transfer
from .buckets import Buckets
from .node import Window
from .strategy import SQUARES, STATUS_SIZE, WEIGHT, Options, Strategy

_SHORTEST_PERIOD_IN_FOUR_BITS = 8


@formula
def _weighted_change(weights: Any, anchor: Any, share: Any) -> Any:
    return (weights - anchor) * share


class _Average:
    """`anchor` holds the weights that the ranks last agreed on. `move` adds every rank's `change` to it."""

    def __init__(self, communicator: Communicator, layout: Layout, options: Options) -> None:
        self.anchor, self.change = (aligned_zeros((layout.size,), layout.dtype) for _ in range(2))
        self._transfer = Transfer(communicator, self.change, options.compression is not None)

    def move(self) -> None:
        self._transfer.start()
        self._transfer.finish()
        update(add, (self.anchor,), self.anchor, self.change)

    def set(self, weights: np.ndarray) -> None:
        self.anchor[...] = weights


class _NodeAverage:
    """The same with one anchor for each node, whose changes cross the network once."""

    def __init__(self, communicator: Communicator, layout: Layout, options: Options, window: Window) -> None:
        self.anchor, self.change, self._window = window.weights, window.gradients[communicator.node.rank], window
        # After some steps the ranks disagree by more than 4 bits lose, and the pause is then a seventh as long.
        is_coarse = layout.dtype == np.float32 and (options.sync_every or 1) >= _SHORTEST_PERIOD_IN_FOUR_BITS
        rounding = FOUR_BITS if is_coarse and not options.compression else BFLOAT16
        self._buckets = Buckets(communicator, layout, window, is_coarse or bool(options.compression), rounding=rounding)
        self._owned = [slice(*span) for span in self._buckets.owned]

    def move(self) -> None:
        self._buckets.finish()
        for part in self._owned:
            update(add, (self.anchor[part],), self.anchor[part], self.change[part])
        self._window.wait()

    def set(self, weights: np.ndarray) -> None:
        for part in self._owned:
            self.anchor[part] = weights[part]
        self._window.wait()


class LocalSGD(Strategy):
    name = "local SGD"

    def __init__(self, communicator: Communicator, layout: Layout, options: Options) -> None:
        super().__init__(communicator, layout)
        self.status, self._period, self.drifting = np.zeros(STATUS_SIZE), options.sync_every or 1, communicator
        self.weights = aligned_zeros((layout.size,), layout.dtype)
        window = None if options.strategy == "allreduce" else Window.open(communicator, layout)
        self._average = (
            _NodeAverage(communicator, layout, options, window) if window else _Average(communicator, layout, options)
        )
        self.gradient = self._average.change
        self._check = self._squares_tape(self.owned, self.status[SQUARES:])
        self._steps, self._own_weight, self._own_sum, self._total_sum = 0, 0.0, 0.0, 0.0

    def exchange(self) -> list[float]:
        self._check.replay()
        self._own_weight, start = float(self.status[WEIGHT]), perf_counter()
        self.communicator.sum_in_place(self.status)
        self.waiting += perf_counter() - start
        return self.status.tolist()

    def gradient_weight(self, totals: list[float]) -> float:
        return self._own_weight

    def publish(self) -> None:
        self._steps += 1
        self._own_sum += self._own_weight
        self._total_sum += float(self.status[WEIGHT])
        if self._steps == self._period:
            start = perf_counter()
            self.synchronize()
            self.waiting += perf_counter() - start

    def is_in_sync(self) -> bool:
        return self._steps == 0

    def synchronize(self) -> None:
        if self._total_sum:
            share = self._own_sum / self._total_sum
            update(_weighted_change, (self.gradient,), self.weights, self._average.anchor, share)
            self._average.move()
            self.weights[...] = self._average.anchor
        self._steps, self._own_sum, self._total_sum = 0, 0.0, 0.0

    def weights_changed(self) -> None:
        self._average.set(self.weights)
