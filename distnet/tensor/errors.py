"""Refusals that point at the user's own line."""

import linecache
import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

import numpy as np

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__))
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}, line {self.number}" + (f": {text}" if text else "")


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or f"{os.sep}scipy{os.sep}" in file or file.startswith("<frozen")


def is_users(file: str) -> bool:
    """Nor any other installed package's, nor Python's."""
    return not is_library(file) and not file.startswith(_INSTALLED)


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

    is_unreached = False  # an ordinary array stood where a traced one was needed, which `adapting` may put right


def refusal(reason: str, line: Line | None = None, is_unreached: bool = False) -> TraceError:
    line = line or users_line()
    error = TraceError(f"{reason}\n  at {line}" if line else reason)
    error.is_unreached = is_unreached
    return error
