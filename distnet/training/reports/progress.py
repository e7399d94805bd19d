"""Rank 0's report on a run: a bar in a terminal or a notebook, and plain lines in a job log."""

import math
from collections import deque
from time import perf_counter
from typing import Any

from . import terminal
from .history import History
from .profile import PHASES

_BAR_SECONDS, _LINE_SECONDS, _EPOCH_LINE_SECONDS, _EPOCHS_ALWAYS_SHOWN = 0.1, 60, 5, 100
_PACE_SECONDS, _NARROWEST_BAR, _WIDEST_BAR = 10, 8, 30


def _figures(metrics: dict[str, Any]) -> str:
    shown = {name: value for name, value in metrics.items() if isinstance(value, float) and name != "learning_rate"}
    return ", ".join(f"{name} {value:.4g}" for name, value in shown.items())


def _count(number: float) -> str:
    """With three digits, as in 1.25M."""
    for prefix in ("", "k", "M", "G"):
        if number < 999.5 or prefix == "G":
            break
        number /= 1000
    return f"{number:#.3g}".rstrip(".") + prefix


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:" * bool(hours) + f"{minutes:02}:{seconds:02}"


def _bar(share: float, width: int, is_plain: bool) -> str:
    blocks = " #" if is_plain else " ▏▎▍▌▋▊▉█"
    full, part = divmod(int(share * width * (len(blocks) - 1)), len(blocks) - 1)
    return f" |{blocks[-1] * full + blocks[part]:{width}.{width}}|"


class _Pace:
    """Over the last seconds, and from the end of the first step, which may have compiled kernels."""

    def __init__(self) -> None:
        self._marks = deque([(perf_counter(), 0, 0)])

    def note(self, steps: int, rows: int) -> None:
        marks, now = self._marks, perf_counter()
        if len(marks) > 2 and marks[-1][0] - marks[-2][0] < _BAR_SECONDS:
            marks.pop()
        marks.append((now, steps, rows))
        while len(marks) > 2 and marks[1][1] < steps and (marks[0][1] == 0 or now - marks[1][0] > _PACE_SECONDS):
            marks.popleft()

    def per_second(self) -> tuple[float, float]:
        """Steps and rows."""
        seconds, steps, rows = (last - first for first, last in zip(self._marks[0], self._marks[-1], strict=True))
        return steps / max(seconds, 1e-9), rows / max(seconds, 1e-9)


class Progress:
    """`steps` is how many remain, if that is known. The loop calls `update` once `next_update` has passed."""

    def __init__(self, is_shown: bool, steps: int | None, last_epoch: int | None) -> None:
        self._is_shown, self._steps = is_shown, steps
        self._of_epochs = f"/{last_epoch}" if last_epoch else ""
        self._columns = terminal.columns() if is_shown else None
        self._stream, self._pace = terminal.report_stream(), _Pace()
        self._line = terminal.LiveLine() if self._columns else None
        self._printed_at, self._lines = perf_counter(), 0
        self._validation, self._unprinted = "", ""
        self._latest: tuple[int, int, float] | None = None  # epoch, steps and loss
        self.next_update = -math.inf if is_shown else math.inf

    def _speed(self, steps: int) -> str:
        step_rate, row_rate = self._pace.per_second()
        speed = f"{_count(row_rate)} samples/s"
        if not (self._steps and step_rate and steps < self._steps):
            return speed
        return f"{speed}, {_duration((self._steps - steps) / step_rate)} left"

    def _draw(self, epoch: int, steps: int, loss: float) -> None:
        assert self._line and self._columns
        width, start = self._columns - 1, f"epoch {epoch}{self._of_epochs}"
        end = f"loss {loss:.3g}, {self._speed(steps)}"
        if len(start + end + self._validation) + _NARROWEST_BAR < width:
            end += self._validation
        bar, room = ":", min(_WIDEST_BAR, width - len(start + end) - 4)
        if self._steps and room > 0:
            is_plain = "utf" not in (getattr(self._stream, "encoding", None) or "").lower()
            bar = _bar(steps / self._steps, room, is_plain)
        self._line.draw(f"{start}{bar} {end}"[:width])

    def update(self, epoch: int, steps: int, rows: int, loss: float) -> None:
        """`steps` and `rows` count from this call of `fit`."""
        self._pace.note(steps, rows)
        if self._line:
            self._latest = epoch, steps, loss
            self._draw(*self._latest)
        elif self.next_update > -math.inf:
            self.say(f"epoch {epoch}{self._of_epochs}, under way: loss {loss:.4g}, {self._speed(steps)}")
        self.next_update = perf_counter() + (_BAR_SECONDS if self._line else _LINE_SECONDS)

    def reviewed(self, epoch: int, steps: int, rows: int, metrics: dict[str, Any]) -> None:
        if not self._is_shown:
            return
        self._pace.note(steps, rows)
        self._lines, self._latest = self._lines + 1, (epoch, steps, metrics["loss"])
        if self._line:
            shown = next((name for name in ("val_accuracy", "val_loss") if name in metrics), None)
            self._validation = f", {shown} {metrics[shown]:.3g}" if shown else ""
            self._unprinted = _figures(metrics) if shown else ""
            return
        self._unprinted = f"epoch {epoch}{self._of_epochs}: {_figures(metrics)}, {self._speed(steps)}"
        if self._lines <= _EPOCHS_ALWAYS_SHOWN or perf_counter() - self._printed_at > _EPOCH_LINE_SECONDS:
            self.say(self._unprinted)

    def say(self, line: str) -> None:
        if not self._is_shown:
            return
        if self._line:
            self._line.make_way("\n")
        print(line, file=self._stream, flush=True)
        self._printed_at, self._unprinted = perf_counter(), ""
        if not self._line and self.next_update > -math.inf:
            self.next_update = self._printed_at + _LINE_SECONDS

    def close(self) -> None:
        if self._line:
            if self._latest:
                self._draw(*self._latest)
            self._line.close()
            self._line = None
        if self._unprinted:
            self.say(self._unprinted)

    def summarize(self, history: History, ranks: int, strategy: str) -> None:
        self.close()
        seconds = {phase: sum(history.profile.get(phase, ())) for phase in PHASES}
        if total := sum(seconds.values()):
            shares = {phase: round(100 * value / total) for phase, value in seconds.items()}
            self.say(f"time: {total:.3g} s; {', '.join(f'{k} {share}%' for k, share in shares.items() if share)}")
        if total and ranks > 1:
            slowest, ratio = history.profile["slowest_rank"][-1], history.profile["slowest_over_mean"][-1]
            self.say(f"{ranks} ranks ({strategy}); slowest rank {slowest}, {ratio - 1:.0%} above the mean")
