"""Split a kernel's arguments into 64-bit words, which each call has anew, and a signature, which is compiled in."""

import enum
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .cache import Code


class Number(enum.Enum):
    INTEGER = "int64"
    FLOAT = "float64"

    __hash__ = object.__hash__  # Enum's own runs Python code, at each launch


INTEGER, FLOAT = Number
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")

# A float, or an array of one number that is read each time that the kernel runs.
type Setting = float | np.ndarray


def setting(number: Setting) -> np.ndarray:
    return number if isinstance(number, np.ndarray) else np.array(number, np.float64)


@dataclass(frozen=True, eq=False)
class Fixed:
    """Compiles in a number, a type or a tuple: the kernel receives `value` itself."""

    value: Hashable

    def __hash__(self) -> int:
        return hash(self.value)

    def __eq__(self, other: object) -> bool:
        # 1, 1.0 and True are equal, as are 0.0 and -0.0, but they make different code.
        return isinstance(other, Fixed) and self.value == other.value and repr(self.value) == repr(other.value)


def pack(arguments: tuple[Any, ...], words: list[int | Code], arrays: dict[int, np.ndarray]) -> tuple[Any, ...]:
    """Append the arguments' words, note which word points to which array, and return the signature."""
    signature: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            arrays[len(words)] = argument
            words.append(argument.ctypes.data)
            signature.append(argument.dtype)
        elif isinstance(argument, (int, np.integer, np.bool)):
            words.append(int(argument))
            signature.append(INTEGER)
        elif isinstance(argument, tuple):
            signature.append(pack(argument, words, arrays))
        elif isinstance(argument, Code):
            words.append(argument.address or argument)
            signature.append(INTEGER)
        elif isinstance(argument, (float, np.floating)):
            words += _WORD.unpack(_DOUBLE.pack(argument))
            signature.append(FLOAT)
        else:
            signature.append(Fixed(argument) if isinstance(argument, np.dtype) else argument)
    return tuple.__new__(type(arguments), signature)
