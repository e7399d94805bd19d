"""Learning rates as functions of the number of steps taken so far. Pass one as `learning_rate`."""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

from ..core.arguments import real_number, whole_number
from ..core.function import ParametricFunction
from ..core.settings import describe

Schedule = Callable[[int], float]


def is_schedule(rate: Any) -> TypeGuard[Schedule]:
    """A model or a class can be called too, but is a mistake."""
    return callable(rate) and not isinstance(rate, type | ParametricFunction)


class Warmup:
    """Rise in a straight line over `steps` steps, then follow `rate`: a number, or a schedule from its start."""

    def __init__(self, rate: float | Schedule, steps: int) -> None:
        self._after = rate if is_schedule(rate) else None
        self.rate = describe(rate) if is_schedule(rate) else real_number("rate", rate, above=0)
        self.steps = whole_number("steps", steps)

    def __call__(self, step: int) -> float:
        return self.full_rate(step) * min(1, (step + 1) / self.steps)

    def full_rate(self, step: int) -> float:
        """Without the rise."""
        rate: Any = self._after if isinstance(self.rate, str) else self.rate
        return rate(max(0, step - self.steps)) if callable(rate) else float(rate)


class CosineDecay:
    """Fall from `rate` to `final` along half a cosine over `steps` steps, and stay there."""

    def __init__(self, rate: float, steps: int, final: float = 0.0) -> None:
        self.rate = real_number("rate", rate, above=0)
        self.steps = whole_number("steps", steps)
        self.final = real_number("final", final, least=0, most=self.rate)

    def __call__(self, step: int) -> float:
        return self.final + (self.rate - self.final) * (1 + math.cos(math.pi * min(1, step / self.steps))) / 2


class StepDecay:
    """Multiply `rate` by `factor` after each `every` steps."""

    def __init__(self, rate: float, every: int, factor: float = 0.1) -> None:
        self.rate = real_number("rate", rate, above=0)
        self.every = whole_number("every", every)
        self.factor = real_number("factor", factor, above=0, most=1)

    def __call__(self, step: int) -> float:
        return self.rate * self.factor ** (step // self.every)


class Delayed:
    """`schedule`, from its start at step `start`."""

    def __init__(self, schedule: Schedule, start: int) -> None:
        self.schedule, self.start = schedule, start

    def __call__(self, step: int) -> float:
        return self.schedule(max(0, step - self.start))


class CutShort:
    """What follows a warm-up that was ended early."""

    def __init__(self, warmup: Warmup) -> None:
        self.warmup = warmup

    def __call__(self, step: int) -> float:
        return self.warmup.full_rate(step)


class RisingRate(float):
    """The rate of a step in a warm-up, or a multiple of it.

    `learning_rate *= 0.5` means half of each coming rate, while `learning_rate = 0.001` means no further rise.
    """

    def __mul__(self, factor: Any) -> Any:
        return _still_rising(float(self) * factor)

    def __truediv__(self, divisor: Any) -> Any:
        return _still_rising(float(self) / divisor)

    __rmul__ = __mul__


def _still_rising(result: Any) -> Any:
    return RisingRate(result) if isinstance(result, float) else result


def without_rise(schedule: Schedule, step: int) -> Schedule | None:
    """The schedule less a warm-up that is under way at `step`, if there is one."""
    if isinstance(schedule, Delayed):
        rest = without_rise(schedule.schedule, step - schedule.start)
        return rest and Delayed(rest, schedule.start)
    return CutShort(schedule) if isinstance(schedule, Warmup) and step + 1 < schedule.steps else None


def length_of(schedule: Any) -> float:
    """The steps after which a schedule is known to stay as it is."""
    if isinstance(schedule, Warmup):
        return schedule.steps + (length_of(schedule._after) if schedule._after else 0)
    return schedule.steps if isinstance(schedule, CosineDecay) else math.inf
