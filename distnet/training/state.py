"""Where a run stands: what callbacks see, and what a checkpoint keeps beside the weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.holder import as_parametrized
from ..core.parametrized import Parametrized
from ..costs.cost import Cost
from ..optimizers.optimizer import Optimizer
from .reports.history import History


@dataclass
class State:
    """What a callback is given. It may change the model, the optimizer and the two stores."""

    model: Any  # as it was given to the cost
    optimizer: Optimizer
    epoch: int = 0  # the one just finished or under way, from 1
    metrics: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)
    memory: dict[str, Any] = field(default_factory=dict)  # JSON that checkpoints keep
    snapshots: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # arrays that checkpoints keep
    resumed: bool = False
    figures: tuple[str, ...] = ()  # the names that `metrics` will have, before callbacks add theirs
    terms: tuple[str, ...] = ()  # those of them that add up to the loss
    _cost: Callable[[], Cost | None] = field(
        default=lambda: None, repr=False
    )  # weak, or callbacks would seem to hold all that it does
    _has_users_hooks: bool = field(default=False, repr=False)  # which may add figures
    _scorer: Callable[[Any], Any] | None = field(
        default=None, repr=False
    )  # while a hook runs: `score_earlier` on every rank

    @property
    def trainable(self) -> Parametrized:
        """All that training changes: the model, with the parameters of the loss if it has any."""
        return cost.trainable if (cost := self._cost()) else as_parametrized(self.model)

    @property
    def step(self) -> int:
        """Steps taken so far."""
        return self.optimizer.step


@dataclass
class Tally:
    """The loop's own counts."""

    first_step: int
    first_epoch: int
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    epoch_terms: dict[str, float] = field(default_factory=dict)  # sums over this rank's rows alone
    reviewed_step: int = -1
    owes_review: bool = False  # the run was interrupted between a step and its validation
    is_stopped: bool = False  # by a callback
    step_figures: dict[str, Any] = field(default_factory=dict)  # that on_step gave since the last validation
    changes: dict[str, Any] = field(default_factory=dict)  # that callbacks made to settings, in format version 1

    @property
    def mean_loss(self) -> float:
        return self.epoch_loss / self.epoch_weight if self.epoch_weight else 0.0

    def start_epoch(self) -> None:
        self.epoch_loss, self.epoch_weight, self.epoch_terms, self.owes_review = 0.0, 0.0, {}, False


def new_figures(metrics: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Those that callbacks have set, as numbers or arrays of them."""
    found = {}
    for name, value in metrics.items():
        if name in before and value is before[name]:
            continue
        if not isinstance(name, str) or name in ("epoch", "step"):
            raise ValueError(f"a figure's name must be text other than 'epoch' and 'step', not {name!r}")
        if (array := np.array(value)).dtype.kind not in "fiub":
            raise TypeError(f"state.metrics[{name!r}] must be a number, not {value!r:.60}; state.memory holds the rest")
        found[name] = array if array.ndim else float(array)
    return found


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return {"__array__": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"state.memory must hold JSON values, not {type(value).__name__}; keep weights in state.snapshots")


def to_json(value: Any) -> str:
    return json.dumps(value, default=_encode)


def _decode(item: dict[str, Any]) -> Any:
    if "__array__" in item and np.dtype(item["dtype"]).kind not in "fiub":
        raise ValueError(f"an array of {item['dtype']} does not hold numbers")
    return np.array(item["__array__"], item["dtype"]) if "__array__" in item else item


def from_json(text: str) -> Any:
    return json.loads(text, object_hook=_decode)
