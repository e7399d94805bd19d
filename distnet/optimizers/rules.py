"""The built-in optimizers. `g` is the mean gradient over the global batch."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.arguments import flag, real_number
from ..core.parametrized import Parametrized
from ..core.tree import matching
from ..kernels.elementwise import Operand, formula, update
from ..kernels.functions import flush_tiny, sqrt
from ..kernels.runtime.tape import empty
from ..kernels.totals import square, total
from ..kernels.vectors import where
from .optimizer import Rule
from .schedules import Schedule

State = Sequence[np.ndarray]
Coefficients = Sequence[Operand]


@formula
def _descend(w: Any, g: Any, scale: Any, rate: Any) -> Any:
    return w - rate * (g * scale)


@formula
def _momentum(w: Any, g: Any, scale: Any, u: Any, momentum: Any, intake: Any, rate_u: Any, rate_g: Any) -> Any:
    u = flush_tiny(momentum * u + intake * (g * scale))
    return w - (rate_u * u + rate_g * (g * scale)), u


class SGD(Rule):
    """u = momentum u + (1 - dampening) g;  w -= learning_rate u.

    `dampening=None` means `momentum`, a moving average; 0 is PyTorch's rule. With `nesterov` the
    step looks ahead: w -= learning_rate (momentum u + (1 - dampening) g).
    """

    def __init__(
        self,
        learning_rate: float | Schedule = 0.01,
        momentum: float = 0.0,
        dampening: float | None = None,
        nesterov: bool = False,
        *,
        clip_norm: float | None = None,
        rate_factors: Mapping[str, float] | None = None,
        average: float | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm=clip_norm, rate_factors=rate_factors, average=average)
        self.momentum = real_number("momentum", momentum, least=0, below=1)
        self.dampening = None if dampening is None else real_number("dampening", dampening, least=0, below=1)
        self.nesterov = flag("nesterov", nesterov)

    @property
    def state_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("velocity",) if self.momentum else ()

    def coefficients(self) -> Sequence[float]:
        rate, intake = self.learning_rate, 1 - (self.momentum if self.dampening is None else self.dampening)
        if self.nesterov or not self.momentum:
            return self.momentum, intake, rate * self.momentum, rate * intake
        return self.momentum, intake, rate, 0.0

    def trace(
        self,
        name: str,
        weights: np.ndarray,
        gradient: Operand,
        scale: Operand,
        state: State,
        coefficients: Coefficients,
    ) -> None:
        if state:
            update(_momentum, (weights, *state), weights, gradient, scale, *state, *coefficients)
        else:
            update(_descend, (weights,), weights, gradient, scale, coefficients[-1])


@formula
def _rmsprop(w: Any, g: Any, scale: Any, v: Any, rate: Any, intake: Any, epsilon: Any) -> Any:
    g = g * scale
    v = flush_tiny(v + intake * (g * g - v))
    return w - rate * g / (sqrt(v) + epsilon), v


class RMSprop(Rule):
    """v = decay v + (1 - decay) g²;  w -= learning_rate g / (sqrt(v) + epsilon)."""

    state_names = ("square",)

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        decay: float = 0.99,
        epsilon: float = 1e-8,
        *,
        clip_norm: float | None = None,
        rate_factors: Mapping[str, float] | None = None,
        average: float | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm=clip_norm, rate_factors=rate_factors, average=average)
        self.decay = real_number("decay", decay, least=0, below=1)
        self.epsilon = real_number("epsilon", epsilon, least=1e-30)

    def coefficients(self) -> Sequence[float]:
        return self.learning_rate, 1 - self.decay, self.epsilon

    def trace(
        self,
        name: str,
        weights: np.ndarray,
        gradient: Operand,
        scale: Operand,
        state: State,
        coefficients: Coefficients,
    ) -> None:
        update(_rmsprop, (weights, *state), weights, gradient, scale, *state, *coefficients)


def _adam_direction(g: Any, m: Any, v: Any, intake_1: Any, intake_2: Any, correction: Any, epsilon: Any) -> Any:
    m, v = flush_tiny(m + intake_1 * (g - m)), flush_tiny(v + intake_2 * (g * g - v))
    return correction * m / (sqrt(v) + epsilon), m, v


@formula
def _adam(w: Any, g: Any, scale: Any, m: Any, v: Any, decay: Any, rate: Any, *coefficients: Any) -> Any:
    direction, m, v = _adam_direction(g * scale, m, v, *coefficients)
    return w - rate * (direction + decay * w), m, v


def _globs(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


class Adam(Rule):
    """Kingma and Ba's rule: w -= learning_rate m̂ / (sqrt(v̂) + epsilon), with bias-corrected averages."""

    state_names = ("mean", "square")
    weight_decay = 0.0
    no_decay: tuple[str, ...] = ()

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        clip_norm: float | None = None,
        rate_factors: Mapping[str, float] | None = None,
        average: float | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm=clip_norm, rate_factors=rate_factors, average=average)
        self.beta_1 = real_number("beta_1", beta_1, least=0, below=1)
        self.beta_2 = real_number("beta_2", beta_2, least=0, below=1)
        self.epsilon = real_number("epsilon", epsilon, least=1e-30)

    def coefficients(self) -> Sequence[float]:
        count = self.parameter_step + 1
        root = (1 - self.beta_2**count) ** 0.5
        correction = root / (1 - self.beta_1**count)
        return self.weight_decay, self.learning_rate, 1 - self.beta_1, 1 - self.beta_2, correction, self.epsilon * root

    def check_settings(self, model: Parametrized) -> None:
        super().check_settings(model)
        for pattern in _globs(self.no_decay):
            matching(model.parameters, pattern, "no_decay")

    def _decay_for(self, name: str, decay: Operand) -> Operand:
        is_spared = any(fnmatch.fnmatchcase(name, glob) for glob in _globs(self.no_decay))
        return np.zeros_like(decay) if is_spared else decay

    def trace(
        self,
        name: str,
        weights: np.ndarray,
        gradient: Operand,
        scale: Operand,
        state: State,
        coefficients: Coefficients,
    ) -> None:
        decay, *rest = coefficients
        update(_adam, (weights, *state), weights, gradient, scale, *state, self._decay_for(name, decay), *rest)


class AdamW(Adam):
    """Adam, and w -= learning_rate weight_decay w for each parameter that no glob in `no_decay` matches."""

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        no_decay: str | Sequence[str] = (),
        clip_norm: float | None = None,
        rate_factors: Mapping[str, float] | None = None,
        average: float | None = None,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, clip_norm=clip_norm, rate_factors=rate_factors, average=average
        )
        self.weight_decay = real_number("weight_decay", weight_decay, least=0)
        self.no_decay = _globs(no_decay)


@formula
def _lamb_direction(w: Any, g: Any, scale: Any, m: Any, v: Any, decay: Any, *coefficients: Any) -> Any:
    direction, m, v = _adam_direction(g * scale, m, v, *coefficients)
    return direction + decay * w, m, v


@formula
def _trusted_rate(rate: Any, weight_squares: Any, direction_squares: Any) -> Any:
    return where(weight_squares * direction_squares > 0, rate * sqrt(weight_squares / direction_squares), rate)


class LAMB(AdamW):
    """For large batches (You et al.): AdamW's step r, scaled for each parameter by ‖w‖ / ‖r‖."""

    elementwise = False

    def trace(
        self,
        name: str,
        weights: np.ndarray,
        gradient: Operand,
        scale: Operand,
        state: State,
        coefficients: Coefficients,
    ) -> None:
        decay, rate, *rest = coefficients
        direction, trusted = empty(weights.shape, weights.dtype), empty((), np.float64)
        update(
            _lamb_direction, (direction, *state), weights, gradient, scale, *state, self._decay_for(name, decay), *rest
        )
        squares = (total(square, array, empty((), np.float64)) for array in (weights, direction))
        update(_trusted_rate, (trusted,), rate, *squares)
        update(_descend, (weights,), weights, direction, 1.0, trusted)
