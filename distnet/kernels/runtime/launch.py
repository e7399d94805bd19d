"""Turn a Python call of a kernel into a record that native code can run."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from . import cache
from .arguments import pack

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
HEADER_WORDS = 3  # of a record: the code's address, the most threads it can use, its length


class Kernel:
    """A traced `function(task, *arguments)`, where `task` is `(part, parts)` of the work.

    An array arrives as a `Pointer`, a number as a `Value`, and a tuple as a tuple. All else is compiled in.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._address = functools.cache(functools.partial(cache.address_of, function))

    def record(self, arguments: tuple[Any, ...], parts: int, arrays: list[np.ndarray]) -> bytes:
        """One call as bytes. `arrays` gains the arrays that it points into."""
        words: list[int] = []
        pointed: dict[int, np.ndarray] = {}
        address = self._address(pack(arguments, words, pointed))
        arrays += pointed.values()
        return struct.pack(f"{HEADER_WORDS + len(words)}q", address, parts, HEADER_WORDS + len(words), *words)

    def bind(self, *arguments: Any) -> Callable[[], None]:
        """A function that runs this call on the calling thread, without the interpreter lock."""
        arrays: list[np.ndarray] = []
        record = self.record(arguments, 1, arrays)
        entry = _ENTRY(struct.unpack_from("q", record)[0])
        bound = functools.partial(entry, record[8 * HEADER_WORDS :], ctypes.c_int64(0), ctypes.c_int64(1))
        vars(bound)["arrays"] = arrays
        return bound


def NumbaKernel(function: Callable[..., None]) -> Kernel:
    vars(function)["numba"] = True
    return Kernel(function)
