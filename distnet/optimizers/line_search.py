"""A step length that meets the strong Wolfe conditions: bracket, then zoom (Nocedal and Wright, section 3.5)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_TRIALS = 25
_MARGIN = 0.1  # of a bracket: trials keep this far from its ends, or it would hardly shrink


class Trial(NamedTuple):
    """The function at a step of this `length`. Where it is not finite, `value` is infinity."""

    length: float
    value: float
    slope: float
    point: Any  # the caller's own


def _cubic_minimum(first: Trial, second: Trial, least: float, most: float) -> float:
    """Of the cubic through both values and slopes, within the bounds; their middle where it has none."""
    left, right = (first, second) if first.length <= second.length else (second, first)
    width = right.length - left.length
    bend = left.slope + right.slope - 3 * (right.value - left.value) / width
    if 0 <= (radicand := bend * bend - left.slope * right.slope) < math.inf:
        root = math.sqrt(radicand)
        if divisor := right.slope - left.slope + 2 * root:
            return min(max(right.length - width * ((right.slope + root - bend) / divisor), least), most)
    return (least + most) / 2


class LineSearch:
    """From `start`, whose slope is negative. Values within `rounding` of each other cannot be told apart."""

    def __init__(self, measure: Callable[[float], Trial], start: Trial, rounding: float) -> None:
        self._measure, self._start, self._rounding, self._trials_left = measure, start, rounding, _MOST_TRIALS

    def run(self, length: float) -> Trial:
        """A trial that meets the conditions, or else the lowest found, which may be the start."""
        earlier, trial = self._start, self._measure(length)
        while self._trials_left:
            is_rising = self._trials_left < _MOST_TRIALS - 1 and trial.value >= earlier.value
            if not self._is_low(trial) or is_rising or (trial.slope >= 0 and not self._is_flat(trial)):
                return self._zoom(*sorted((earlier, trial), key=lambda each: each.value))
            if self._is_flat(trial):
                return trial
            least = trial.length + 0.01 * (trial.length - earlier.length)
            earlier, trial = trial, self._try(_cubic_minimum(earlier, trial, least, 10 * trial.length))
        return min(earlier, trial, key=lambda each: each.value)

    def _try(self, length: float) -> Trial:
        self._trials_left -= 1
        return self._measure(length)

    def _is_low(self, trial: Trial) -> bool:
        return trial.value <= self._start.value + _DECREASE * trial.length * self._start.slope + self._rounding

    def _is_flat(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * self._start.slope

    def _zoom(self, low: Trial, high: Trial) -> Trial:
        was_near_an_end = False
        while self._trials_left:
            least, most = sorted((low.length, high.length))
            margin = _MARGIN * (most - least)
            if (most - least) * -self._start.slope <= self._rounding or least + margin == least:
                break
            if high.value == math.inf:
                length = low.length + _MARGIN * (high.length - low.length)
            else:
                length = _cubic_minimum(low, high, least, most)
                is_near_an_end = min(most - length, length - least) < margin
                must_move = is_near_an_end and (was_near_an_end or length in (least, most))
                length = min(max(length, least + margin), most - margin) if must_move else length
                was_near_an_end = is_near_an_end and not must_move
            trial = self._try(length)
            if not self._is_low(trial) or trial.value >= low.value + self._rounding:
                high = trial
            elif self._is_flat(trial):
                return trial
            else:
                low, high = trial, low if trial.slope * (high.length - low.length) >= 0 else high
        return low
