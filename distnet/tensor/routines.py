"""Functions of whole vectors and matrices that NumPy itself runs, and their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .graph import Node


class Routine(NamedTuple):
    evaluate: Callable[..., Any]
    # (the result's gradient, the result, *inputs) -> the inputs' gradients
    rule: Callable[..., Sequence[Node | None]] | None = None


ROUTINES: dict[str, Routine] = {
    "argsort": Routine(lambda x: np.argsort(x, stable=True)),
}
