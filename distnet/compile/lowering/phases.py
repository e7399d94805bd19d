"""The input gradient of a convolution with any stride and dilation, as products with no zeros inserted."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ...kernels.elementwise import assign
from ...kernels.product import product
from ...kernels.runtime.tape import empty
from ...tensor.windows import Window, padded_shape
from ..methods import Method
from .patches import inside, patches
from .products import in_precision


@dataclass
class _Phase:
    """Along one axis, every stride-th input pixel: they all met the same taps of the kernel."""

    pixels: slice
    count: int
    taps: range  # last tap first
    first_output: int  # that the first pixel reached through the last tap; may lie outside
    spacing: int  # between the outputs that one pixel reached

    @property
    def end(self) -> int:
        return self.first_output + self.count + self.spacing * (len(self.taps) - 1)


def _phases(length: int, size: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    common, phases = math.gcd(stride, dilation), []
    for first in range(min(stride, length)):
        last_tap = next((tap for tap in reversed(range(size)) if (first + before - tap * dilation) % stride == 0), -1)
        taps = range(last_tap, -1, -(stride // common))
        first_output = (first + before - last_tap * dilation) // stride
        count = len(range(first, length, stride))
        phases.append(_Phase(slice(first, None, stride), count, taps, first_output, dilation // common))
    return phases


def input_gradient(gradient: np.ndarray, weight: np.ndarray, method: Method, result: np.ndarray) -> np.ndarray:
    """For each phase, an unstrided convolution of the output's gradient with the flipped kernel."""
    window = method.window
    assert window
    geometry = zip(result.shape[1:-1], window.size, window.stride, window.dilation, method.margins, strict=True)
    axes = [_phases(*sizes, before) for *sizes, (before, _) in geometry]  # type: ignore[call-arg]
    reach = tuple(
        (max([0, *(-p.first_output for p in phases if p.taps)]), max([0, *(p.end - length for p in phases if p.taps)]))
        for phases, length in zip(axes, gradient.shape[1:-1], strict=True)
    )
    if any(map(any, reach)):
        padded = assign(empty(padded_shape(gradient.shape, reach), gradient.dtype), 0.0)
        assign(inside(padded, reach), gradient)
        gradient = padded
    source, kernel = in_precision(method, gradient, -1), in_precision(method, weight, -1).swapaxes(-1, -2)
    for phases in itertools.product(*axes):
        target = result[(slice(None), *(phase.pixels for phase in phases))]
        if not all(phase.taps for phase in phases):
            assign(target, 0.0)
            continue
        flipped = kernel[tuple(slice(phase.taps.start, None, phase.taps.step) for phase in phases)]
        reached = Window(flipped.shape[:-2], (1,) * len(phases), tuple(phase.spacing for phase in phases))
        start = tuple(phase.first_output + before for phase, (before, _) in zip(phases, reach, strict=True))
        product(patches(source, reached, target.shape[1:-1], start), flipped, target)
    return result
