"""The reference: sum the whole gradient with MPI, then update the whole model on every rank."""

from time import perf_counter

import numpy as np

from ...core.flat import Layout
from ...kernels.runtime.workspace import aligned_zeros
from ..communicator import Communicator
from ..transfer import Transfer
from .strategy import SQUARES, STATUS_SIZE, Options, Strategy


class Allreduce(Strategy):
    name = "allreduce"

    def __init__(self, communicator: Communicator, layout: Layout, options: Options) -> None:
        super().__init__(communicator, layout)
        self.weights, self.gradient = (aligned_zeros((layout.size,), layout.dtype) for _ in range(2))
        self.status, self.is_reusable = np.zeros(STATUS_SIZE), communicator.size == 1
        self._transfer = Transfer(communicator, self.gradient, options.compression is not None)
        self._check = self._squares_tape(self.owned, self.status[SQUARES:])

    def exchange(self) -> list[float]:
        if self.communicator.size > 1:
            start, is_summed = perf_counter(), self.communicator.start_sum(self.status)
            self._transfer.start()
            self.communicator.wait_until(is_summed)  # small, so it ends when the last rank arrives
            self.waiting += perf_counter() - start
            self._transfer.finish()
        self._check.replay()
        if not self.status[SQUARES] < np.finfo(self.layout.dtype).max:
            self._transfer.forget_rounding()
        return self.status.tolist()
