"""Local SGD: each rank follows its own rows' gradient, and the ranks average every few steps.

This changes the mathematics, and is never chosen unasked.
"""

from time import perf_counter
from typing import Any

import numpy as np

from ...core.flat import Layout
from ...kernels.elementwise import formula, update
from ...kernels.runtime.workspace import aligned_zeros
from ..communicator import Communicator
from .strategy import SQUARES, STATUS_SIZE, WEIGHT, Options, Strategy, Transfer


@formula
def _weighted_change(weights: Any, anchor: Any, share: Any) -> Any:
    return (weights - anchor) * share


@formula
def _moved(anchor: Any, change: Any) -> Any:
    return anchor + change, anchor + change


class LocalSGD(Strategy):
    name = "local SGD"

    def __init__(self, communicator: Communicator, layout: Layout, options: Options) -> None:
        super().__init__(communicator, layout)
        self.weights, self.gradient, self._anchor = (aligned_zeros((layout.size,), layout.dtype) for _ in range(3))
        self.status, self._period = np.zeros(STATUS_SIZE), options.sync_every or 1
        self.drifting = communicator
        self._check = self._squares_tape(self.owned, self.status[SQUARES:])
        # Next to the ranks' disagreement, 16 bits of their change lose nothing, and they halve the pause.
        crosses_network = len(communicator.node_sizes) > 1 and layout.dtype == np.float32
        self._transfer = Transfer(communicator, self.gradient, options.compression is not None or crosses_network)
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
            self.synchronize()

    def is_in_sync(self) -> bool:
        return self._steps == 0

    def synchronize(self) -> None:
        if self._total_sum:
            update(_weighted_change, (self.gradient,), self.weights, self._anchor, self._own_sum / self._total_sum)
            self._transfer.start()
            self._transfer.finish()
            update(_moved, (self.weights, self._anchor), self._anchor, self.gradient)
        self._steps, self._own_sum, self._total_sum = 0, 0.0, 0.0

    def weights_changed(self) -> None:
        self._anchor[...] = self.weights
