"""How flat lists of arrays make up a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .weights import without_masks


class Form(NamedTuple):
    """The inputs come first, then the targets, and then any weights: one array, or one for each array of targets."""

    inputs: int
    has_several_inputs: bool
    targets: int
    has_several_targets: bool = False

    def unpack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        """`(x, y, sample_weight)`, with None for what is not there."""
        end = self.inputs + self.targets
        inputs, targets, weights = tuple(arrays[: self.inputs]), tuple(arrays[self.inputs : end]), tuple(arrays[end:])
        x = inputs if self.has_several_inputs else inputs[0]
        y = targets if self.has_several_targets else targets[0] if targets else None
        return x, y, weights if len(weights) > 1 else weights[0] if weights else None


class NamedForm(NamedTuple):
    """A dict of batches, which may be one of several parts of a whole. Each tuple has an entry for each data set."""

    names: tuple[str, ...]
    are_tuples: tuple[bool, ...]
    whole_rows: tuple[int, ...]
    are_repeated: tuple[bool, ...]  # these rows were in an earlier part, and only keep the others company
    weight: int  # of the whole

    def unpack(self, data: Sequence[Sequence[Any]]) -> dict[str, Any]:
        described = zip(self.names, self.are_tuples, data, strict=True)
        return {name: tuple(arrays) if is_tuple else arrays[0] for name, is_tuple, arrays in described}


def plain_targets(targets: Sequence[np.ndarray], weights: np.ndarray | None, apart: bool) -> list[np.ndarray]:
    """The targets without their masks, followed by any weights. If `apart`, each array of targets gets its own."""
    if apart:
        pairs = [without_masks(y, weights) for y in targets]
        return [*(y for y, _ in pairs), *(np.ones(len(y), bool) if own is None else own for y, own in pairs)]
    plain, weights = [], None if weights is None else np.ma.filled(weights, 0)
    for masked in targets:
        y, weights = without_masks(masked, weights)
        plain.append(y)
    return plain if weights is None else [*plain, weights]


def weights_of_each(y: Any, weights: Any) -> list[tuple[Any, Any]]:
    """Each array of targets with its weights, from what `Form.unpack` gives."""
    targets = () if y is None else y if isinstance(y, tuple) else (y,)
    return list(zip(targets, weights if isinstance(weights, tuple) else (weights,) * len(targets), strict=True))


def set_names(data: dict[Any, Any], y: Any, sample_weight: Any, label: str = "x") -> tuple[str, ...]:
    if y is not None or sample_weight is not None:
        raise TypeError("a dict of data sets takes no y or sample_weight; put them in its tuples, as in {'a': (x, y)}")
    if not data or not all(isinstance(name, str) for name in data):
        raise TypeError(f"{label} is a dict, so it must map one or more names to data sets, as in {{'inside': points}}")
    return tuple(data)
