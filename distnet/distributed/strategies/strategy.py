"""What the trainer needs from a way to combine gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...core.flat import Layout, Span
from ...kernels.elementwise import Summed
from ...kernels.runtime.tape import Tape
from ...kernels.runtime.workspace import Workspace, aligned_zeros
from ...kernels.totals import square, total
from ..communicator import SINGLE, Communicator
from .factors import Factors

# The numbers that ride along with a gradient, so that agreeing on them costs no further call.
LOSS, WEIGHT, SQUARES, SAVE, STOP = range(5)
STATUS_SIZE = 16


@dataclass(frozen=True)
class Options:
    strategy: str = "auto"
    compression: str | None = None
    sync_every: int | None = None
    whole_parameters: bool = False


def filled(flat: np.ndarray, parts: list[tuple[Span, np.ndarray]]) -> np.ndarray:
    for span, values in parts:
        flat[slice(*span)] = values.reshape(-1)
    return flat


class Strategy:
    """A step writes `gradient` and `status`, calls `exchange`, updates `owned` weights, and calls `publish`."""

    name: ClassVar[str]
    weights: np.ndarray
    gradient: np.ndarray
    status: np.ndarray
    keeps_weights_identical: ClassVar[bool] = False
    is_reusable = False  # whether nothing of one run would reach the next

    def __init__(self, communicator: Communicator, layout: Layout) -> None:
        self.communicator, self.layout = communicator, layout
        self.owned: list[Span] = [(0, layout.size)]
        self.owners = SINGLE  # the ranks whose `owned` spans make up one whole model
        self.drifting = SINGLE  # the ranks whose optimizer states differ
        self.factors: Factors | None = None  # of this step's pass
        self.waiting = 0.0  # seconds spent on slower ranks, as far as they can be told from transfer

    def factors_for(self, samples: int, offset: np.ndarray, is_split_evenly: bool) -> Factors | None:
        """What takes gradients as factors in a pass over a whole batch, if any. `offset` is this rank's."""
        return None

    def use(self, factors: Factors | None) -> None:
        """Those of the pass that is about to be replayed, or has just been recorded."""
        self.factors = factors

    def overlapping(self) -> AbstractContextManager[Callable[[int], None] | None]:
        """Surrounds the recording of backward. What it gives is told each parameter that was written."""
        return nullcontext()

    def exchange(self) -> list[float]:
        """Make `terms` ready, and return the sum of all ranks' status, the same on each.

        Its `SQUARES` is not finite if the gradient is not.
        """
        raise NotImplementedError

    def terms(self, span: Span) -> np.ndarray | Summed:
        """The global gradient of an owned span."""
        return self.gradient[slice(*span)]

    def gradient_weight(self, totals: list[float]) -> float:
        """The weight of the rows that `terms` sums over."""
        return totals[WEIGHT]

    def sum_over_owners(self, value: float) -> float:
        self.owners.sum_in_place(totals := np.array([value]))
        return float(totals[0])

    def gather(self, parts: list[tuple[Span, np.ndarray]]) -> np.ndarray:
        """Between steps, a new flat array with the parts that each of the `owners` gives."""
        return filled(aligned_zeros((self.layout.size,), self.layout.dtype), parts)

    def publish(self) -> None:
        """Return once `weights` is whole on this rank."""

    def is_in_sync(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Make the replicas equal, where the strategy lets them drift."""

    def weights_changed(self) -> None:
        """Note that `weights` was set from outside a step."""

    def close(self) -> None:
        """Release what is local to this rank."""

    def _squares_tape(self, spans: list[Span], out: np.ndarray) -> Tape:
        tape = Tape(Workspace())
        with tape.recording(run=False):
            for span in spans:
                total(square, self.gradient[slice(*span)], out, accumulate=True)
        return tape
