"""Cut a space of any axes and strides into tiles of rows and columns.

The cut follows from the sizes and strides alone, and no two tiles write to one place, so threads change no bit.
A result that several tiles add to goes through an array of partial results, which another pass reduces.
"""

import functools
import math
from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from ..runtime.processor import VECTOR_BYTES, lanes_of
from ..strides import spacing_of
from .formula import ROW_REDUCTIONS, Formula
from .stages import GROUP_ELEMENTS, Access, Program, RowKind, Stages, cost_of

_TILE_ELEMENTS = 8192
_FEWEST_SUMMED_ROWS, _MOST_SUMMED_ROWS = 32, 128  # few make many partial sums; many lose digits
_SUMMED_COLUMNS, _TRANSPOSED_COLUMNS = 1024, 64
# Rough costs, in vector instructions.
_ROW_COST, _GATHERED_ELEMENT_COST, _STREAM_COST = 6, 4, 3
_COST_WORTH_PAIRING = 60  # two vectors then go through a long chain of instructions side by side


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


def _arranged(
    given: list[_Axis], dtypes: list[np.dtype], reduced: list[int], whole_rows: bool, cost: Callable[[_Axis], float]
) -> tuple[list[_Axis], int]:
    """The merged axes, with that of the columns last, and the place of that of the rows."""
    single = _Axis(1, (0,) * len(dtypes))
    if whole_rows:
        axes, columns = _merged(given[:-1], dtypes), given[-1]
    else:
        axes = _merged(given, dtypes) or [single]
        columns = axes.pop(axes.index(min(axes, key=cost)))
    gathered, summed = _apart(columns, dtypes), [place for place in reduced if columns.strides[place]]
    merits = [_merit_as_rows(axis, gathered, summed) for axis in axes or [single]]
    return [*(axes or [single]), columns], merits.index(max(merits))


def _tile_size(
    rows: _Axis, columns: _Axis, dtypes: list[np.dtype], reduced: list[int], kind: RowKind, whole_rows: bool, lanes: int
) -> tuple[int, int]:
    is_summed = rows.size > 1 and any(columns.strides[place] and not rows.strides[place] for place in reduced)
    is_transposed = any(0 < abs(rows.strides[x]) < abs(columns.strides[x]) for x in _apart(columns, dtypes))
    most_columns = _TRANSPOSED_COLUMNS if is_transposed else _SUMMED_COLUMNS if is_summed else GROUP_ELEMENTS
    width = columns.size if whole_rows else _block(columns.size, most_columns, 64)
    most_rows = max(1, _TILE_ELEMENTS // max(width, lanes))
    if is_summed and kind != "narrow":
        most_rows = min(max(most_rows, _FEWEST_SUMMED_ROWS), _MOST_SUMMED_ROWS)
    return _block(rows.size, most_rows), width


def _cut(
    axes: list[_Axis], row_axis: int, size: tuple[int, int], dtypes: list[np.dtype], reduced: list[int], read: Set[int]
) -> tuple[np.ndarray, Steps, dict[int, Partial]]:
    """The table of tiles, the strides within one, and the results that go through partial values."""
    sizes, strides = np.array([axis.size for axis in axes]), np.array([axis.strides for axis in axes])
    blocks, inner = np.ones_like(sizes), [row_axis, -1]
    blocks[inner] = size
    counts = -(-sizes // blocks)
    jumps = strides * blocks[:, None]  # between tiles
    partials = {}
    for place in reduced:
        folds = strides[:, place] == 0
        if place in read or (counts[folds] > 1).any():
            shape = tuple(np.where(folds, counts, sizes).tolist())
            source, target = _packed(shape, dtypes[place]), Layout(dtypes[place], tuple(strides[:, place].tolist()))
            partials[place] = Partial(shape, source, target)
            strides[:, place] = np.where(folds, 0, source.strides)
            jumps[:, place] = np.where(folds, 1, blocks) * source.strides
    grid = np.indices(tuple(counts)).reshape(len(axes), -1).T
    tiles = np.hstack([np.minimum(blocks, sizes - grid * blocks)[:, inner], grid @ jumps])
    return np.ascontiguousarray(tiles), tuple(map(tuple, strides[inner].T.tolist())), partials


@functools.lru_cache(maxsize=1024)
def tiling_of(formula: Formula, shape: tuple[int, ...], layouts: tuple[Layout, ...], read: frozenset[int]) -> Tiling:
    """`layouts` describes the inputs, then the outputs. `read` numbers those outputs that overlap an input."""
    dtypes, inputs = [layout.dtype for layout in layouts], len(layouts) - len(formula.results)
    given = [_Axis(size, tuple(layout.strides[axis] for layout in layouts)) for axis, size in enumerate(shape)]
    lanes = lanes_of(np.float32 if any(term.dtype == "float32" for term in formula.terms) else np.float64)
    arithmetic = cost_of(formula, list(range(len(formula.terms))))

    # A reduction over no axis is a store.
    repeats = [any(x.size > 1 and x.strides[place] == 0 for x in given) for place in range(inputs, len(layouts))]
    results = tuple((x, how if repeat else None) for (x, how), repeat in zip(formula.results, repeats, strict=True))
    reduced = [inputs + number for number, (_, how) in enumerate(results) if how]
    stored_by_row = any(given[-1].strides[x] == 0 for x in range(inputs, len(layouts)) if x not in reduced)
    whole_rows = shape[-1] > 1 and (stored_by_row or any(term.name in ROW_REDUCTIONS for term in formula.terms))

    cost = functools.partial(_cost_as_columns, dtypes=dtypes, lanes=lanes, vector_cost=arithmetic + len(layouts))
    axes, row_axis = _arranged(given, dtypes, reduced, whole_rows, cost)
    rows, columns = axes[row_axis], axes[-1]
    if arithmetic >= _COST_WORTH_PAIRING and VECTOR_BYTES < 64 and columns.size % (2 * lanes) == 0 and not whole_rows:
        lanes *= 2
    reduces_rows = whole_rows or any(rows.strides[place] and not columns.strides[place] for place in reduced)
    is_narrow, is_long = columns.size <= lanes and rows.size > 1, reduces_rows and columns.size > GROUP_ELEMENTS
    kind: RowKind = "narrow" if is_narrow else "long" if is_long else "wide"
    height, width = _tile_size(rows, columns, dtypes, reduced, kind, whole_rows, lanes)
    tiles, steps, partials = _cut(axes, row_axis, (height, width), dtypes, reduced, read)

    program = _program(Formula(formula.terms, results), steps, dtypes, rows.size, lanes, kind)
    fitting_rows = max(1, min(lanes, GROUP_ELEMENTS // (math.ceil(width / lanes) * lanes)))
    group = fitting_rows if Stages(program).has_row_terms() else height
    work = math.prod(shape) * cost(columns, vector_cost=arithmetic // 2 + _STREAM_COST * len(layouts))
    return Tiling(program, steps, tiles, group, partials, int(work) if len(tiles) > 1 else 0)
