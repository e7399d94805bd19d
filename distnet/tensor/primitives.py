"""The primitives, as functions that make a node. They take valid arguments, and never change a type by themselves."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .graph import BOOL, INT, Node, Shape

type Operand = Node | float
type Ranges = tuple[range | None, ...]  # of the indices along each axis; None for all

_COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal", "signbit"})


def leaf(label: Any, shape: Shape, dtype: np.dtype) -> Node:
    """An array that the program is given under `label` when it runs."""
    return Node("input", (), label, shape, dtype)


def argument(place: int, shape: Shape, dtype: np.dtype) -> Node:
    """What a `Subgraph` is given."""
    return Node("argument", (), place, shape, dtype)


def literal(value: float, dtype: np.dtype) -> Node:
    """A number that belongs to the program itself. Users' numbers are inputs, so that they may change."""
    return Node("literal", (), math.nan if value != value else dtype.type(value).item(), (), dtype)


def full(shape: Shape, value: float, dtype: np.dtype) -> Node:
    return broadcast(literal(value, dtype), shape)


def zeros_like(x: Node) -> Node:
    return full(x.shape, 0, x.dtype)


def filling(x: Node) -> float | None:
    """The literal that `x` is made of, if it is."""
    while x.op in ("broadcast", "reshape"):
        x = x.inputs[0]
    return x.setting if x.op == "literal" else None


@functools.lru_cache(maxsize=256)
def table_values(function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    return np.ascontiguousarray(function(*arguments))


def table(function: Callable[..., np.ndarray], *arguments: Any) -> Node:
    """`function(*arguments)`, an array that follows from shapes alone."""
    values = table_values(function, *arguments)
    return Node("table", (), (function, *arguments), values.shape, values.dtype)


def iota(size: int, axis: int = 0, ndim: int = 1) -> Node:
    """0, 1, 2... along one of `ndim` axes."""
    counted = Node("table", (), (np.arange, size), (size,), INT)
    return reshape(counted, tuple(size if each == axis else 1 for each in range(ndim)))


def result(of: Node, place: int, shape: Shape, dtype: np.dtype) -> Node:
    return Node("result", (of,), place, shape, dtype)


def apply(name: str, *operands: Operand, dtype: np.dtype | None = None) -> Node:
    """The function `name` of `maps.MAPS`, element by element, with NumPy's broadcasting."""
    typed = [x for x in operands[name == "where" :] if isinstance(x, Node)]
    common = typed[0].dtype if typed else np.dtype(dtype)
    nodes = [x if isinstance(x, Node) else literal(x, common) for x in operands]
    if len(shapes := {node.shape for node in nodes if node.shape}) > 1:
        shape = np.broadcast_shapes(*shapes)
        nodes = [with_axes(node, len(shape)) if node.shape else node for node in nodes]
    else:
        shape = shapes.pop() if shapes else ()
    return Node("map", tuple(nodes), name, shape, dtype or (BOOL if name in _COMPARISONS else common))


add = functools.partial(apply, "add")
subtract = functools.partial(apply, "subtract")
multiply = functools.partial(apply, "multiply")
divide = functools.partial(apply, "divide")
where = functools.partial(apply, "where")


def cast(x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else Node("map", (x,), "cast", x.shape, dtype)


def reduce(kind: str, x: Node, axes: Iterable[int]) -> Node:
    """The "sum", "prod", "max" or "min" over `axes`, which stay, with a size of 1."""
    axes = tuple(sorted(axes))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Node("reduce", (x,), (kind, axes), shape, x.dtype) if axes else x


def total(x: Node) -> Node:
    return reshape(reduce("sum", x, range(x.ndim)), ())


def sum_to(x: Node, shape: Shape) -> Node:
    """The adjoint of `broadcast`."""
    sizes = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, (axis for axis, size in enumerate(sizes) if size != x.shape[axis])), shape)


def matmul(left: Node, right: Node) -> Node:
    """Floats `(..., m, k)` times `(k, n)`, or times `(..., k, n)` with the same leading axes."""
    return Node("matmul", (left, right), None, (*left.shape[:-1], right.shape[-1]), left.dtype)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    return x if shape == x.shape else Node("reshape", (x,), None, shape, x.dtype)


def with_axes(x: Node, ndim: int) -> Node:
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def transpose(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    is_kept = axes == tuple(range(x.ndim))
    return x if is_kept else Node("transpose", (x,), axes, tuple(x.shape[axis] for axis in axes), x.dtype)


def swap_last_axes(x: Node) -> Node:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    return Node("broadcast", (with_axes(x, len(shape)) if x.shape else x,), None, shape, x.dtype)


def _checked_ranges(ranges: Iterable[range | None], shape: Shape) -> Ranges:
    return tuple(None if each == range(size) else each for each, size in zip(ranges, shape, strict=True))


def as_slices(ranges: Ranges) -> tuple[Any, ...]:
    """The index that selects `ranges` of a real array, as a view."""

    def as_slice(each: range | None) -> slice:
        if not each:
            return slice(None if each is None else 0)
        return slice(each.start, each.stop if each.stop >= 0 else None, each.step)

    return *map(as_slice, ranges), ...


def along(axis: int, indices: range, ndim: int) -> Ranges:
    return tuple(indices if each == axis else None for each in range(ndim))


def select(x: Node, ranges: Iterable[range | None]) -> Node:
    """A strided part."""
    ranges = _checked_ranges(ranges, x.shape)
    shape = tuple(size if each is None else len(each) for each, size in zip(ranges, x.shape, strict=True))
    return x if all(each is None for each in ranges) else Node("select", (x,), ranges, shape, x.dtype)


def replace(base: Node, part: Node, ranges: Iterable[range | None]) -> Node:
    """`base`, with `part` in the place of `select(base, ranges)`, whose shape it has."""
    ranges = _checked_ranges(ranges, base.shape)
    return (
        part if all(each is None for each in ranges) else Node("replace", (base, part), ranges, base.shape, base.dtype)
    )


def interior(shape: Shape, margins: Sequence[tuple[int, int]]) -> Ranges:
    """What `pad` was given, within its result of this shape."""
    return tuple(range(before, size - after) for size, (before, after) in zip(shape, margins, strict=True))


def pad(x: Node, margins: Sequence[tuple[int, int]], fill: float = 0) -> Node:
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, margins, strict=True))
    return replace(full(shape, fill, x.dtype), x, interior(shape, margins))


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return first if len(parts) == 1 else Node("concatenate", tuple(parts), axis, shape, first.dtype)


def gather(source: Node, indices: Node) -> Node:
    """`out[g, i, c] = source[g, indices[g, i], c]`. The indices must be in range: see `checked`."""
    return Node("gather", (source, indices), None, (*indices.shape, source.shape[2]), source.dtype)


def scatter_add(values: Node, indices: Node, length: int) -> Node:
    """The adjoint of `gather`, whose source has `length` places on its middle axis."""
    return Node("scatter_add", (values, indices), None, (values.shape[0], length, values.shape[2]), values.dtype)


def cumulate(x: Node) -> Node:
    """The running sum along the middle one of three axes."""
    return Node("cumulate", (x,), None, x.shape, x.dtype)


def routine(name: str, inputs: Sequence[Node], leading: int, shape: Shape, dtype: np.dtype) -> Node:
    """A function of `routines.ROUTINES`, which NumPy runs. The first `leading` axes of all hold separate problems."""
    return Node("routine", tuple(inputs), (name, leading), shape, dtype)


def checked(x: Node, is_wrong: Node, error: type[Exception], message: str) -> Node:
    """`x`, once no element `is_wrong`. The first that is takes the place of `{}` in the message."""
    return Node("checked", (x, broadcast(is_wrong, x.shape)), (error, message), x.shape, x.dtype)


def by_rows(x: Node, data_set: int) -> Node:
    """`x`, whose first axis is known to follow the rows of a data set."""
    return Node("by_rows", (x,), data_set, x.shape, x.dtype)
