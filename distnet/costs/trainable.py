"""A model together with the parameters of its losses."""

from collections.abc import Sequence
from typing import Any

from ..core.holder import Holder
from ..core.parametrized import Parametrized
from .loss import FunctionLoss, Loss


class _Together(Parametrized):
    """The model's arrays keep their names, and the others' start with "loss"."""

    def __init__(self, parts: dict[str, Parametrized]) -> None:
        self.parts = parts

    def children(self) -> dict[str, Any]:
        return self.parts


def _state_of(loss: Loss) -> Holder | None:
    """A function, and a loss that brings its gradient, only consult the layers that they hold."""
    if type(loss).__module__.startswith("distnet.") and not hasattr(loss.value, "parameters"):
        return None
    is_function = isinstance(loss, FunctionLoss)
    state = Holder(loss.value if is_function else loss, with_layers=not (is_function or loss.brings_gradient))
    if state.parameters and loss.brings_gradient:
        raise TypeError(
            f"{type(loss).__name__} has parameters, but its gradient gives none for them; "
            "write value alone, and distnet differentiates it"
        )
    return state if state.parameters else None


def trainable(model: Parametrized, losses: Sequence[Loss], earlier: Any) -> Parametrized:
    """`earlier` is returned if it still serves, since an optimizer knows a model by its parts."""
    parts, known = {"": model}, earlier.parts if isinstance(earlier, _Together) else {}
    for number, loss in enumerate(losses):
        if state := _state_of(loss):
            name = "loss" if len(losses) == 1 else f"loss.{number}"
            parts[name] = known[name] if getattr(known.get(name), "held", None) is state.held else state
    if len(parts) == 1:
        return model
    return earlier if known == parts else _Together(parts)
