"""Turn a Python call of a kernel into a record that native code can run."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from . import cache
from .arguments import pack
from .cache import Code

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
# A record begins with the code's address, the most threads that it can use, and the distance to the next record.
ADDRESS, PARTS, NEXT, HEADER_WORDS = range(4)


def linked(words: list[int | Code]) -> bytes:
    """Records as native code reads them. This is the moment at which their kernels are compiled."""
    cache.load(word for word in words if isinstance(word, Code))
    return struct.pack(f"{len(words)}q", *[word.address if isinstance(word, Code) else word for word in words])


class Kernel:
    """A traced `function(task, *arguments)`, where `task` is `(part, parts)` of the work.

    An array arrives as a `Pointer`, a number as a `Value`, a tuple as a tuple, and another kernel's `code` as
    an address to `invoke`. All else is compiled in.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._codes: dict[tuple[Any, ...], Code] = {}

    def code(self, *signature: Any) -> Code:
        """The variant for these arguments: a dtype stands for an array, and `INTEGER` or `FLOAT` for a number."""
        return self._codes.get(signature) or self._codes.setdefault(signature, Code(self._function, signature))

    def record(self, arguments: tuple[Any, ...], parts: int) -> tuple[list[int | Code], dict[int, np.ndarray]]:
        """One call's words, and the arrays that some of them point to, by the word's place."""
        words: list[int | Code] = [0] * HEADER_WORDS
        arrays: dict[int, np.ndarray] = {}
        code = self.code(*pack(arguments, words, arrays))
        words[:HEADER_WORDS] = code.address or code, parts, len(words)
        return words, arrays

    def bind(self, *arguments: Any) -> Callable[[], None]:
        """A function that runs this call on the calling thread, without the interpreter lock."""
        words, arrays = self.record(arguments, 1)
        bound = on_this_thread(linked(words))
        vars(bound)["arrays"] = arrays
        return bound


def on_this_thread(record: bytes) -> Callable[[], None]:
    entry = _ENTRY(struct.unpack_from("q", record)[ADDRESS])
    return functools.partial(entry, record[8 * HEADER_WORDS :], ctypes.c_int64(0), ctypes.c_int64(1))
