"""Graph networks: nodes exchange messages along edges."""

from typing import Any, Self

import numpy as np

from ..core.arguments import choice, instance
from ..core.arrays import Batch, members
from ..core.function import ParametricFunction
from ..core.layer import Layer
from ..core.tracing import in_model_type, running
from ..tensor import primitives as p
from ..tensor.array import Array
from .embedding import checked_ids
from .sequences import without_padding


class MessagePassing(Layer):
    """For each node, the "sum" or "mean" of the messages along the edges that reach it, and zeros where none does.

    It takes `(nodes, edges)` or `(nodes, edges, features)`, of shapes `(batch, nodes, channels)`, `(batch, edges, 2)`
    and `(batch, edges, features)`. An edge is the numbers of its sender and its receiver; one with a -1 is padding.
    `message` is a layer, which gets the sender's channels, the receiver's and the edge's features, side by side.
    """

    looks_up_ids = True

    def __init__(self, message: ParametricFunction, aggregate: str = "sum") -> None:
        self.message = instance("message", message, ParametricFunction, "dn.Dense(16, 8)")
        self.aggregate = choice("aggregate", aggregate, ("sum", "mean"))

    def settings(self) -> dict[str, Any]:
        return {"aggregate": self.aggregate}

    def parts(self) -> list[ParametricFunction]:
        return [self.message]

    @classmethod
    def from_settings(cls, settings: dict[str, Any], parts: list[ParametricFunction]) -> Self:
        (message,) = parts
        return cls(message, **settings)

    def prepare(self, x: Batch) -> Batch:
        shapes = [each.shape for each in members(x)]
        is_laid_out = len(shapes) in (2, 3) and all(len(shape) == 3 and shape[0] == shapes[0][0] for shape in shapes)
        if not is_laid_out or not shapes[0][1] or shapes[1][2] != 2 or shapes[-1][1] != shapes[1][1]:
            wanted = "nodes (batch, nodes, channels), edges (batch, edges, 2) and perhaps (batch, edges, features)"
            raise running().shape_error(wanted, x)
        return x

    def compute(self, x: Any) -> Any:
        nodes, edges, *features = x
        count = nodes.shape[1]
        wanted = f"MessagePassing takes edges between the nodes 0 to {count - 1}, or -1 for padding"
        edges = checked_ids(edges, -1, count, wanted)
        is_real, (senders, receivers) = (edges >= 0).all(-1), np.moveaxis(np.maximum(edges, 0), -1, 0)
        ends = [Array(p.gather(in_model_type(nodes).node, end.node)) for end in (senders, receivers)]
        messages = self.message(without_padding(np.concatenate([*ends, *map(in_model_type, features)], -1), is_real))
        if isinstance(messages, tuple) or messages.shape[:-1] != is_real.shape:
            raise running().shape_error("messages of shape (batch, edges, channels) from its layer", messages)

        def received(values: Any) -> Any:
            return Array(p.scatter_add(without_padding(values, is_real).node, receivers.node, count))

        totals = received(messages)
        if self.aggregate == "sum":
            return totals
        return totals / np.maximum(received(np.ones_like(messages[..., :1])), 1)
