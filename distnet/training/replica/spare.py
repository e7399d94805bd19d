"""Keep the buffers and the recorded passes of the last run, for another run of the same cost.

A loop of short calls of `fit` then records its step once. A process keeps one spare, and only while its cost lives.
"""

import weakref
from typing import Any

from ...costs.cost import Cost
from ...distributed.communicator import Communicator
from .passes import Passes

_MOST_BYTES = 256 << 20  # a job that needs more gains little, since its steps outweigh its set-up
_spare: list[tuple[weakref.ref[Cost], Any, Passes]] = []


def keep(cost: Cost, form: Any, passes: Passes) -> None:
    """On every rank. Runs of equal `form` need the same buffers."""
    strategy = passes.strategy
    size = passes.runner.workspace.size + (strategy.communicator.size + 1) * strategy.weights.nbytes
    if strategy.is_reusable and size <= _MOST_BYTES:
        passes.end_run()
        _spare[:] = [(weakref.ref(cost, lambda _: _spare.clear()), form, passes)]
    else:
        passes.forget()
        _spare.clear()


def take(cost: Cost, form: Any, communicator: Communicator) -> Passes | None:
    """On every rank. All get theirs, or none does."""
    try:
        owner, its_form, passes = _spare.pop()
        fits = owner() is cost and passes.strategy.communicator is communicator and its_form == form
    except IndexError:
        fits = False
    return passes if all(communicator.all_gather(fits)) else None
