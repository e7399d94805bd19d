"""Refusals that point at the user's own line."""

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import numpy as np

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__))


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}, line {self.number}" + (f": {text}" if text else "")


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or f"{os.sep}scipy{os.sep}" in file or file.startswith("<frozen")


def users_line(outermost: FrameType | None = None) -> Line | None:
    """The innermost line of the user's that is running, below the frame `outermost`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not outermost:
        if not is_library(frame.f_code.co_filename):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


class TraceError(TypeError):
    """NumPy code does something that distnet cannot differentiate or compile."""


def refusal(reason: str, line: Line | None = None) -> TraceError:
    line = line or users_line()
    return TraceError(f"{reason}\n  at {line}" if line else reason)
