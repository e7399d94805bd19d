"""A model together with the parameters of its losses."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.parametrized import Parametrized
from .loss import Loss


class _LossState(Parametrized):
    """A loss's `parameters`, and the layers that it holds."""

    def __init__(self, loss: Loss) -> None:
        own = getattr(loss, "parameters", None)
        self.loss, self.parameters = loss, own if isinstance(own, Mapping) else {}

    def children(self) -> dict[str, Any]:
        return Parametrized.children(self.loss)  # type: ignore[arg-type]


class _Together(Parametrized):
    """The model's arrays keep their names, and the others' start with "loss"."""

    def __init__(self, parts: dict[str, Parametrized]) -> None:
        self.parts = parts

    def children(self) -> dict[str, Any]:
        return self.parts


def trainable(model: Parametrized, losses: Sequence[Any], earlier: Any) -> Parametrized:
    """`earlier` is returned if it still serves, since an optimizer knows a model by its parts."""
    parts = {"": model}
    for number, loss in enumerate(losses):
        has_state = isinstance(loss, Loss) and (getattr(loss, "parameters", None) or Parametrized.children(loss))  # type: ignore[arg-type]
        if not has_state or not (state := _LossState(loss)).parameters:
            continue
        if loss.brings_gradient:
            raise TypeError(
                f"{type(loss).__name__} has parameters, but its gradient gives none for them; "
                "write value alone, and distnet differentiates it"
            )
        name = "loss" if len(losses) == 1 else f"loss.{number}"
        known = earlier.parts.get(name) if isinstance(earlier, _Together) else None
        is_same = (
            known and known.loss is loss and known.own_parameters is getattr(loss, "parameters", known.own_parameters)
        )
        parts[name] = known if known and is_same else state
    if len(parts) == 1:
        return model
    return earlier if isinstance(earlier, _Together) and earlier.parts == parts else _Together(parts)
