"""The settings that decide how a step is taken."""

from dataclasses import dataclass, replace
from typing import Any

from ...core.arguments import choice, whole_number
from ...costs.cost import Cost
from ...optimizers.lbfgs import LBFGS
from ...optimizers.optimizer import Optimizer


@dataclass(frozen=True)
class StepSettings:
    """The settings that `fit` and `Trainer` share."""

    seed: int = 0
    micro_batch_size: int | None = None
    precision: str | None = None
    strategy: str = "auto"
    compression: str | None = None
    sync_every: int | None = None

    def checked(self, cost: Cost, optimizer: Optimizer) -> StepSettings:
        choice("strategy", self.strategy, ("auto", "allreduce"))
        choice("compression", self.compression, (None, "bfloat16"))
        dtype = cost.parametrized.dtype.name
        choice(
            f"precision, for a {dtype} model,",
            self.precision,
            (None, dtype, "bfloat16")[: 3 if dtype == "float32" else 2],
        )
        counts: Any = {name: getattr(self, name) for name in ("micro_batch_size", "sync_every")}
        counts = {name: whole_number(name, value) for name, value in counts.items() if value is not None}
        precision = None if self.precision == dtype else self.precision
        inexact = {"precision": precision, "compression": self.compression, "sync_every": self.sync_every}
        for name, value in inexact.items() if isinstance(optimizer, LBFGS) else ():
            if value is not None:
                raise ValueError(f"LBFGS needs the exact loss and gradient of each batch; leave out {name}={value!r}")
        return replace(self, seed=whole_number("seed", self.seed, least=0), precision=precision, **counts)
