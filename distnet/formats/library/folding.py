"""Compute, once, all of a graph that does not depend on the rows."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...compile import place
from ...tensor import loops
from ...tensor import primitives as p
from ...tensor.evaluator import evaluate
from ...tensor.graph import Node, ordered, rewritten
from .interface import STATUSES

GIVEN, STORED = "given", "stored"  # (GIVEN, an argument's place) and (STORED, a digest) label the leaves that remain
_VIEWS = ("reshape", "transpose", "select")


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Store:
    """Gathers what all graphs of one library share: the arrays that it stores, and its statuses' messages."""

    def __init__(self) -> None:
        self.stored: dict[str, bytes] = {}  # by digest
        self.messages = list(STATUSES)

    def folded(self, outputs: Sequence[Node], inputs: Mapping[Any, Any]) -> list[Node]:
        """`inputs` has the values of all leaves but the data."""
        fixed, repeating = set[Node](), set[Node]()  # what only repeats its elements is not worth storing
        for node in ordered(outputs):
            is_data = node.op == "input" and node.setting[0] == place.DATA
            if not is_data and node.op not in ("argument", "scan") and fixed.issuperset(node.inputs):
                fixed.add(node)
            if node.op in ("literal", "broadcast") or (node.op in _VIEWS and node.inputs[0] in repeating):
                repeating.add(node)
        needed = set(outputs)
        for node in reversed(ordered(outputs)):
            if node in needed and (node not in fixed or node in repeating):
                needed.update(node.inputs)
        wanted = list(needed & fixed - repeating)
        values = dict(zip(wanted, evaluate(wanted, inputs), strict=True))

        def rewrite(node: Node, sources: tuple[Node, ...]) -> Node:
            if node in values:
                return self._leaf(node, values[node])
            return self._kept(node, sources) if node in needed else node

        return rewritten(outputs, rewrite)

    def _leaf(self, node: Node, value: np.ndarray) -> Node:
        content = np.asarray(value, node.dtype).tobytes()
        self.stored.setdefault(digest := digest_of(content), content)
        return p.leaf((STORED, digest, node.shape, node.dtype), node.shape, node.dtype)

    def _kept(self, node: Node, sources: tuple[Node, ...]) -> Node:
        if node.op == "input":
            return p.leaf((GIVEN, node.setting[2]), node.shape, node.dtype)
        if node.op == "scan":
            return loops.with_body(node, sources, lambda results: self.folded(results, {}))
        if node.op == "checked":
            x, is_wrong = sources
            message = node.setting[1].replace("{}", "(a bad value)", 1)
            if message not in self.messages:
                self.messages.append(message)
            is_any = p.reshape(p.reduce("max", is_wrong, range(is_wrong.ndim)), ())
            return Node("stop_if", (x, is_any), self.messages.index(message), node.shape, node.dtype)
        return node.with_inputs(sources)
