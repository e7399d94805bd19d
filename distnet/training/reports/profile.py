"""Where each rank's time goes."""

from time import perf_counter
from typing import Any

import numpy as np

PHASES = ("data", "forward", "backward", "waiting", "communication", "update", "validation")
DATA, FORWARD, BACKWARD, WAITING, COMMUNICATION, UPDATE, VALIDATION = range(len(PHASES))
MOST_EVENTS = 20_000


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

    def note_pass(self, loaded: float, forwarded: float, finished: float) -> None:
        self.note(DATA, loaded)
        self.note(FORWARD, forwarded)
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
