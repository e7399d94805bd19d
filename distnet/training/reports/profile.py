"""Where each rank's time goes."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ...tensor.graph import Node, ordered

PHASES = ("data", "forward", "backward", "waiting", "communication", "update", "validation")
DATA, FORWARD, BACKWARD, WAITING, COMMUNICATION, UPDATE, VALIDATION = range(len(PHASES))
MOST_EVENTS = 20_000
_MULTIPLICATIONS_A_MAP = 2


def forward_share(outputs: Sequence[Node]) -> float:
    """Of a graph's arithmetic, what its first output needs."""

    def work(node: Node) -> float:
        if node.op == "scan":
            return node.setting.turns * sum(map(work, ordered(node.setting.body.results)))
        if node.op == "matmul" or node.op.startswith("convolve"):  # each of three lengths is in two of the sizes
            return math.sqrt(math.prod(x.size for x in (node, *node.inputs[:2])))
        return _MULTIPLICATIONS_A_MAP * node.size * (node.op == "map")

    return sum(map(work, ordered(outputs[:1]))) / max(1, sum(map(work, ordered(outputs))))


class Profile:
    """Each moment goes to one phase: that of the first note after it."""

    def __init__(self) -> None:
        self.seconds = [0.0] * len(PHASES)
        self.events: list[tuple[int, float, float]] | None = None  # phase, start, end; for a timeline
        self.mark = perf_counter()

    def note(self, phase: int, now: float, waited: float = 0.0) -> None:
        """The time since the last note went to `phase`, except `waited` seconds of it."""
        self.seconds[phase] += now - self.mark - waited
        self.seconds[WAITING] += waited
        if self.events is not None and len(self.events) < MOST_EVENTS:
            # Ranks wait for each other before they exchange gradients, and after they update.
            turn = now - waited if phase == UPDATE else self.mark + waited
            first, second = (phase, WAITING) if phase == UPDATE else (WAITING, phase)
            self.events += [event for event in ((first, self.mark, turn), (second, turn, now)) if event[2] > event[1]]
        self.mark = now

    def note_pass(self, loaded: float, forwarded: float, finished: float, share: float) -> None:
        """Blocks of rows run both directions before the loss is known, so forward takes at most its `share`."""
        self.note(DATA, loaded)
        self.note(FORWARD, min(forwarded, loaded + share * (finished - loaded)))
        self.note(BACKWARD, finished)

    def take(self) -> list[float]:
        taken, self.seconds = self.seconds, [0.0] * len(PHASES)
        return taken


def combine(ranks: list[list[float]]) -> dict[str, Any]:
    """Mean seconds for each phase, and the rank that worked longest, with its time over the mean."""
    seconds = np.array(ranks)
    busy = seconds[:, [DATA, FORWARD, BACKWARD, UPDATE]].sum(1)
    slowest = {"slowest_rank": int(busy.argmax()), "slowest_over_mean": float(busy.max() / max(busy.mean(), 1e-12))}
    return dict(zip(PHASES, seconds.mean(0).tolist(), strict=True)) | slowest
