"""What every optimizer has: a rate, counts of steps and epochs, and state for one model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import real_number
from ..core.errors import ShapeError
from ..core.function import ParametricFunction
from ..core.settings import describe, public_settings
from ..core.tree import owned_arrays, walk
from ..kernels.elementwise import Operand
from ..kernels.runtime.workspace import aligned_zeros
from .schedules import Delayed, RisingRate, Schedule, is_schedule, length_of, without_rise

_COUNTS = ("step", "epoch", "position")


class Optimizer:
    """A subclass names its state arrays in `state_names` and writes `update`.

    `learning_rate` is a number or a schedule. `clip_norm` caps the norm of the whole gradient.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False  # if true, `update` may get any flat slice of a parameter

    step = 0  # steps taken; inside `update`, those before this one
    epoch = 0  # epochs completed
    position: Any = None  # in an unfinished epoch: what orders the rows, and how many are done
    clip_norm: float | None = None
    _rate = 1.0  # with a schedule, a factor on it
    _schedule: Schedule | None = None
    _owners: dict[str, ParametricFunction] | None = None
    _split_by: Any = None  # the trainer that holds the state in slices, if any
    _before_state_is_read: Callable[[], None] | None = None  # while a callback runs: gathers those slices
    HELD_FOR_TRAINER: ClassVar = frozenset({"state", "_split_by", "_before_state_is_read"})

    def __init__(self, learning_rate: float | Schedule = 0.001, *, clip_norm: float | None = None) -> None:
        self.learning_rate = (
            learning_rate if is_schedule(learning_rate) else real_number("learning_rate", learning_rate, above=0)
        )
        self.clip_norm = None if clip_norm is None else real_number("clip_norm", clip_norm, above=0)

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
            return self._rate
        rate = self._schedule(self.step)
        if rate is None or not 0 <= rate < math.inf:
            raise ValueError(f"the schedule gave a learning rate of {rate} at step {self.step}")
        return (RisingRate if without_rise(self._schedule, self.step) else float)(self._rate * float(rate))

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

    def renew_state(self, model: ParametricFunction) -> None:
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

    def check_settings(self, model: ParametricFunction) -> None:
        """Raise if a setting does not suit the model."""

    def settings(self) -> dict[str, Any]:
        """What must be the same on every rank, and for a run to resume."""
        own = {name: value for name, value in public_settings(self).items() if name not in _COUNTS}
        rate = f"{self._rate} x {describe(self._schedule)}" if self._schedule else self._rate
        return {"optimizer": type(self).__name__, "learning_rate": rate} | {
            f"optimizer's {k}": v for k, v in own.items()
        }

    def attach(self, model: ParametricFunction) -> None:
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
        for key in arrays.keys() - self.state_names:  # as a velocity once momentum is 0; split state loses it too
            del arrays[key]
        for key in self.state_names:
            if key not in arrays or arrays[key].dtype != dtype or arrays[key].ctypes.data % 64:
                earlier, arrays[key] = arrays.get(key), aligned_zeros(shape, dtype)
                if earlier is not None:
                    arrays[key][...] = earlier
        return arrays

    def __repr__(self) -> str:
        return describe(self).replace("(", f"(learning_rate={self.learning_rate}, ", 1).replace(", )", ")")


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
