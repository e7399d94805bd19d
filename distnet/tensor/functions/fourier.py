"""`np.fft`. A short axis is one product with a table; a long one is split into short ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .. import primitives as p
from ..array import Array
from ..complex_array import Complex
from ..operands import floating, is_complex, own, unshared
from ..stand_in import FUNCTIONS, implement

LONGEST_TABLE = 128


def _roots(rows: int, columns: int, period: int, sign: int) -> np.ndarray:
    roots = np.exp(sign * 2j * np.pi / period * (np.outer(np.arange(rows), np.arange(columns)) % period))
    for part in (roots.real, roots.imag):
        part[abs(part) < 1e-15] = 0
    return roots


def _chirp(size: int, sign: int) -> np.ndarray:
    return np.exp(sign * 1j * np.pi / size * (np.arange(size) ** 2 % (2 * size)))


def _chirp_filter(size: int, sign: int, length: int) -> np.ndarray:
    chirp = _chirp(size, -sign)
    return np.fft.fft(np.concatenate([chirp, np.zeros(length - 2 * size + 1), chirp[:0:-1]])) / length


def _synthesis(size: int) -> np.ndarray:
    """What each of half the frequencies adds to a real signal."""
    frequencies = np.arange(size // 2 + 1)[:, None]
    return np.where(2 * frequencies % size, 2, 1) * _roots(len(frequencies), size, size, 1)


def _part(name: str, dtype: np.dtype, function: Callable[..., np.ndarray], *arguments: int) -> np.ndarray:
    return getattr(function(*arguments), name).astype(dtype)


def _table(like: Any, function: Callable[..., np.ndarray], *arguments: int) -> Any:
    return Complex(*(Array(p.table(_part, name, like.real.dtype, function, *arguments)) for name in ("real", "imag")))


def _fitted(x: Any, size: int) -> Any:
    missing = size - x.shape[-1]
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing > 0 else x[..., :size]


def _transform(x: Any, sign: int, count: int | None = None) -> Any:
    """The first `count` frequencies of the last axis, unscaled."""
    *leading, size = x.shape
    if size <= LONGEST_TABLE:
        return x @ _table(x, _roots, size, count or size, size, sign)
    first = next(factor for factor in range(math.isqrt(size), 0, -1) if not size % factor)
    if first == 1:  # Bluestein's algorithm: a convolution with a chirp
        length, chirp = 1 << (2 * size - 2).bit_length(), _table(x, _chirp, size, sign)
        spectrum = _transform(_fitted(x * chirp, length), -1) * _table(x, _chirp_filter, size, sign, length)
        return (_transform(spectrum, 1)[..., :size] * chirp)[..., :count]
    second = size // first  # Cooley and Tukey's
    turned = _transform(x.reshape(*leading, first, second).mT, sign) * _table(x, _roots, second, first, size, sign)
    return _transform(turned.mT, sign).mT.reshape(x.shape)[..., :count]


def _of_real(x: Any, size: int) -> Any:
    if is_complex(x):
        raise TypeError("this transform takes real numbers; use np.fft.fft for complex ones")
    return _transform(_fitted(x, size), -1, size // 2 + 1)


def _to_real(x: Any, size: int) -> Any:
    x = _fitted(x, size // 2 + 1)
    if size > LONGEST_TABLE:
        return _transform(np.concatenate([x, np.conjugate(x[..., (size - 1) // 2 : 0 : -1])], -1), 1).real
    table = _table(x, _synthesis, size)
    return x.real @ table.real - x.imag @ table.imag


def _on_one_axis(transform: Callable[[Any, int], Any], is_inverse: bool, takes_half: bool = False) -> Any:
    def function(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
        x = np.moveaxis(floating(a), axis, -1)
        size = int(n) if n is not None else 2 * (x.shape[-1] - 1) if takes_half else x.shape[-1]
        if size < 1:
            raise ValueError(f"Invalid number of FFT data points ({size}) specified.")
        if norm not in (None, "backward", "ortho", "forward"):
            raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
        power = 0.5 if norm == "ortho" else (norm == "forward") != is_inverse
        result = transform(x, size)
        return unshared(np.moveaxis(result * own(size**-power) if power else result, -1, axis))

    return function


fft = _on_one_axis(lambda x, size: _transform(_fitted(x, size), -1), is_inverse=False)
ifft = _on_one_axis(lambda x, size: _transform(_fitted(x, size), 1), is_inverse=True)
rfft = _on_one_axis(_of_real, is_inverse=False)
irfft = _on_one_axis(_to_real, is_inverse=True, takes_half=True)
hfft = _on_one_axis(lambda x, size: _to_real(np.conjugate(x), size), is_inverse=False, takes_half=True)
ihfft = _on_one_axis(lambda x, size: np.conjugate(_of_real(x, size)), is_inverse=True)


def _on_axes(on_last: Any, on_others: Any, default: Any) -> Callable[..., Any]:
    def function(a: Any, s: Any = None, axes: Any = default, norm: str | None = None) -> Any:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        if s is not None and len(s) != len(axes):
            raise ValueError("Shape and axes have different lengths.")
        sizes = (
            [None] * len(axes) if s is None else [a.shape[x] if n == -1 else n for n, x in zip(s, axes, strict=True)]
        )
        steps = list(zip([on_others] * (len(axes) - 1) + [on_last], sizes, axes, strict=False))
        for transform, size, axis in steps if on_last is irfft else reversed(steps):
            a = transform(a, size, axis, norm)
        return a

    return function


def _shift(sign: int, x: Any, axes: Any = None) -> Any:
    axes = [normalize_axis_index(axis, x.ndim) for axis in (range(x.ndim) if axes is None else np.atleast_1d(axes))]
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


implement({np.fft.hfft: hfft, np.fft.ihfft: ihfft})
implement({np.fft.fftshift: functools.partial(_shift, 1), np.fft.ifftshift: functools.partial(_shift, -1)})
for _name, _pair in {"fft": (fft, fft), "ifft": (ifft, ifft), "rfft": (rfft, fft), "irfft": (irfft, ifft)}.items():
    FUNCTIONS[getattr(np.fft, _name)] = _pair[0]
    FUNCTIONS[getattr(np.fft, f"{_name}2")] = _on_axes(*_pair, (-2, -1))
    FUNCTIONS[getattr(np.fft, f"{_name}n")] = _on_axes(*_pair, None)
