"""Build and call what `export_library` writes."""

import ctypes
import subprocess

import numpy as np

import distnet as dn
from distnet.kernels.runtime import processor

# One variant compiles in a third of the time of three.
OWN_PROCESSOR = {"AVX-512": "avx512", "AVX2": "avx2"}.get(processor.INSTRUCTIONS, "sse2") if processor.IS_X86 else None
_GUARD = 7


def command(folder, *words, check=True, **settings):
    result = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True, timeout=200, **settings)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class Library:
    def __init__(self, model, folder, input_shape, processor=OWN_PROCESSOR, **settings):
        dn.export_library(model, folder, input_shape, processor=processor, **settings)
        self.name = folder.name
        command(folder, "gcc", "-shared", "-Wl,-z,defs,-z,text", f"{self.name}.o", "-o", "library.so", "-lm")
        self._loaded = ctypes.CDLL(folder / "library.so")

    def text(self, function, *arguments):
        function = self._loaded[f"{self.name}_{function}"]
        function.restype = ctypes.c_char_p
        return function(*arguments).decode()

    def status(self, procedure, arrays, rows):
        return self._loaded[f"{self.name}_{procedure}"](*(x.ctypes for x in arrays), ctypes.c_int64(rows))

    def results(self, procedure, inputs, like):
        """Each output lies between rows that must stay as they are, and so must the inputs."""
        given = [np.array(x, order="C") for x in inputs]
        guarded = [np.full((len(y) + 2, *y.shape[1:]), _GUARD, y.dtype) for y in like]
        assert self.status(procedure, [*given, *(y[1:] for y in guarded)], len(given[0])) == 0
        assert all((y[[0, -1]] == y.dtype.type(_GUARD)).all() for y in guarded)
        assert all(np.array_equal(*pair, equal_nan=True) for pair in zip(given, inputs, strict=True))
        return [y[1:-1] for y in guarded]
