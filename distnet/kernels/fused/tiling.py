"""Cut a space of any axes and strides into tiles of rows and columns.

The cut follows from the sizes and strides alone, and no two tiles write to one place, so threads change no bit.
A result that several tiles add to goes through an array of partial results, which another pass reduces.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..runtime.processor import lanes_of
from ..strides import spacing_of
from .formula import ROW_REDUCTIONS, Formula
from .stages import GROUP_ELEMENTS, Access, Program, RowKind, Stages, cost_of

_TILE_ELEMENTS = 8192
_FEWEST_SUMMED_ROWS, _MOST_SUMMED_ROWS = 32, 128  # few make many partial sums; many lose digits
_SUMMED_COLUMNS, _TRANSPOSED_COLUMNS = 1024, 64
# Rough costs, in vector instructions.
_ROW_COST, _GATHERED_ELEMENT_COST, _STREAM_COST = 6, 4, 3


type Steps = tuple[tuple[int, int], ...]  # each operand's strides between rows and between columns


class Layout(NamedTuple):
    """An operand's type, and its stride in bytes on each axis: 0 where it is repeated or reduced."""

    dtype: np.dtype
    strides: tuple[int, ...]


class Partial(NamedTuple):
    """A result's partial values: their shape and layout, and the output's layout in that shape."""

    shape: tuple[int, ...]
    source: Layout
    target: Layout


class Tiling(NamedTuple):
    program: Program
    strides: Steps
    tiles: np.ndarray
    group: int  # the rows that go through a sweep together
    partials: dict[int, Partial]  # by the operand's number
    work: int


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand


def _merged(axes: list[_Axis], dtypes: list[np.dtype]) -> list[_Axis]:
    """The axes from the outermost in memory, with those joined that every operand walks as one."""

    def reach(axis: _Axis) -> int:
        return max(abs(stride) // dtype.itemsize for stride, dtype in zip(axis.strides, dtypes, strict=True))

    merged: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=reach, reverse=True):
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            axis = axis._replace(size=axis.size * merged.pop().size)
        merged.append(axis)
    return merged


def _apart(axis: _Axis, dtypes: list[np.dtype]) -> list[int]:
    return [place for place, dtype in enumerate(dtypes) if spacing_of(axis.strides[place], dtype) == "apart"]


def _cost_as_columns(axis: _Axis, dtypes: list[np.dtype], lanes: int, vector_cost: int) -> float:
    """For each element."""
    row_cost = math.ceil(axis.size / lanes) * vector_cost + _ROW_COST
    return row_cost / axis.size + _GATHERED_ELEMENT_COST * len(_apart(axis, dtypes))


def _merit_as_rows(axis: _Axis, gathered: list[int], summed: list[int]) -> tuple[int, int, float]:
    """Rows should be what results are reduced over, be many, and lie close together."""
    distances = (abs(axis.strides[place]) for place in gathered or range(len(axis.strides)))
    reducing = sum(axis.strides[place] == 0 for place in summed)
    return reducing, min(axis.size, 8), -min(filter(None, distances), default=math.inf)


def _block(size: int, most: int, multiple: int = 1) -> int:
    """The length of equal blocks of at most about `most`, in a count that threads share evenly."""
    count = math.ceil(size / most)
    count += -count % (1 if count == 1 else 2 if count <= 8 else 4)
    return min(size, math.ceil(size / count / multiple) * multiple)


def _packed(shape: tuple[int, ...], dtype: np.dtype) -> Layout:
    strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))
    return Layout(dtype, tuple(strides))


def _program(formula: Formula, steps: Steps, dtypes: list[np.dtype], rows: int, lanes: int, kind: RowKind) -> Program:
    inputs = len(steps) - len(formula.results)
    # Where a tile reduces neither rows nor columns, it stores its part for the next pass.
    results = tuple(
        (place, reduction if along == 0 or (down == 0 and rows > 1) else None)
        for (place, reduction), (down, along) in zip(formula.results, steps[inputs:], strict=True)
    )

    def access(operand: int) -> Access:
        """A flag that cannot change the code is always the same, lest it make another kernel."""
        down, along = (spacing_of(step, dtypes[operand]) for step in steps[operand])
        is_stored = operand >= inputs and results[operand - inputs][1] is None
        if along != "repeated":
            stays = down == "repeated" and not is_stored and (kind == "narrow" or operand >= inputs)
            return Access("repeated" if stays else "apart", along)
        return Access(("apart" if rows > 1 else "adjacent") if is_stored and down == "repeated" else down, along)

    accesses = tuple(map(access, range(len(steps))))
    return Program(Formula(formula.terms, results), accesses[:inputs], accesses[inputs:], lanes, kind)


@functools.lru_cache(maxsize=1024)
def tiling_of(formula: Formula, shape: tuple[int, ...], layouts: tuple[Layout, ...], read: frozenset[int]) -> Tiling:
    """`layouts` describes the inputs, then the outputs. `read` numbers those outputs that overlap an input."""
    dtypes, inputs = [layout.dtype for layout in layouts], len(layouts) - len(formula.results)
    given = [_Axis(size, tuple(layout.strides[axis] for layout in layouts)) for axis, size in enumerate(shape)]
    lanes = lanes_of(np.float32 if any(term.dtype == "float32" for term in formula.terms) else np.float64)
    vector_cost = cost_of(formula, list(range(len(formula.terms)))) + len(layouts)

    # A reduction over no axis is a store.
    repeats = [any(x.size > 1 and x.strides[place] == 0 for x in given) for place in range(inputs, len(layouts))]
    results = tuple((x, how if repeat else None) for (x, how), repeat in zip(formula.results, repeats, strict=True))
    formula = Formula(formula.terms, results)
    reduced = [inputs + number for number, (_, how) in enumerate(results) if how]
    stored_by_row = any(given[-1].strides[x] == 0 for x in range(inputs, len(layouts)) if x not in reduced)
    whole_rows = shape[-1] > 1 and (stored_by_row or any(term.name in ROW_REDUCTIONS for term in formula.terms))

    single = _Axis(1, (0,) * len(layouts))
    if whole_rows:
        axes, columns = _merged(given[:-1], dtypes), given[-1]
    else:
        axes = _merged(given, dtypes) or [single]
        costs = [_cost_as_columns(axis, dtypes, lanes, vector_cost) for axis in axes]
        columns = axes.pop(costs.index(min(costs)))
    gathered, summed = _apart(columns, dtypes), [place for place in reduced if columns.strides[place]]
    axes = axes or [single]
    row_axis = max(range(len(axes)), key=lambda axis: _merit_as_rows(axes[axis], gathered, summed))
    rows = axes[row_axis]
    axes.append(columns)

    summed = [place for place in summed if rows.size > 1 and rows.strides[place] == 0]
    is_transposed = any(0 < abs(rows.strides[place]) < abs(columns.strides[place]) for place in gathered)
    most_columns = _TRANSPOSED_COLUMNS if is_transposed else _SUMMED_COLUMNS if summed else GROUP_ELEMENTS
    blocks = [1] * len(axes)
    blocks[-1] = columns.size if whole_rows else _block(columns.size, most_columns, 64)
    most_rows = max(1, _TILE_ELEMENTS // max(blocks[-1], lanes))
    is_narrow = columns.size <= lanes and rows.size > 1
    if summed and not is_narrow:
        most_rows = min(max(most_rows, _FEWEST_SUMMED_ROWS), _MOST_SUMMED_ROWS)
    blocks[row_axis] = _block(rows.size, most_rows)

    sizes, strides = np.array([axis.size for axis in axes]), np.array([axis.strides for axis in axes])
    counts = -(-sizes // blocks)
    jumps = strides * np.array(blocks)[:, None]  # between tiles
    partials = {}
    for place in reduced:
        folds = strides[:, place] == 0
        if place in read or (counts[folds] > 1).any():
            source = _packed(partial_shape := tuple(np.where(folds, counts, sizes).tolist()), dtypes[place])
            partials[place] = Partial(partial_shape, source, Layout(dtypes[place], tuple(strides[:, place].tolist())))
            strides[:, place] = np.where(folds, 0, source.strides)
            jumps[:, place] = np.where(folds, 1, blocks) * source.strides
    grid = np.indices(tuple(counts)).reshape(len(axes), -1).T
    tiles = np.ascontiguousarray(
        np.hstack([np.minimum(blocks, sizes - grid * blocks)[:, [row_axis, -1]], grid @ jumps])
    )

    steps = tuple(map(tuple, strides[[row_axis, -1]].T.tolist()))
    kind = "narrow" if is_narrow else "long" if whole_rows and columns.size > GROUP_ELEMENTS else "wide"
    program = _program(formula, steps, dtypes, rows.size, lanes, kind)
    group = blocks[row_axis]
    if Stages(program).has_row_terms():
        group = max(1, min(lanes, GROUP_ELEMENTS // (math.ceil(blocks[-1] / lanes) * lanes)))

    element_cost = _cost_as_columns(columns, dtypes, lanes, vector_cost // 2 + _STREAM_COST * len(layouts))
    return Tiling(program, steps, tiles, group, partials, int(math.prod(shape) * element_cost) if len(tiles) > 1 else 0)
