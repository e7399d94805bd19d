"""Rank 0's report on a run: a bar in a terminal or a notebook, and plain lines in a job log."""

import contextlib
import math
import os
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

from tqdm import tqdm

from .history import History
from .profile import PHASES

_LAUNCHERS = ("mpiexec", "mpirun", "orterun", "prterun")
_BAR_SECONDS, _LINE_SECONDS, _EPOCH_LINE_SECONDS, _EPOCHS_ALWAYS_SHOWN = 0.1, 60, 5, 100


def _launcher_has_terminal() -> bool:
    """A rank writes to a pipe even when `mpirun` shows it on a terminal."""
    with contextlib.suppress(OSError, ValueError):
        process = os.getppid()
        for _ in range(3):
            if Path(f"/proc/{process}/comm").read_text().startswith(_LAUNCHERS):
                return os.readlink(f"/proc/{process}/fd/2").startswith(("/dev/pts/", "/dev/tty"))
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    return False


def _figures(metrics: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, float) and name != "learning_rate"
    )


class Progress:
    """`steps` is how many remain, if that is known."""

    def __init__(self, is_shown: bool, steps: int | None, batch_size: int, last_epoch: int | None) -> None:
        self._is_shown, self._steps, self._batch_size = is_shown, steps, batch_size
        self._of_epochs = f"/{last_epoch}" if last_epoch else ""
        self._started = self._printed_at = perf_counter()
        self._bar: Any = None
        self._validation, self._unprinted, self._lines = "", "", 0
        if is_shown and ("ipykernel" in sys.modules or sys.stderr.isatty() or _launcher_has_terminal()):
            shape = (
                "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}" if steps else "{desc} {elapsed}{postfix}"
            )
            self._bar = tqdm(
                total=steps, bar_format=shape, mininterval=0, miniters=0, ncols=None if sys.stderr.isatty() else 100
            )
        self.next_update = (
            self._started if self._bar is not None else self._started + _LINE_SECONDS if is_shown else math.inf
        )

    def _pace(self, steps: int, rows: int) -> str:
        seconds = max(1e-9, perf_counter() - self._started)
        left = (
            self._steps and self._bar is None and tqdm.format_interval(seconds / max(1, steps) * (self._steps - steps))
        )
        return f"{rows / seconds:,.0f} samples/s" + (f", {left} left" if left else "")

    def update(self, epoch: int, steps: int, rows: int, loss: float) -> None:
        """`steps` and `rows` count from this call of `fit`."""
        if self._bar is None:
            self.say(f"epoch {epoch}{self._of_epochs}, under way: loss {loss:.4g}, {self._pace(steps, rows)}")
            return
        self._bar.set_description_str(f"epoch {epoch}{self._of_epochs}", refresh=False)
        self._bar.set_postfix_str(f"loss {loss:.4g}, {self._pace(steps, rows)}{self._validation}", refresh=False)
        self._bar.update(steps - self._bar.n)
        self.next_update = perf_counter() + _BAR_SECONDS

    def reviewed(self, epoch: int, steps: int, rows: int, metrics: dict[str, Any]) -> None:
        if not self._is_shown:
            return
        if self._bar is not None:
            shown = next((name for name in ("val_accuracy", "val_loss") if name in metrics), None)
            self._validation = f", {shown} {metrics[shown]:.4g}" if shown else ""
            self._last = epoch, steps, rows, metrics["loss"]
            self.next_update = min(self.next_update, perf_counter() + _BAR_SECONDS)
            return
        self._unprinted = f"epoch {epoch}{self._of_epochs}: {_figures(metrics)}, {self._pace(steps, rows)}"
        self._lines += 1
        if self._lines <= _EPOCHS_ALWAYS_SHOWN or perf_counter() - self._printed_at > _EPOCH_LINE_SECONDS:
            self.say(self._unprinted)

    def say(self, line: str) -> None:
        if self._is_shown:
            tqdm.write(line, sys.stderr) if self._bar is not None else print(line, file=sys.stderr, flush=True)
            self._printed_at, self._unprinted = perf_counter(), ""
            self.next_update = self._printed_at + (_LINE_SECONDS if self._bar is None else 0)

    def close(self) -> None:
        if self._bar is not None:
            if last := getattr(self, "_last", None):
                self.update(*last)
            self._bar.close()
            self._bar = None
        if self._unprinted:
            self.say(self._unprinted)

    def summarize(self, history: History, ranks: int, strategy: str) -> None:
        self.close()
        seconds = {phase: sum(history.profile.get(phase, ())) for phase in PHASES}
        if total := sum(seconds.values()):
            shares = ", ".join(f"{phase} {value / total:.0%}" for phase, value in seconds.items())
            slowest, ratio = history.profile["slowest_rank"][-1], history.profile["slowest_over_mean"][-1]
            where = f" on {ranks} ranks ({strategy}); slowest rank {slowest}, {ratio - 1:.0%} above the mean" * (
                ranks > 1
            )
            self.say(f"time: {shares} of {total:.3g} s{where}")
