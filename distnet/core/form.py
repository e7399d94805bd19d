"""How a flat list of arrays makes up a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Form(NamedTuple):
    """The inputs come first, then the targets, and then weights if there are any."""

    inputs: int
    has_several_inputs: bool
    targets: int
    has_several_targets: bool = False

    def unpack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        """`(x, y, sample_weight)`, with None for what is not there."""
        inputs, targets = tuple(arrays[: self.inputs]), tuple(arrays[self.inputs : self.inputs + self.targets])
        x = inputs if self.has_several_inputs else inputs[0]
        y = targets if self.has_several_targets else targets[0] if targets else None
        return x, y, arrays[-1] if len(arrays) > self.inputs + self.targets else None
