"""One line that is drawn again and again, where someone is watching."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from ...distributed.launcher import is_notebook

_LAUNCHERS = ("mpiexec", "mpirun", "orterun", "prterun")
_USUAL_COLUMNS, _NOTEBOOK_COLUMNS = 80, 100


def _launchers_error_stream() -> str | None:
    """A rank writes to a pipe even when `mpirun` shows it on a terminal."""
    with contextlib.suppress(OSError, ValueError):
        process = os.getppid()
        for _ in range(3):
            if Path(f"/proc/{process}/comm").read_text().startswith(_LAUNCHERS):
                return os.readlink(f"/proc/{process}/fd/2")
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    return None


def report_stream() -> TextIO:
    """A notebook shows standard error as a red warning."""
    return sys.stdout if is_notebook() else sys.stderr


def columns() -> int | None:
    """The width of the screen that this process's messages reach, or `None` for a file or a pipe."""
    if is_notebook():
        return _NOTEBOOK_COLUMNS
    with contextlib.suppress(OSError, ValueError):
        if (device := _launchers_error_stream()) is None:
            return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS
        if device.startswith(("/dev/pts/", "/dev/tty")):
            with open(os.open(device, os.O_WRONLY | os.O_NOCTTY), "wb") as terminal:
                return os.get_terminal_size(terminal.fileno()).columns or _USUAL_COLUMNS
    return None


class LiveLine:
    """While it is open, `print` erases it first, so that a callback's text gets a line of its own."""

    def __init__(self) -> None:
        self._stream, self._drawn, self._is_mid_line = report_stream(), 0, False
        self._replaced = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = self._standing_in = tuple(_Erasing(stream, self) for stream in self._replaced)

    def draw(self, text: str) -> None:
        if not self._is_mid_line:
            self._write(f"\r{text.ljust(self._drawn)}")
            self._drawn = len(text)

    def make_way(self, text: str) -> None:
        if self._drawn:
            self._write(f"\r{' ' * self._drawn}\r")
        self._drawn, self._is_mid_line = 0, not text.endswith("\n")

    def close(self) -> None:
        self._write("\n" * bool(self._drawn))
        self._drawn = 0
        if (sys.stdout, sys.stderr) == self._standing_in:
            sys.stdout, sys.stderr = self._replaced

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


class _Erasing:
    def __init__(self, stream: TextIO, line: LiveLine) -> None:
        self._stream, self._line = stream, line

    def write(self, text: str) -> int:
        if text:
            self._line.make_way(text)
        count = self._stream.write(text)
        self._stream.flush()  # before the line is drawn again
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
