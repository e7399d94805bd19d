"""L-BFGS, and the curvature that it remembers. The passes of its line search are the trainer's."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import whole_number
from ..core.flat import Layout
from ..core.parametrized import Parametrized
from .optimizer import Optimizer
from .schedules import Schedule


def dot(left: np.ndarray, right: np.ndarray) -> float:
    """Like all products here it avoids BLAS, whose threads would go on spinning beside those of the next pass."""
    return float(np.einsum("i,i", left, right, dtype=np.float64))


class Curvature:
    """The latest moves of the flat weights, in a ring, and the change of the gradient that came with each."""

    def __init__(self, names: list[str], moves: np.ndarray, changes: np.ndarray, products: np.ndarray, count: int):
        self.names, self.moves, self.changes = names, moves, changes
        self.products = products  # [i, j] is moves[i] @ changes[j], where pair i is no newer than pair j
        self.count = count  # of the pairs added since the ring was last emptied

    def add(self, move: np.ndarray, change: np.ndarray) -> None:
        place, self.count = self.count % len(self.moves), self.count + 1
        self.moves[place], self.changes[place] = move, change
        self.products[place] = 0
        self.products[: self.count, place] = np.einsum("pi,i->p", self.moves[: self.count], change)
        self.products[place, place] = dot(move, change)

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        """The two-loop recursion, with each loop as one triangular system, so that Python never loops over pairs."""
        if not self.count:
            return -gradient
        moves, changes = self.moves[: self.count], self.changes[: self.count]
        order = np.arange(self.count - len(moves), self.count) % len(self.moves)  # oldest first
        triangle, factors = self.products[np.ix_(order, order)], np.empty(len(order), gradient.dtype)

        first = np.linalg.solve(triangle, np.einsum("pi,i->p", moves, gradient)[order])
        factors[order] = first
        direction = np.einsum("p,pi->i", factors, changes) - gradient
        direction *= triangle[-1, -1] / dot(changes[order[-1]], changes[order[-1]])

        wanted = triangle.diagonal() * first + np.einsum("pi,i->p", changes, direction)[order]
        factors[order[::-1]] = np.linalg.solve(triangle.T[::-1, ::-1], wanted[::-1])  # reversed, it needs no pivots
        return direction - np.einsum("p,pi->i", factors, moves)


class LBFGS(Optimizer):
    """Each step is one iteration of L-BFGS on its batch, with a strong Wolfe line search.

    It estimates the curvature from the last `history_size` steps. `learning_rate` is the first length to try.
    """

    HELD_FOR_TRAINER: ClassVar = Optimizer.HELD_FOR_TRAINER | {"_curvature"}
    _curvature: Curvature | None = None

    def __init__(self, learning_rate: float | Schedule = 1.0, history_size: int = 50) -> None:
        super().__init__(learning_rate)
        self.history_size = whole_number("history_size", history_size)

    def update(self, weights: np.ndarray, gradient: np.ndarray, state: Mapping[str, np.ndarray]) -> None:
        raise TypeError("LBFGS evaluates the cost again along each step, so it needs dn.fit or a dn.Trainer")

    def check_settings(self, model: Parametrized) -> None:
        whole_number("history_size", self.history_size)
        for name in ("clip_norm", "rate_factors", "average"):
            if getattr(self, name):
                raise ValueError(f"LBFGS takes no {name}, since its line search decides each step")

    def curvature_for(self, layout: Layout) -> Curvature:
        """It starts anew once other parameters are trained."""
        names, shape, known = [slot.name for slot in layout.slots], (self.history_size, layout.size), self._curvature
        if known is None or (known.names, known.moves.shape, known.moves.dtype) != (names, shape, layout.dtype):
            moves, changes = np.zeros((2, *shape), layout.dtype)
            self._curvature = known = Curvature(names, moves, changes, np.zeros((len(moves), len(moves))), 0)
        return known

    def saved(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        counts, arrays = super().saved()
        if known := self._curvature:
            counts["curvature"] = {"names": known.names, "count": known.count}
            arrays |= {"moves": known.moves, "changes": known.changes, "products": known.products}
        return counts, arrays

    def restore(self, counts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().restore(counts, arrays)
        self._curvature = None
        if known := counts.get("curvature"):
            moves, changes, products = (np.array(arrays[name]) for name in ("moves", "changes", "products"))
            if changes.shape != moves.shape or products.shape != (len(moves), len(moves)):
                raise ValueError("the arrays of the optimizer's history do not fit each other")
            count = whole_number("the optimizer's count of pairs", known["count"], least=0)
            self._curvature = Curvature(list(known["names"]), moves, changes, products, count)
