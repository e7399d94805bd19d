"""The stand-in for an array of complex numbers: two real ones, so the compiler never meets the type."""

from typing import Any

import numpy as np

from .array import Array
from .stand_in import StandIn


def _part(place: int) -> Any:
    return property(lambda self: self._parts[place], lambda self, value: self._parts[place].__setitem__(..., value))


class Complex(StandIn):
    """Both parts have one shape and type. A view is a view of each."""

    __slots__ = ("_parts",)

    def __init__(self, real: Array, imag: Array) -> None:
        self._parts = real, imag

    real, imag = _part(0), _part(1)
    shape = property(lambda self: self.real.shape)
    dtype = property(lambda self: np.result_type(self.real.dtype, np.complex64))
    is_scalar = property(lambda self: self.real.is_scalar)

    def concrete(self, reason: str) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        values.real, values.imag = self.real.concrete(reason), self.imag.concrete(reason)
        return values

    def shown_values(self) -> np.ndarray | None:
        real, imag = self.real.shown_values(), self.imag.shown_values()
        return None if real is None else np.asarray(real + 1j * imag)
