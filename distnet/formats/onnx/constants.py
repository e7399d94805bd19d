"""The arrays that a file holds, and how to compute those that change with the row count, such as `np.eye(len(x))`."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...tensor import primitives as p
from ...tensor.evaluator import evaluate
from ...tensor.graph import FLOAT64, INT, Node


@dataclass(frozen=True)
class Held:
    """The label of an input whose values are in the file. A weight has a name, and other arrays a digest."""

    values: np.ndarray = field(compare=False, repr=False)
    name: str | None = None
    digest: tuple[Any, ...] = ()


class Inputs(dict[Any, np.ndarray]):
    """What `evaluate` needs: the data by label, and the values of each `Held`."""

    def __missing__(self, label: Held) -> np.ndarray:
        return label.values


def held(values: Any, name: str | None = None) -> Node:
    array = np.asarray(values)
    if name is None and not array.ndim:
        return p.literal(array.item(), array.dtype)
    digest = (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()) if name is None else ()
    return p.leaf(Held(array, name, digest), array.shape, array.dtype)


def _ramp(array: np.ndarray, axis: int) -> Node:
    """Equal steps along the axis, as `np.arange`, `np.linspace` and `np.ones` take."""
    first, last, length = array.take([0], axis), array.take([-1], axis), array.shape[axis]
    if np.array_equal(array, np.broadcast_to(first, array.shape), equal_nan=True):
        return p.broadcast(held(first), array.shape)
    wide = FLOAT64 if array.dtype.kind == "f" else INT
    step = ((last.astype(wide) - first.astype(wide)) / (length - 1)).astype(wide)
    rise = p.multiply(p.cast(p.iota(length, axis, array.ndim), wide), held(step))
    return p.cast(p.add(held(first.astype(wide)), rise), array.dtype)


def _triangles(array: np.ndarray, down: int, across: int) -> Node:
    """One value below the diagonal, one on it and one above, as in `np.eye` and `np.tri`."""
    below, on, above = (held(array.take([row], down).take([col], across)) for row, col in ((1, 0), (0, 0), (0, 1)))
    row, column = (p.iota(array.shape[axis], axis, array.ndim) for axis in (down, across))
    return p.where(p.apply("less", column, row), below, p.where(p.apply("equal", column, row), on, above))


def _multiple(array: np.ndarray, of: np.ndarray) -> Node:
    place = np.unravel_index(abs(of).argmax(), of.shape)
    return p.cast(p.multiply(held(of / of[place]), float(array[place])), array.dtype)


def _elements(array: np.ndarray) -> Node:
    return p.reshape(p.concatenate([p.reshape(held(each), (1,)) for each in array.flat], 0), array.shape)


def _gives(node: Node, array: np.ndarray) -> bool:
    [found] = evaluate([node], Inputs())
    error = 4 * np.finfo(array.dtype).eps * abs(array[np.isfinite(array)]).max(initial=0) if node.is_float else 0
    return found.shape == array.shape and np.allclose(found, array, 0, error, equal_nan=True)


def computed(arrays: Sequence[np.ndarray]) -> list[Node] | None:
    """For each array, the same few operations on smaller ones, if those give it."""
    first = arrays[0]
    growing = [axis for axis in range(first.ndim) if len({array.shape[axis] for array in arrays}) > 1]
    ways: list[Callable[[np.ndarray], Node]] = []
    if not any(array.size for array in arrays):
        return [p.full(array.shape, 0, array.dtype) for array in arrays]
    if growing and all(array.size and array.shape[axis] > 1 for array in arrays for axis in growing):
        ways = [lambda array: _ramp(array, growing[0])]
        ways += [lambda array: _triangles(array, *growing)] if len(growing) == 2 else []
    elif not growing:
        ways = [_elements] if first.size <= 16 else [lambda array: _multiple(array, first.astype(float))]
    for way in ways:
        with np.errstate(all="ignore"):
            nodes = list(map(way, arrays))
            if all(map(_gives, nodes, arrays, strict=True)):
                return nodes
    return None
