"""Functions of whole vectors and matrices that NumPy itself runs, and their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .graph import Node


class Routine(NamedTuple):
    evaluate: Callable[..., Any]
    # (the result's gradient, the result, *inputs) -> the inputs' gradients
    rule: Callable[..., Sequence[Node | None]] | None = None


def last_writers(indices: np.ndarray, places: np.ndarray) -> np.ndarray:
    """For each row's `places`, where in that row of `indices` it is last named, or -1."""
    writers = np.full(places.shape, -1)
    np.maximum.at(writers, (np.arange(len(indices))[:, None], indices), np.arange(indices.shape[1]))
    return writers


ROUTINES: dict[str, Routine] = {
    "argsort": Routine(lambda x: np.argsort(x, stable=True)),
    "last_writers": Routine(last_writers),
}
