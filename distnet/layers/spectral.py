"""The layer of a Fourier neural operator. It keeps few frequencies, so its transforms are matrix products."""

import math
from typing import Any

import numpy as np

from ..core.arguments import whole_number, whole_numbers
from ..core.layer import Layer, Shapes
from ..core.tracing import running
from ..tensor import primitives as p
from ..tensor.array import Array


def _transform(points: int, modes: int, is_last: bool, is_inverse: bool, dtype: np.dtype) -> np.ndarray:
    """The truncated Fourier transform of one axis, as a real matrix from (point, part) to (part, frequency).

    The parts are the real and the imaginary. The last axis is the first to be transformed, so its points are real.
    """
    frequencies = np.arange(modes) if is_last else np.r_[:modes, -modes:0]
    phases = np.exp(-2j * np.pi * (np.outer(frequencies, np.arange(points)) % points) / points)
    if is_inverse:  # on the last axis, a frequency also stands for its negative
        phases *= np.where(is_last & (2 * frequencies % points != 0), 2, 1)[:, None] / points
    columns = phases if is_last else np.stack([phases, 1j * phases], -1).reshape(len(phases), -1)
    matrix = np.concatenate([columns.real, columns.imag]).astype(dtype)
    return matrix.T if is_inverse else matrix


class SpectralConv(Layer):
    """From `(batch, *grid, in_channels)` to `(batch, *grid, out_channels)`: transform, mix each frequency, and return.

    `modes` has an entry for each of 1 to 3 axes. The last keeps the frequencies 0 to m - 1, and the others those and
    then -m to -1. `weight` is `(*frequencies, in_channels, 2, out_channels)`, with real and imaginary parts.
    The same weights serve any grid that holds these frequencies.
    """

    def __init__(self, in_channels: int, out_channels: int, modes: Any) -> None:
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.modes = whole_numbers("modes", modes, len(modes) if isinstance(modes, tuple | list) else 1)
        if not 1 <= len(self.modes) <= 3:
            raise ValueError(f"modes must have one entry for each of 1 to 3 axes, not {modes!r}")

    def parameter_shapes(self) -> Shapes:
        frequencies = *(2 * count for count in self.modes[:-1]), self.modes[-1]
        return {"weight": (*frequencies, self.in_channels, 2, self.out_channels)}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        """Those of Li et al. (2021)."""
        shape = self.parameter_shapes()["weight"]
        return {"weight": random.random(shape, np.float32) / (self.in_channels * self.out_channels)}

    def _check_shape(self, x: Any) -> None:
        if x.ndim != len(self.modes) + 2 or x.shape[-1] != self.in_channels:
            axes = ", ".join(["length"] if len(self.modes) == 1 else ["depth", "height", "width"][-len(self.modes) :])
            raise running().shape_error(f"shape (batch, {axes}, {self.in_channels}), an axis for each of its modes", x)
        smallest = *(2 * count for count in self.modes[:-1]), max(1, 2 * self.modes[-1] - 2)
        if any(points < least for points, least in zip(x.shape[1:-1], smallest, strict=True)):
            raise running().shape_error(f"a grid of at least {smallest}, since a coarser one holds fewer modes", x)

    def _along(self, axis: int, x: Any, shape: tuple[int, ...], is_inverse: bool) -> Any:
        """The axes before it stay a stack, and those after it columns, so nothing is transposed."""
        leading, is_last = shape[: axis + 1], axis == len(self.modes) - 1
        matrix = p.table(_transform, shape[axis + 1], self.modes[axis], is_last, is_inverse, x.dtype)
        channels = self.out_channels if is_inverse else self.in_channels
        columns = math.prod(self.parameter_shapes()["weight"][axis + 1 : -3]) * channels
        stack = x.reshape(*leading, matrix.shape[1], columns)
        return Array(p.matmul(p.broadcast(matrix, (*leading, *matrix.shape)), stack.node))

    def _mixed(self, spectrum: Any) -> Any:
        """One product for each frequency gives both parts of the input times both of the weights."""
        rows, weight = len(spectrum), self.parameters["weight"].reshape(-1, self.in_channels, 2 * self.out_channels)
        by_frequency = spectrum.reshape(2 * rows, len(weight), self.in_channels).swapaxes(0, 1)
        terms = (by_frequency @ weight).reshape(len(weight), rows, 4, self.out_channels).transpose(2, 1, 0, 3)
        return np.stack([terms[0] - terms[3], terms[1] + terms[2]], 1)

    def compute(self, x: Any) -> Any:
        shape, axes = x.shape, range(len(self.modes))
        for axis in reversed(axes):
            x = self._along(axis, x, shape, is_inverse=False)
        x = self._mixed(x)
        for axis in axes:
            x = self._along(axis, x, shape, is_inverse=True)
        return x
