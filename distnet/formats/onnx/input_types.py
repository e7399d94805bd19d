"""The type of each of a file's inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...compile import place
from ...core.function import ParametricFunction
from ...core.tree import walk
from ...layers.embedding import Embedding
from ...layers.normalization import Standardize
from ...tensor.graph import FLOAT32, FLOAT64, INT, Node, ordered, users_of

_MOVES = ("reshape", "transpose", "select", "concatenate", "broadcast")


def _needs_digits(layer: Any) -> bool:
    """Whether float32 is too coarse for what it is given, as for timestamps."""
    if isinstance(layer, Standardize):
        return bool((abs(layer.buffers["mean"]) > 1e4 * layer.buffers["scale"]).any())
    return isinstance(layer, Embedding) and layer.categories > 1 << 24


def inferred_types(model: ParametricFunction, outputs: Sequence[Node], count: int) -> list[np.dtype]:
    """From a graph that was traced on float64 inputs."""
    users = users_of(nodes := ordered(outputs))
    computed = set(outputs)  # all but what only checks an input
    for node in reversed(nodes):
        computed.update(node.inputs[: 1 if node.op == "checked" else None] if node in computed else ())

    def uses(node: Node) -> Iterator[str]:
        if node in outputs:
            yield "number"
        for user in filter(computed.__contains__, users[node]):
            if user.op in _MOVES or user.is_map("identity"):
                yield from uses(user)
            elif user.op == "checked" and all(x.is_map("cast") and x.dtype == INT for x in users[user]):
                yield "id"
            else:
                yield "rounded" if user.is_map("cast") and user.dtype == FLOAT32 else "number"

    found: list[set[str]] = [set() for _ in range(count)]
    for node in nodes:
        if node.op == "input" and node.setting[0] == place.DATA:
            found[node.setting[2]].update(uses(node))
    is_wide = any(_needs_digits(layer) for _, layer in walk(model))
    return [INT if each == {"id"} else FLOAT64 if is_wide and each - {"rounded"} else model.dtype for each in found]


def chosen_types(input_dtype: Any, count: int) -> list[np.dtype]:
    given = input_dtype if isinstance(input_dtype, list | tuple) else [input_dtype] * count
    types = [np.dtype(each) for each in given]
    if len(types) != count or any(each.kind not in "biu" and each not in (FLOAT32, FLOAT64) for each in types):
        raise ValueError(
            f"input_dtype must be float32, float64, bool or an integer type, or a list of one for each of {count} "
            f"inputs, not {input_dtype!r}"
        )
    return types
