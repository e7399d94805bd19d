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
        full = self._after(max(0, step - self.steps)) if self._after else float(self.rate)
        return full * min(1, (step + 1) / self.steps)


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
