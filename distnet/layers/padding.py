"""The `padding` of convolutions and pools, and padding as a layer."""

from typing import Any

import numpy as np

from ..core.arguments import choice, whole_numbers
from ..core.layer import Layer
from ..core.tracing import running
from ..tensor.graph import Shape
from ..tensor.windows import Margins, Window

type Modes = str | tuple[str, ...]
_NUMPY_MODES: dict[str, Any] = {"zeros": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def checked_padding(padding: Any, axes: int, names: tuple[str, ...] = ("valid", "same")) -> str | Shape:
    if isinstance(padding, str):
        return choice("padding", padding, names)
    return whole_numbers("padding", padding, axes, least=0)


def checked_modes(name: str, modes: Any, axes: int) -> Modes:
    if not isinstance(modes, tuple | list):
        return choice(name, modes, _NUMPY_MODES)
    if len(modes) != axes:
        raise ValueError(f"{name} must be one name or {axes} of them, not {modes!r}")
    return tuple(choice(name, mode, _NUMPY_MODES) for mode in modes)


def margins_around(space: Shape, window: Window, padding: str | Shape) -> Margins:
    """Before and after each axis. "same" gives ceil(length / stride) places, and puts an odd pixel after."""
    if padding == "same":
        axes = zip(space, window.span, window.stride, strict=True)
        totals = (max(0, (-(-length // stride) - 1) * stride + span - length) for length, span, stride in axes)
        return tuple((total // 2, total - total // 2) for total in totals)
    if padding == "causal":
        return tuple((span - 1, 0) for span in window.span)
    return tuple((margin, margin) for margin in ((0,) * len(space) if isinstance(padding, str) else padding))


def margins_for(x: Any, window: Window, padding: str | Shape) -> Margins:
    space = x.shape[1:-1]
    margins = margins_around(space, window, padding)
    if any(length + sum(pair) < span for length, pair, span in zip(space, margins, window.span, strict=True)):
        raise running().shape_error(f"inputs of at least {window.span} with their padding", x)
    return margins


def padded(x: Any, margins: Margins, modes: Modes) -> Any:
    by_axis = (modes,) * len(margins) if isinstance(modes, str) else modes
    for mode in dict.fromkeys(by_axis):
        widths = (margin if own == mode else (0, 0) for margin, own in zip(margins, by_axis, strict=True))
        x = np.pad(x, [(0, 0), *widths, (0, 0)], _NUMPY_MODES[mode])
    return x


class Pad(Layer):
    """Widen the middle axes of `(batch, *space, channels)`. `margins` has a number or `(before, after)` for each.

    `mode` is "zeros", "circular", "reflect" or "replicate", or one of these for each axis.
    """

    def __init__(self, margins: Any, mode: Any = "zeros") -> None:
        if not isinstance(margins, tuple | list) or not margins:
            raise TypeError(f"margins must have an entry for each axis, as in (2, (0, 8)), not {margins!r}")
        self.margins = tuple(whole_numbers("each margin", margin, 2, least=0) for margin in margins)
        self.mode = checked_modes("mode", mode, len(margins))

    def compute(self, x: Any) -> Any:
        if x.ndim != len(self.margins) + 2:
            raise running().shape_error(f"{len(self.margins)} axes between the batch and the channels", x)
        return padded(x, tuple((before, after) for before, after in self.margins), self.mode)
