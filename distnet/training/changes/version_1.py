"""Checkpoints of format version 1 list changed settings as `"owner:name"`."""

from typing import Any

import numpy as np

from ...core.tree import walk
from ...costs.cost import Cost
from ...optimizers.optimizer import Optimizer


def apply_version_1_changes(cost: Cost, optimizer: Optimizer, changes: dict[str, Any]) -> None:
    if not changes:
        return
    owners: dict[str, Any] = {"optimizer": optimizer, "loss": getattr(cost, "loss", None)}
    owners |= {f"layer {prefix}": function for prefix, function in walk(cost.estimator)}
    owners |= {f"regularizer {index}": each for index, each in enumerate(cost.all_regularizers)}
    for key, value in changes.items():
        owner, _, name = key.rpartition(":")
        if key == "frozen":
            cost.estimator.unfreeze()
            if value:
                cost.estimator.freeze(*value)
        elif isinstance(current := getattr(owners[owner], name, None), np.ndarray):
            current[...] = value
        elif not name.startswith("__"):
            setattr(owners[owner], name, tuple(value) if isinstance(current, tuple) else value)
