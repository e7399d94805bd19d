"""A step of L-BFGS: passes over one batch at several points of a line, on all ranks.

Every rank holds the whole gradient and the whole history. Rank 0's numbers decide each turn of the search, so that
ranks whose processors round differently still make the same calls.
"""

import math
import zlib
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...distributed.strategies.strategy import LOSS, SQUARES, STATUS_SIZE, WEIGHT
from ...optimizers.lbfgs import LBFGS, dot
from ...optimizers.line_search import LineSearch, Trial
from ..reports.profile import COMMUNICATION, UPDATE
from .passes import Pass
from .penalties import Penalties
from .refusal import refused_step
from .shares import regularizers_by_name

if TYPE_CHECKING:
    from .replica import Replica

type RunPasses = Callable[[Callable[[Pass], bool]], None]


class _Point(NamedTuple):
    """What the passes gave at some weights."""

    weights: np.ndarray
    gradient: np.ndarray  # of the mean loss, without the penalties
    totals: list[float]
    terms: dict[str, float]  # this rank's
    buffers: list[np.ndarray]
    inputs: list[Any]  # equal only where the passes would give the same again


class Search:
    """A step mostly ends at its last trial. Where the next would read just the same, it starts from that result."""

    def __init__(self, replica: Replica, optimizer: LBFGS) -> None:
        self._replica, self._optimizer, self._strategy = replica, optimizer, replica.strategy
        layout, regularizers = self._strategy.layout, regularizers_by_name(replica.cost)
        if layout.has_own_updates:
            raise ValueError("LBFGS steps along straight lines, so it cannot train a layer with its own update method")
        self._gradient = np.zeros(layout.size, layout.dtype)
        self.penalties = Penalties(regularizers, layout.views(self._strategy.weights), layout.views(self._gradient))
        self._limits = np.finfo(layout.dtype)
        self._last: _Point | None = None

    def start(self, run: RunPasses, batch_rows: int, vote: Any, verify: Any) -> list[float]:
        """Evaluate the batch at the present weights, and return the sum of all ranks' status."""
        self._run, self._batch_rows, inputs = run, batch_rows, list[Any]()
        status = np.zeros(STATUS_SIZE + 1)
        run(partial(_note_inputs, inputs, False))
        status[-1] = not (self._last and self._last.inputs == inputs)
        if vote:
            vote(status[:-1])
        self._strategy.communicator.sum_in_place(status)
        if verify:
            verify(status[:-1].tolist())
        self._start = self._last if self._last and not status[-1] else self._evaluate()
        for place in (LOSS, WEIGHT, SQUARES):
            status[place] = self._start.totals[place]
        return status[:-1].tolist()

    def descend(self) -> None:
        """After `start`. The buffers are left as one pass at the new weights leaves them."""
        start = self._start
        try:
            self._last = self._search(start) if start.totals[WEIGHT] else start
        except BaseException:
            self._move_to(start.weights)
            raise
        self._move_to(self._last.weights)
        for buffer, values in zip(self._replica.buffers.arrays, self._last.buffers, strict=True):
            buffer[...] = values
        for name, value in start.terms.items():
            self._replica.passes.terms[name][...] = value

    def _search(self, start: _Point) -> _Point:
        curvature = self._optimizer.curvature_for(self._strategy.layout)
        with np.errstate(all="ignore"):
            value, gradient = self._penalized(start)
        plan = np.zeros(3 + len(gradient))  # the value, the slope, whether it is the steepest, and the direction
        if self._strategy.communicator.rank == 0:
            with np.errstate(all="ignore"):
                plan[3:] = curvature.direction(gradient)
                if not (curvature.count and -math.inf < dot(plan[3:], gradient) < 0):
                    plan[2], plan[3:] = True, -gradient
                plan[:2] = value, dot(plan[3:], gradient)
        self._strategy.communicator.broadcast_in_place(plan)
        (value, slope, is_steepest), direction = plan[:3].tolist(), plan[3:]
        if not math.isfinite(value + slope):
            raise refused_step(self._optimizer.step, "a regularizer or its gradient is NaN or infinite")
        if not (slope and (length := float(self._optimizer.learning_rate))):
            return start
        if is_steepest:
            curvature.count, length = 0, length * min(1, 1 / float(np.abs(direction).sum()))

        first = Trial(0.0, value, slope, (start, gradient))
        rounding = 2 * float(self._limits.eps) * abs(value)
        end, end_gradient = LineSearch(partial(self._try, first, direction), first, rounding).run(length).point
        move, change = end.weights - start.weights, end_gradient - gradient
        if end is start:  # the history misleads, so the next step does without it
            curvature.count = 0
        elif dot(move, change) > self._limits.eps * abs(dot(move, gradient)) and dot(change, change):
            curvature.add(move, change)
        return end

    def _try(self, first: Trial, direction: np.ndarray, length: float) -> Trial:
        start = first.point[0].weights
        with np.errstate(all="ignore"):
            weights = (start + length * direction).astype(start.dtype, copy=False)
            if np.array_equal(weights, start):
                return first._replace(length=length)
            self._move_to(weights)
            self._replica.buffers.restore()
            point = self._evaluate()
            value, gradient = self._penalized(point)
            found = np.array([value, dot(direction, gradient), point.totals[SQUARES]])
        self._strategy.communicator.broadcast_in_place(found)
        value, slope, squares = found.tolist()
        if math.isfinite(value + slope) and squares < float(self._limits.max):
            return Trial(length, value, slope, (point, gradient))
        return Trial(length, math.inf, math.nan, None)

    def _move_to(self, weights: np.ndarray) -> None:
        self._strategy.weights[...] = weights
        self._replica.note_new_weights()

    def _evaluate(self) -> _Point:
        replica, strategy, inputs = self._replica, self._strategy, list[Any]()
        replica.profile.note(UPDATE, perf_counter())
        strategy.status.fill(0)
        self._run(partial(_note_inputs, inputs, True))
        strategy.waiting = 0.0
        totals = strategy.exchange()
        replica.profile.note(COMMUNICATION, perf_counter(), strategy.waiting)
        strategy.waiting = 0.0
        gradient = strategy.gradient * (self._batch_rows / (totals[WEIGHT] or 1))
        terms = {name: float(term) for name, term in replica.passes.terms.items()}
        buffers = [array.copy() for array in replica.buffers.arrays]
        return _Point(strategy.weights.copy(), gradient, totals, terms, buffers, inputs)

    def _penalized(self, point: _Point) -> tuple[float, np.ndarray]:
        """The value and the gradient of all that is minimized. The flat weights must be the point's."""
        self._gradient[...], penalties = point.gradient, self.penalties
        penalty = self._strategy.communicator.together(penalties.add) if penalties.may_fail else penalties.add()
        return point.totals[LOSS] / (point.totals[WEIGHT] or 1) + penalty, self._gradient.copy()


def _note_inputs(inputs: list[Any], replays: bool, loaded: Pass) -> bool:
    arrays = loaded.reads
    inputs += [object()] if arrays is None else [loaded, *(zlib.crc32(np.ascontiguousarray(x)) for x in arrays)]
    return replays
