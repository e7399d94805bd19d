"""A fused loop as the formula that `kernels.fused` compiles."""

from collections.abc import Sequence

import numpy as np

from ...kernels.fused import Formula, Term, run_formula
from ...kernels.runtime.tape import empty
from ...tensor.graph import Node
from ..fuse import FusedLoop, reduces_last_axis

# Other literals, such as the inverse of a batch's size, are read at run time, so that they compile nothing anew.
_COMPILED_IN = frozenset({0, 1, 2, -1, 0.5, -0.5, np.inf, -np.inf})


def copy(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """`target[...] = source` for arrays of one type, as a kernel, unless both are the same view."""
    is_laid_alike = target.strides == source.strides or (target.flags.c_contiguous and source.flags.c_contiguous)
    if target.shape == source.shape and is_laid_alike and target.ctypes.data == source.ctypes.data:
        return target
    terms = Term("input", source.dtype.name, value=0), Term("identity", source.dtype.name, (0,))
    run_formula(Formula(terms, ((1, None),)), target.shape, [source], [target])
    return target


def copied(x: np.ndarray) -> np.ndarray:
    return copy(empty(x.shape, x.dtype), x)


def launch_loop(loop: FusedLoop, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    arrays = list(inputs)
    terms = [Term("input", node.dtype.name, value=number) for number, node in enumerate(loop.inputs)]
    places = {node: place for place, node in enumerate(loop.inputs)}
    used_inside = {source for member in loop.members for source in member.inputs}
    results: dict[Node, tuple[int, str | None]] = {}

    def place_of(node: Node) -> int:
        if node not in places:
            places[node] = len(terms)
            if node.setting in _COMPILED_IN:
                terms.append(Term("literal", node.dtype.name, value=node.setting))
            else:
                terms.append(Term("input", node.dtype.name, value=len(arrays)))
                arrays.append(np.array(node.setting, node.dtype))
        return places[node]

    for node in loop.members:
        arguments = tuple(map(place_of, node.inputs))
        if node.op == "reduce" and not (reduces_last_axis(node) and node in used_inside):
            results[node] = arguments[0], node.setting[0]
            continue
        places[node], results[node] = len(terms), (len(terms), None)
        terms.append(Term(node.setting if node.op == "map" else f"row_{node.setting[0]}", node.dtype.name, arguments))
    run_formula(Formula(tuple(terms), tuple(results[node] for node in loop.results)), loop.space, arrays, outputs)
