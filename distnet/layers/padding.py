"""The `padding` of convolutions and pools."""

from typing import Any

from ..core.arguments import choice, whole_numbers
from ..core.tracing import running
from ..tensor.graph import Shape
from ..tensor.windows import Margins, Window


def checked_padding(padding: Any, axes: int) -> str | Shape:
    if isinstance(padding, str):
        return choice("padding", padding, ("valid", "same"))
    return whole_numbers("padding", padding, axes, least=0)


def margins_for(x: Any, window: Window, padding: str | Shape) -> Margins:
    """Before and after each axis. "same" gives ceil(length / stride) places, and puts an odd pixel after."""
    space = x.shape[1:-1]
    if padding == "same":
        axes = zip(space, window.span, window.stride, strict=True)
        totals = (max(0, (-(-length // stride) - 1) * stride + span - length) for length, span, stride in axes)
        margins = tuple((total // 2, total - total // 2) for total in totals)
    else:
        margins = tuple((margin, margin) for margin in ((0,) * len(space) if isinstance(padding, str) else padding))
    if any(length + sum(pair) < span for length, pair, span in zip(space, margins, window.span, strict=True)):
        raise running().shape_error(f"inputs of at least {window.span} with their padding", x)
    return margins
