"""Rank 0's values count: every rank's programs get the numbers and arrays that its trace read from outside."""

import functools
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...compile import place
from ...core.errors import MismatchError
from ...core.running import Traced
from ...distributed.communicator import Communicator, on_every_rank
from ...tensor.graph import Node, ordered

_ADDRESS = re.compile(r"0x[0-9a-f]+")


def _described(outputs: Sequence[Node], states: dict[Any, int]) -> Iterator[Any]:
    """Without the addresses that differ from one process to the next."""
    numbers: dict[Node, int] = {}
    for number, node in enumerate(ordered(outputs)):
        numbers[node], setting = number, node.setting
        if node.op == "scan":
            setting = list(_described(setting.body.results, states))
        elif node.op == "input" and setting[0] == place.STATE:
            setting = states.setdefault(setting, len(states))
        elif node.op in ("call", "call_backward"):
            setting = None
        yield node.op, setting, node.shape, node.dtype.char, [numbers[source] for source in node.inputs]


@functools.lru_cache(32)
def _structure(graph: tuple[Node, ...]) -> int:
    return zlib.crc32(_ADDRESS.sub("", repr(list(_described(graph, {})))).encode())


def _values(traced: Traced) -> dict[Any, np.ndarray]:
    return {label: value for label, value in traced.constants.items() if np.asarray(value).dtype != object}


class FirstRanksValues:
    """A `key` names one trace of the global batch, and is the same on every rank."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._agreed: dict[Any, dict[Any, np.ndarray]] = {}

    def forget(self) -> None:
        """On every rank, or on none."""
        self._agreed = {}

    def agree(self, key: Any, traced: Traced, variant: Any = None) -> bool:
        """On every rank, the first time that it meets `key`. Returns whether the ranks had read different values.

        Ranks with another `variant`, such as rows with masks, may have another graph.
        """
        communicator = self._communicator
        if communicator.size == 1 or traced.snapshot is not None or key in self._agreed:
            return False
        values, checksum = _values(traced), 0
        for value in values.values():
            checksum = zlib.crc32(np.asarray(value).tobytes(), checksum)
        own = variant, _structure(tuple(traced.compiled.graph)), [np.shape(value) for value in values.values()]
        reports = communicator.all_gather((*own, checksum))
        first_alike: dict[Any, int] = {}
        for rank, (its_variant, structure, shapes, _) in enumerate(reports):
            other = first_alike.setdefault(its_variant, rank)
            if structure != reports[other][1] or shapes != reports[0][2]:
                raise on_every_rank(
                    MismatchError(
                        f"the model or its loss runs other operations, or reads arrays of other shapes, on rank {rank} "
                        f"than on rank {other if other != rank else 0}. Every rank must run the same code: take out "
                        "any branch, size or count that depends on the rank, on its own rows or on an unseeded draw"
                    )
                )
        differ = len({report[-1] for report in reports}) > 1
        self._agreed[key] = communicator.share(values) if differ else {}
        return differ

    def applied(self, key: Any, traced: Traced) -> Traced:
        values = self._agreed.get(key)
        return replace(traced, constants=traced.constants | values) if values else traced
