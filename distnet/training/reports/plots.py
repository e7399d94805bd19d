"""A history as a picture. Importing this module imports Matplotlib."""

import os
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...formats.container import write_atomically
from .profile import PHASES

_PANEL_INCHES, _MOST_MARKERS, _RANGE_FOR_LOG_SCALE = (4.4, 3.1), 40, 30


class _Figure(Figure):
    def _ipython_display_(self) -> None:
        """A notebook would show it twice: as the cell's result, and as an open figure."""
        from IPython.display import Image, display
        from matplotlib import pyplot

        pyplot.close(self)
        display(Image(self.rendered("png")))

    def rendered(self, kind: str) -> bytes:
        self.savefig(buffer := BytesIO(), format=kind)
        return buffer.getvalue()


def plot_history(
    rows: list[dict[str, Any]], epochs: range, profile: dict[str, list[Any]], path: str | os.PathLike[str] | None
) -> Figure:
    if not rows:
        raise ValueError("the history is empty, since no epoch was trained")
    numbers = {name: None for row in rows for name, value in row.items() if isinstance(value, int | float)}
    panels: dict[str, list[str]] = {"loss": []}
    for name in (name for name in numbers if name not in ("epoch", "step", "learning_rate")):
        in_training = name.removeprefix("val_")
        panels.setdefault(in_training if in_training in numbers else name, []).append(name)
    panels["learning_rate"] = ["learning_rate"]

    columns = 2 if len(panels) == 3 else 3
    lines = -(-(len(panels) + 1) // columns)
    settings: Any = {"figsize": (columns * _PANEL_INCHES[0], lines * _PANEL_INCHES[1]), "layout": "constrained"}
    if path is None:
        from matplotlib import pyplot  # so that pyplot.show() finds it; a file needs no window

        figure: Any = pyplot.figure(FigureClass=_Figure, **settings)
    else:
        figure = _Figure(**settings)
    for place, (title, names) in enumerate(panels.items(), 1):
        _draw_curves(figure.add_subplot(lines, columns, place), title, names, rows)
    _draw_time(figure.add_subplot(lines, columns, len(panels) + 1), epochs, profile)
    if path is not None:
        write_atomically(path, figure.rendered(Path(path).suffix[1:] or "png"))
    return figure


def _label(axes: Any, title: str, across: str) -> None:
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(across)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def _draw_curves(axes: Any, title: str, names: list[str], rows: list[dict[str, Any]]) -> None:
    across = "epoch" if len({row["epoch"] for row in rows}) == len(rows) else "step"
    values = np.array([[row.get(name, np.nan) for row in rows] for name in names], np.float64)
    for name, curve in zip(names, values, strict=True):
        is_validation = name.startswith("val_")
        axes.plot(
            [row[across] for row in rows],
            curve,
            marker="." if len(rows) <= _MOST_MARKERS else "",
            color="C1" if is_validation else "C0",
            label="validation" if is_validation else "training",
        )
    finite = values[np.isfinite(values)]
    if title != "learning_rate" and finite.size and 0 < _RANGE_FOR_LOG_SCALE * finite.min() < finite.max():
        axes.set_yscale("log")
    if len(names) > 1:
        axes.legend()
    axes.grid(alpha=0.3)
    _label(axes, title, across)


def _draw_time(axes: Any, epochs: range, profile: dict[str, list[Any]]) -> None:
    edges, below = np.arange(epochs.start, epochs.stop + 1) - 0.5, np.zeros(len(epochs))
    total = sum(sum(profile.get(phase, ())) for phase in PHASES)
    for phase in PHASES if total else ():
        seconds = np.array(profile[phase])
        axes.stairs(below + seconds, edges, baseline=below, fill=True, label=f"{phase} {seconds.sum() / total:.0%}")
        below = below + seconds
    if total:
        axes.legend(fontsize="small", reverse=True, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    _label(axes, "seconds, mean over ranks", "epoch")
