"""What every optimizer has: a rate, counts of steps and epochs, and state for one model."""

import fnmatch
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.arguments import real_number, whole_number
from ..core.errors import ShapeError
from ..core.parametrized import Parametrized
from ..core.settings import describe, public_settings
from ..core.tree import matching, owned_arrays, walk
from ..kernels.elementwise import Operand
from ..kernels.runtime.workspace import aligned_zeros
from .average import AVERAGE, resume_training
from .schedules import Delayed, RisingRate, Schedule, is_schedule, length_of, without_rise

_COUNTS = ("step", "epoch", "position")


class Pace(NamedTuple):
    """How one parameter's steps differ from the optimizer's."""

    rate_factor: float = 1.0
    missed_steps: int = 0


class Optimizer:
    """A subclass names its state arrays in `state_names` and writes `update`.

    `learning_rate` is a number or a schedule. `clip_norm` caps the norm of the whole gradient.
    `rate_factors` maps parameters' names or globs to factors on their rate; the last that matches counts.
    `average` is the decay of an exponential average of the weights, which is validated and left in the model.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False  # if true, `update` may get any flat slice of a parameter

    step = 0  # steps taken; inside `update`, those before this one
    epoch = 0  # epochs completed
    position: Any = None  # in an unfinished epoch: what orders the rows, and how many are done
    clip_norm: float | None = None
    rate_factors: dict[str, float] | None = None
    average: float | None = None
    _pace = Pace()  # of the parameter that is being updated
    _missed_steps: Mapping[str, int] = {}  # by parameters that were frozen for a while; replaced, never changed
    _frozen_since: Mapping[str, int] = {}
    _rate = 1.0  # with a schedule, a factor on it
    _schedule: Schedule | None = None
    _owners: dict[str, Parametrized] | None = None
    _split_by: Any = None  # the trainer that holds the state in slices, if any
    _before_state_is_read: Callable[[], None] | None = None  # while a callback runs: gathers those slices
    HELD_FOR_TRAINER: ClassVar = frozenset(
        {"state", "_split_by", "_before_state_is_read", "_missed_steps", "_frozen_since"}
    )

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        *,
        clip_norm: float | None = None,
        rate_factors: Mapping[str, float] | None = None,
        average: float | None = None,
    ) -> None:
        self.learning_rate = (
            learning_rate if is_schedule(learning_rate) else real_number("learning_rate", learning_rate, above=0)
        )
        self.clip_norm = None if clip_norm is None else real_number("clip_norm", clip_norm, above=0)
        self.rate_factors, self.average = _checked_factors(rate_factors), _checked_decay(average)

    def update(self, weights: np.ndarray, gradient: np.ndarray, state: Mapping[str, np.ndarray]) -> None:
        """Change `weights` and `state` in place. State starts at zero, in the shape of `weights`."""
        raise NotImplementedError(f"{type(self).__name__} must define update(weights, gradient, state)")

    @property
    def learning_rate(self) -> Any:
        """The rate of the next step. Setting a number rescales the rest of a schedule to match.

        In a warm-up, a number that is not a multiple of this rate also ends the rise. A schedule that would
        already be over starts at the next step.
        """
        if self._schedule is None:
            return self._rate * self._pace.rate_factor
        rate = self._schedule(self.step)
        if rate is None or not 0 <= rate < math.inf:
            raise ValueError(f"the schedule gave a learning rate of {rate} at step {self.step}")
        kind = RisingRate if without_rise(self._schedule, self.step) else float
        return kind(self._rate * float(rate) * self._pace.rate_factor)

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        if is_schedule(rate):
            self._rate, self._schedule = 1.0, Delayed(rate, self.step) if length_of(rate) <= self.step else rate
            return
        is_multiple, rate = isinstance(rate, RisingRate), float(real_number("learning_rate", rate, least=0, most=1e30))
        if self._schedule and not is_multiple:
            self._schedule = without_rise(self._schedule, self.step) or self._schedule
        scheduled = self._schedule(self.step) if self._schedule else 0
        self._rate, self._schedule = (rate / scheduled, self._schedule) if scheduled else (rate, None)

    @property
    def parameter_step(self) -> int:
        """Inside `update`, the steps that this parameter has had: fewer than `step` if it was unfrozen late."""
        return max(0, self.step - self._pace.missed_steps)

    def pace_of(self, name: str) -> Pace:
        factors = (self.rate_factors or {}).items()
        matches = [factor for glob, factor in factors if name == glob or fnmatch.fnmatchcase(name, glob)]
        return Pace(matches[-1] if matches else 1.0, self._missed_steps.get(name, 0))

    @contextmanager
    def at_pace(self, pace: Pace) -> Iterator[None]:
        """A block in which `learning_rate` and `parameter_step` are those of one parameter."""
        self._pace = pace
        try:
            yield
        finally:
            del self._pace

    @property
    def kept_names(self) -> tuple[str, ...]:
        """Of all the arrays in a parameter's state."""
        return self.state_names if self.average is None else (*self.state_names, AVERAGE)

    @property
    def form(self) -> Any:
        """What a recorded update relies on."""
        return self.kept_names, self.clip_norm is None, [*(self.rate_factors or {}).items()]

    def begin_training(self, parameters: Mapping[str, np.ndarray]) -> None:
        """The next steps update these parameters and no others. The state must be whole."""
        state, step = self.state, self.step
        missed = {name: count for name, count in self._missed_steps.items() if name in state}
        for name in parameters:
            if state.get(name):
                missed[name] = missed.get(name, 0) + step - self._frozen_since.get(name, step)
            else:
                missed[name] = step if self.kept_names else 0
        self._missed_steps = {name: count for name, count in missed.items() if count > 0}
        self._frozen_since = {name: self._frozen_since.get(name, step) for name in state if name not in parameters}
        resume_training(state, parameters, keeps_average=self.average is not None)

    def saved(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What a checkpoint keeps beside `state`: JSON, and arrays."""
        counts = {name: getattr(self, name) for name in _COUNTS}
        return counts | {"missed_steps": self._missed_steps, "frozen_since": self._frozen_since}, {}

    def restore(self, counts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        """From what `saved` gave. Format version 1 has no counts for single parameters."""
        self._missed_steps, self._frozen_since = (
            {name: whole_number(key, count, least=0) for name, count in dict(counts.get(key, {})).items()}
            for key in ("missed_steps", "frozen_since")
        )
        self.step, self.epoch, self.position = (counts[name] for name in _COUNTS)

    @property
    def state(self) -> dict[str, dict[str, np.ndarray]]:
        """Parameter name to its state arrays. Empty while a `Trainer` holds them in slices."""
        if self._before_state_is_read:
            self._before_state_is_read()
        return vars(self).setdefault("state", {})

    @state.setter
    def state(self, arrays: Mapping[str, dict[str, np.ndarray]]) -> None:
        own, arrays = self.state, dict(arrays)
        own.clear()
        own.update(arrays)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that a callback takes has the whole state."""
        return {"state": self.state} | vars(self)

    def renew_state(self, model: Parametrized) -> None:
        """Check state that was set from outside, and give each array memory of its own."""
        parameters = model.parameters.copy()
        for name, arrays in self.state.items():
            if name not in parameters:
                raise ValueError(
                    f"the optimizer has state for {name!r}, but the parameters are {', '.join(parameters)}"
                )
            self.state[name], shape = {}, parameters[name].shape
            for key, values in arrays.items():
                if np.ndim(values) and np.shape(values) != shape:
                    raise ShapeError(f"the optimizer's {key!r} for {name!r} has shape {np.shape(values)}, not {shape}")
                self.state[name][key] = aligned_zeros(shape, parameters[name].dtype)
                self.state[name][key][...] = values

    def check_settings(self, model: Parametrized) -> None:
        """Raise if a setting does not suit the model."""
        _checked_decay(self.average)
        for pattern in _checked_factors(self.rate_factors) or ():
            matching(model.parameters, pattern, "rate_factors")

    def settings(self) -> dict[str, Any]:
        """What must be the same on every rank, and for a run to resume."""
        own = {name: value for name, value in public_settings(self).items() if name not in _COUNTS}
        own |= {"rate_factors": str(self.rate_factors)} if self.rate_factors else {}
        rate = f"{self._rate} x {describe(self._schedule)}" if self._schedule else self._rate
        return {"optimizer": type(self).__name__, "learning_rate": rate} | {
            f"optimizer's {k}": v for k, v in own.items()
        }

    def attach(self, model: Parametrized) -> None:
        """Tie the state to one model, with all of it on this rank."""
        self.check_settings(model)
        owners = {name: owner for name, owner, _, _ in owned_arrays(model, "own_parameters")}
        known = self._owners
        if known is not None and (known.keys() != owners.keys() or any(known[k] is not owners[k] for k in known)):
            raise ValueError("this optimizer holds the state of another model; make a new one for each model")
        if self._split_by is not None:
            raise RuntimeError(
                "this optimizer's state is split over the ranks; call close() on its Trainer on every rank"
            )
        self._owners = owners
        held = [id(array) for arrays in self.state.values() for array in arrays.values()]
        if len(set(held)) < len(held):  # one array of zeros was set in several places
            self.renew_state(model)
        for _, function in walk(model):
            function.note_training()

    def state_of(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> dict[str, np.ndarray]:
        arrays = self.state.setdefault(name, {})
        for key in arrays.keys() - self.kept_names:  # as a velocity once momentum is 0; split state loses it too
            del arrays[key]
        for key in self.kept_names:
            if key not in arrays or arrays[key].dtype != dtype or arrays[key].ctypes.data % 64:
                earlier, arrays[key] = arrays.get(key), aligned_zeros(shape, dtype)
                if earlier is not None:
                    arrays[key][...] = earlier
        return arrays

    def __repr__(self) -> str:
        return describe(self).replace("(", f"(learning_rate={self.learning_rate}, ", 1).replace(", )", ")")


def _checked_decay(average: Any) -> float | None:
    return None if average is None else real_number("average", average, least=0, below=1)


def _checked_factors(given: Any) -> dict[str, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f'rate_factors must map names or globs to numbers, as in {{"0.*": 0.1}}, not {given!r}')
    return {glob: real_number(f"rate_factors[{glob!r}]", factor, least=0) for glob, factor in given.items()}


class Rule(Optimizer):
    """A built-in optimizer: one pass of kernels, which read this step's `coefficients` at replay."""

    elementwise: ClassVar[bool] = True

    def coefficients(self) -> Sequence[float]:
        raise NotImplementedError

    def trace(
        self,
        name: str,
        weights: np.ndarray,
        gradient: Operand,
        scale: Operand,
        state: Sequence[np.ndarray],
        coefficients: Sequence[Operand],
    ) -> None:
        """Update a slice of parameter `name`, whose gradient is `scale * gradient`."""
        raise NotImplementedError

    def update(self, weights: np.ndarray, gradient: np.ndarray, state: Mapping[str, np.ndarray]) -> None:
        self.trace("", weights, gradient, 1.0, [state[key] for key in self.state_names], self.coefficients())
