"""What a host program sees of a library: its name, its procedures and their statuses."""

import math
import re
from typing import NamedTuple

import numpy as np

from ...tensor.graph import Node, Shape

# The statuses after these are those of the model's own checks.
STATUSES = (
    "no error",
    "the number of rows is negative",
    "the library has no code for this processor",
)
NEGATIVE_ROWS, WRONG_PROCESSOR = 1, 2
_LONGEST_NAME = 40  # Fortran allows 63 characters, and the names of procedures and constants add theirs


class Argument(NamedTuple):
    name: str
    shape: Shape  # of one row
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Procedure(NamedTuple):
    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.inputs + self.outputs


class Plan(NamedTuple):
    procedure: Procedure
    blocks: dict[int, list[Node]]  # by their rows, the largest first


def checked_name(name: str) -> str:
    """The only text of the user's that reaches the library's source files and symbols."""
    if not re.fullmatch(rf"[A-Za-z][A-Za-z0-9_]{{0,{_LONGEST_NAME - 1}}}", name):
        raise ValueError(
            f"the folder's name, {name!r}, names the library, so it must be an identifier in C and in Fortran: "
            f"a letter, then letters, digits or underscores, at most {_LONGEST_NAME} in all and all ASCII"
        )
    if re.fullmatch(r"iso_c_binding|c_(float|double|bool|int|int32_t|int64_t)", name.lower()):
        raise ValueError(f"the folder's name, {name!r}, names the library, but Fortran has taken it; choose another")
    return name
