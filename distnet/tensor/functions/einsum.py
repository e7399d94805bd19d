"""`np.einsum`, as products of two operands at a time, in the order that NumPy's greedy search finds."""

import functools
import math
import string
from typing import Any, NamedTuple

import numpy as np

from ..operands import given, traced
from ..stand_in import implements
from .taking import writable_diagonal

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Term(NamedTuple):
    array: Any
    letters: str


@functools.lru_cache(maxsize=256)
def _parsed(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[str], str, list[Any]]:
    """The letters of each operand and of the result, with no ellipsis, and the order of the products."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms, spare = inputs.split(","), "".join(letter for letter in _LETTERS if letter not in subscripts)
    if len(terms) != len(shapes):
        raise ValueError(f"einsum has {len(terms)} terms in {subscripts!r}, but {len(shapes)} operands")
    hidden = [max(len(shape) - len(term) + 3, 0) * ("..." in term) for term, shape in zip(terms, shapes, strict=True)]
    most = max(hidden)
    terms = [term.replace("...", spare[most - count : most], 1) for term, count in zip(terms, hidden, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in _LETTERS if inputs.count(letter) == 1))
    if most and "..." not in output:
        raise ValueError(f"the result of {subscripts!r} has no '...' for the operands' further axes")
    output = output.replace("...", spare[:most], 1)
    if len(set(output)) < len(output) or not set(output) <= set("".join(terms)) <= set(_LETTERS):
        raise ValueError(f"{subscripts!r} are no valid subscripts for einsum")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        own_sizes = dict(zip(term, shape, strict=False))
        fits = len(term) == len(shape) and tuple(map(own_sizes.get, term)) == shape
        if not fits or any(size != 1 and sizes.setdefault(letter, size) != size for letter, size in own_sizes.items()):
            raise ValueError(f"einsum: operands of shapes {list(shapes)} do not match {subscripts!r}")
    hollows = [np.broadcast_to(0.0, shape) for shape in shapes]
    path = np.einsum_path(f"{','.join(terms)}->{output}", *hollows, optimize=("greedy", 2**62))[0][1:]
    return terms, output, path


def _without_repeats(term: _Term) -> _Term:
    array, letters = term
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            diagonal: Any = np.diagonal if isinstance(array, np.ndarray) else writable_diagonal
            array = diagonal(array, 0, first := letters.index(letter), letters.index(letter, first + 1))
            letters = letters.replace(letter, "", 2) + letter
    return _Term(array, letters)


def _summed_to(term: _Term, needed: str) -> _Term:
    axes = tuple(axis for axis, letter in enumerate(term.letters) if letter not in needed)
    array = np.sum(term.array, axes, term.array.dtype) if axes else term.array
    return _Term(array, "".join(letter for letter in term.letters if letter in needed))


def _arranged(term: _Term, letters: str) -> Any:
    """With an axis for each of `letters`, of size 1 where it has none."""
    sizes = dict(zip(term.letters, term.array.shape, strict=True))
    moved = term.array.transpose([term.letters.index(letter) for letter in letters if letter in sizes])
    return moved if len(letters) == len(sizes) else moved.reshape([sizes.get(letter, 1) for letter in letters])


def _squeezed(term: _Term, other: _Term) -> _Term:
    """Without the axes of size 1 that are stretched to fit `other`."""
    sizes = dict(zip(other.letters, other.array.shape, strict=True))
    axes = [axis for axis, x in enumerate(term.letters) if term.array.shape[axis] == 1 != sizes.get(x, 1)]
    letters = "".join(letter for axis, letter in enumerate(term.letters) if axis not in axes)
    return _Term(term.array.squeeze(tuple(axes)), letters) if axes else term


def _product(a: _Term, b: _Term, needed: str) -> _Term:
    """`needed` starts with the result's letters, whose order is kept as far as that is free."""
    a, b = _squeezed(a, b), _squeezed(b, a)
    a, b = _summed_to(a, needed + b.letters), _summed_to(b, needed + a.letters)
    kept = [letter for letter in dict.fromkeys(needed) if letter in a.letters + b.letters]
    if next((x in b.letters for x in kept if (x in a.letters) != (x in b.letters)), False):
        a, b = b, a
    summed = "".join(letter for letter in a.letters if letter not in needed)
    shared = "".join(x for x in kept if x in a.letters and x in b.letters)
    rows, columns = ("".join(x for x in kept if x not in other.letters) for other in (b, a))
    if not summed or not (rows or columns):
        letters = "".join(kept) + summed
        return _summed_to(_Term(_arranged(a, letters) * _arranged(b, letters), letters), needed)
    sizes = dict(zip(a.letters + b.letters, a.array.shape + b.array.shape, strict=True))

    def grouped(term: _Term, *groups: str) -> Any:
        return _arranged(term, "".join(groups)).reshape([math.prod(sizes[x] for x in group) for group in groups])

    left = grouped(a, *shared, rows, summed) if shared or not rows else grouped(a, *rows, summed)
    letters = shared + rows + columns
    return _Term((left @ grouped(b, *shared, summed, columns)).reshape([sizes[x] for x in letters]), letters)


def _as_subscripts(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """From the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def spelled(axes: Any) -> str:
        return "".join("..." if axis is ... else _LETTERS[axis] for axis in axes)

    output = f"->{spelled(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(spelled, arguments[1::2])) + output, *arguments[:-1:2]


@implements(np.einsum)
def einsum(*arguments: Any, optimize: Any = False, dtype: Any = None) -> Any:
    subscripts, *operands = arguments if isinstance(arguments[0], str) else _as_subscripts(arguments)
    arrays = [x if hasattr(x, "shape") else np.asarray(x) for x in map(given, operands)]
    if dtype is not None:
        arrays = [traced(x).astype(dtype, casting="safe", copy=False) for x in arrays]
    elif any(x.dtype != bool for x in arrays):  # else a sum is a logical or
        other = next(x.dtype for x in arrays if x.dtype != bool)
        arrays = [x.astype(other) if x.dtype == bool else x for x in arrays]
    letters, output, path = _parsed(subscripts, tuple(x.shape for x in arrays))
    terms = list(map(_without_repeats, map(_Term, arrays, letters, strict=True)))
    for places in path:
        chosen = [terms.pop(place) for place in sorted(places, reverse=True)]
        while len(chosen) > 1:
            pair = chosen.pop(), chosen.pop()
            chosen.append(_product(*pair, output + "".join(term.letters for term in (*terms, *chosen))))
        terms += chosen
    return _arranged(_summed_to(terms[0], output), output)
