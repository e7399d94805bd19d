"""Say why a step that was not finite was not taken."""

import math

from ...core.errors import NonFiniteError
from ...costs.cost import Cost
from ...data.parts import Turns
from ...data.sets import DataSets
from ...distributed.communicator import on_every_rank
from ..checks.data import blame_rows, blame_values
from .passes import Passes


def refused_step(step: int, cause: str) -> NonFiniteError:
    return on_every_rank(NonFiniteError(f"step {step + 1} was not taken: {cause}. The weights are those before it"))


def find_cause(cost: Cost, passes: Passes, data: DataSets, turns: Turns, batch_rows: int, loss: float) -> str:
    """On every rank, with the model up to date."""
    blame, communicator = blame_values if data.names else blame_rows, passes.strategy.communicator
    pairs = (pair for parts in turns for pair in zip(data.sets, parts, strict=True))
    own = next(filter(None, (blame(cost, *pair) for pair in pairs)), None)
    blames = [f"{each} (rank {rank})" for rank, each in enumerate(communicator.all_gather(own)) if each]
    # A function of the user's may leave NaN in the data out, and then the fault lies elsewhere.
    line = None if blames and cost.scores_outputs_apart else passes.explain(data, turns, batch_rows)
    what = "gradient" if math.isfinite(loss) else "loss"
    unknown = f"the {what} is NaN, infinite or too large to square; lower the learning rate or scale the data"
    return "; ".join(filter(None, (*blames[:1], line))) or unknown
