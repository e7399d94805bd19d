"""Linear systems, determinants and Cholesky factors, as scans over the columns."""

import functools
from collections.abc import Callable, Sequence

from ...tensor import loops
from ...tensor import primitives as p
from ...tensor.graph import Node


def _line(x: Node, is_chosen: Node, axis: int) -> Node:
    """One row or column of each matrix."""
    return p.reduce("sum", p.where(is_chosen, x, 0), [x.ndim + axis])


def _eliminated(a: Node, *b: Node) -> tuple[Node, Node]:
    """Gauss and Jordan's method with partial pivoting: `[a | b]` reduced, and factors of the determinant on axis 0."""
    size, down = a.shape[-1], a.ndim - 2
    joined = p.concatenate([a, *b], a.ndim - 1)
    rows, columns = p.iota(size, 0, 2), p.iota(joined.shape[-1], 1, 2)

    def step(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        [m], [turn] = carries, items
        is_row, is_column = p.apply("equal", rows, turn), p.apply("equal", columns, turn)
        sizes = p.where(p.apply("less", rows, turn), -1, p.apply("absolute", _line(m, is_column, -1)))
        is_smaller = p.apply("less", sizes, p.reduce("max", sizes, [down]))
        best = p.reduce(
            "min", p.where(p.apply("bitwise_or", is_smaller, p.apply("less", rows, turn)), size, rows), [down]
        )
        is_best = p.apply("equal", rows, best)
        chosen, swapped = _line(m, is_best, -2), p.where(is_best, _line(m, is_row, -2), m)
        pivot = _line(chosen, is_column, -1)
        scaled = p.divide(chosen, pivot)
        reduced = p.subtract(swapped, p.apply("strong_multiply", _line(swapped, is_column, -1), scaled))
        signed = p.where(p.apply("equal", best, turn), pivot, p.apply("negative", pivot))
        return [p.where(is_row, scaled, reduced)], [p.reshape(signed, a.shape[:-2])]

    [reduced], [factors] = loops.scan(step, [joined], [p.iota(size)])
    return reduced, factors


def _solve(a: Node, b: Node) -> Node:
    reduced, _ = _eliminated(a, b)
    return p.select(reduced, p.along(a.ndim - 1, range(a.shape[-1], reduced.shape[-1]), a.ndim))


def _inverse(a: Node) -> Node:
    is_diagonal = p.apply("equal", p.iota(a.shape[-1], 0, 2), p.iota(a.shape[-1], 1, 2))
    return _solve(a, p.broadcast(p.cast(is_diagonal, a.dtype), a.shape))


def _of_factors(kind: str, names: Sequence[str], a: Node) -> Node:
    factors = _eliminated(a)[1] if a.size else p.full((0, *a.shape[:-2]), 0, a.dtype)
    mapped = functools.reduce(lambda x, name: p.apply(name, x), names, factors)
    return p.reshape(p.reduce(kind, mapped, [0]), a.shape[:-2])


def _cholesky(a: Node) -> Node:
    rows, columns = p.iota(a.shape[-1], 0, 2), p.iota(a.shape[-1], 1, 2)

    def step(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        [rest], [turn] = carries, items
        column = p.where(p.apply("less", rows, turn), 0, _line(rest, p.apply("equal", columns, turn), -1))
        column = p.divide(column, p.apply("sqrt", _line(column, p.apply("equal", rows, turn), -2)))
        return [p.subtract(rest, p.multiply(column, p.swap_last_axes(column)))], [p.reshape(column, a.shape[:-1])]

    _, [stacked] = loops.scan(step, [a], [p.iota(a.shape[-1])])
    return p.transpose(stacked, (*range(1, a.ndim), 0))


MATRIX_ROUTINES: dict[str, Callable[..., Node]] = {
    "solve": _solve,
    "inv": _inverse,
    "det": functools.partial(_of_factors, "prod", ()),
    "det_sign": functools.partial(_of_factors, "prod", ("sign",)),
    "log_det": functools.partial(_of_factors, "sum", ("absolute", "log")),
    "cofactors": lambda a: p.multiply(
        p.reshape(_of_factors("prod", (), a), (*a.shape[:-2], 1, 1)), p.swap_last_axes(_inverse(a))
    ),
    "cholesky": _cholesky,
}
