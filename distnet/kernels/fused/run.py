"""Launch a formula on arrays."""

import functools
from collections.abc import Sequence

import numpy as np

from ..runtime.tape import empty, launch
from .formula import ROW_REDUCTIONS, Formula, Term
from .kernel import fused
from .operations import identity_of
from .tiling import Layout, tiling_of

_pruned = functools.lru_cache(maxsize=1024)(Formula.pruned)


def run_formula(
    formula: Formula, shape: tuple[int, ...], inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> None:
    """Compute the formula at each point of the space `shape`, to which the inputs and the outputs broadcast.

    A reduced result is reduced over the axes on which its output has size 1, in its output's type. A stored result
    must not vary along those. Any strides will do, and an output may be the very same view as an input.
    """
    shape = tuple(shape) or (1,)
    if 0 in shape:
        _run_on_nothing(formula, shape, inputs, outputs)
    elif outputs:
        if shape[-1] == 1:
            formula = formula.without_row_reductions(lambda term: term._replace(name="cast"))
        formula, numbers = _pruned(formula)
        arrays = [*(inputs[number] for number in numbers), *outputs]
        read = frozenset(
            place
            for place, (_, reduction) in enumerate(formula.results, len(numbers))
            if reduction and any(np.may_share_memory(arrays[place], x) for x in arrays[: len(numbers)])
        )
        _launch(formula, shape, arrays, tuple(_layout(array, shape) for array in arrays), read)


def _layout(array: np.ndarray, shape: tuple[int, ...]) -> Layout:
    missing = len(shape) - array.ndim
    if missing < 0 or any(own not in (1, size) for own, size in zip(array.shape, shape[missing:], strict=True)):
        raise ValueError(f"an array of shape {array.shape} does not broadcast to {shape}")
    strides = (stride * (size > 1) for size, stride in zip(array.shape, array.strides, strict=True))
    return Layout(array.dtype, (0,) * missing + tuple(strides))


def _launch(
    formula: Formula,
    shape: tuple[int, ...],
    arrays: list[np.ndarray],
    layouts: tuple[Layout, ...],
    read: frozenset[int] = frozenset(),
) -> None:
    program, strides, tiles, group, partials, work = tiling_of(formula, shape, layouts, read)
    scratch = {place: empty(partial.shape, partial.source.dtype) for place, partial in partials.items()}
    operands = tuple(scratch.get(place, array) for place, array in enumerate(arrays))
    launch(fused, program, operands, strides, tiles, len(tiles), group, work=work)
    for place, (partial_shape, source, target) in partials.items():
        reduction = formula.results[place - len(arrays)][1]
        rest = Formula((Term("input", source.dtype.name, value=0),), ((0, reduction),))
        _launch(rest, partial_shape, [scratch[place], arrays[place]], (source, target))


def _run_on_nothing(
    formula: Formula, shape: tuple[int, ...], inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> None:
    def of_nothing(reduction: str, dtype: str) -> Term:
        return Term("literal", dtype, value=identity_of(reduction, dtype))

    if shape[-1] == 0:
        formula = formula.without_row_reductions(lambda term: of_nothing(ROW_REDUCTIONS[term.name], term.dtype))
    for (place, reduction), output in zip(formula.results, outputs, strict=True):
        if output.size and reduction:
            run_formula(Formula((of_nothing(reduction, output.dtype.name),), ((0, None),)), output.shape, [], [output])
        elif output.size:
            run_formula(Formula(formula.terms, ((place, None),)), tuple(max(1, x) for x in shape), inputs, [output])
