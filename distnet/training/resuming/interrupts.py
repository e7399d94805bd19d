"""Turn signals and the approach of a time limit into a request to stop at the next step boundary."""

import math
import os
import signal
import sys
import threading
import time
from typing import Any, Self

from ...distributed import signals
from ...distributed.launcher import is_notebook

EXIT_STATUS = 75  # EX_TEMPFAIL: try again later
_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


def is_interactive() -> bool:
    return is_notebook() or hasattr(sys, "ps1") or bool(sys.flags.interactive)


class Interrupts:
    """Entering installs the handlers, and leaving restores the earlier ones."""

    def __init__(self, time_limit: float | None, started: float) -> None:
        self.signal: int | None = None
        self._deadline = math.inf if time_limit is None else started + 0.98 * time_limit
        job_end = os.environ.get("SLURM_JOB_END_TIME", "")
        if job_end.isdigit() and (left := int(job_end) - time.time()) > 0 and not is_interactive():
            self._deadline = min(self._deadline, time.perf_counter() + left - min(30, left / 10))
        self._last_look: float | None = None
        self._longest_gap = 0.0
        self._handlers: list[signals.Handler] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = [signals.Handler(number, self._note) for number in _SIGNALS]
        return self

    def __exit__(self, kind: Any, *_details: Any) -> None:
        for handler in self._handlers:
            handler.remove()
        if kind is None and self.signal in (signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(self.signal)  # it came too late to stop the run, but was meant for the script

    def _note(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT and self.signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        self.signal = number

    def is_due(self, now: float, save_seconds: float) -> bool:
        """Asked late in each step. To go on, there must be time for another step and a save, twice over."""
        self._longest_gap = max(self._longest_gap, now - (self._last_look or now))
        self._last_look = now
        return self.signal is not None or now + 2 * (self._longest_gap + save_seconds) > self._deadline

    def exception(self) -> BaseException:
        if self.signal == signal.SIGINT and is_interactive():
            return KeyboardInterrupt()
        # Another rank's signal may have stopped the run, and this rank's own must not change the exit status.
        for handler in self._handlers:
            signals.ignore_at_exit(handler.number)
        return SystemExit(EXIT_STATUS)
