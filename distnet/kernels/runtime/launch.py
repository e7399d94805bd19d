"""Turn a Python call of a kernel into a record that native code can run."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from . import cache

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
HEADER_WORDS = 3  # of a record: the code's address, the most threads it can use, its length


def _pack(arguments: tuple[Any, ...], words: list[bytes], arrays: list[np.ndarray]) -> tuple[Any, ...]:
    """Append the arguments' words and arrays, and return their types."""
    signature: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            arrays.append(argument)
            words.append(struct.pack("q", argument.ctypes.data))
            signature.append(argument.dtype)
        elif isinstance(argument, int | np.integer):
            words.append(struct.pack("q", argument))
            signature.append("int")
        elif isinstance(argument, float | np.floating):
            words.append(struct.pack("d", argument))
            signature.append("float")
        elif isinstance(argument, tuple):
            signature.append(_pack(argument, words, arrays))
        else:
            signature.append(argument)
    return tuple(signature)


class Kernel:
    """A Numba function `loop(task, *arguments)`, where `task` is `(part, parts)` of the work.

    It receives an array as a bare pointer. `None` and traced functions are compiled in.
    """

    def __init__(self, loop: Callable[..., None]) -> None:
        self._address = functools.cache(functools.partial(cache.address_of, loop))

    def record(self, arguments: tuple[Any, ...], parts: int, arrays: list[np.ndarray]) -> bytes:
        """One call as bytes. `arrays` gains the arrays that it points into."""
        words: list[bytes] = []
        address = self._address(_pack(arguments, words, arrays))
        return struct.pack("qqq", address, parts, HEADER_WORDS + len(words)) + b"".join(words)

    def bind(self, *arguments: Any) -> Callable[[], None]:
        """A function that runs this call on the calling thread, without the interpreter lock."""
        words: list[bytes] = []
        arrays: list[np.ndarray] = []
        entry = _ENTRY(self._address(_pack(arguments, words, arrays)))
        bound = functools.partial(entry, b"".join(words), ctypes.c_int64(0), ctypes.c_int64(1))
        vars(bound)["arrays"] = arrays
        return bound
