"""What `fit` returns."""

import math
import os
from collections.abc import Mapping
from typing import Any

from ...core.extras import import_extra
from .profile import PHASES


def _extend(table: dict[str, list[Any]], more: Mapping[str, list[Any]]) -> None:
    """A column has NaN for the epochs that lack its figure."""
    before, added = (len(next(iter(each.values()), ())) for each in (table, more))
    for name in more:
        if name not in table:
            table[name] = [math.nan] * before
    for name, column in table.items():
        column += more[name] if name in more else [math.nan] * added


class History(dict[str, list[Any]]):
    """`"loss"`, `"learning_rate"`, `"val_loss"` and so on, each to one value an epoch. The same on every rank.

    `profile` maps each phase of a step to its seconds in each epoch, and names the slowest rank.
    `validations` has the figures of every validation, with its `"epoch"` and `"step"`.
    `first + second` is one history of two calls of `fit`, whose epochs and steps go on counting.
    """

    first_step = 0  # the steps that the optimizer had taken before

    def __init__(self, epochs: Any = (), profile: Any = (), validations: Any = ()) -> None:
        super().__init__(epochs)
        self.profile: dict[str, list[Any]] = dict(profile)
        self.validations: list[dict[str, Any]] = list(validations)

    def record(self, metrics: dict[str, Any], profile: dict[str, Any]) -> None:
        for table, row in ((self, metrics), (self.profile, profile)):
            _extend(table, {name: [value] for name, value in row.items()})

    def amend(self, figures: Mapping[str, Any], ends_epoch: bool) -> None:
        """Add figures to the latest validation, and to the epoch that it ended."""
        self.validations[-1].update(figures)
        for name, value in figures.items() if ends_epoch else ():
            if name not in self:
                self[name] = [math.nan] * len(self["loss"])
            self[name][-1] = value

    def __add__(self, later: History) -> History:
        if not isinstance(later, History):
            return NotImplemented
        epochs = steps = 0
        if self.validations:
            epochs, steps = self.epochs.stop - later.epochs.start, self.validations[-1]["step"] - later.first_step
        rows = [row | {"epoch": row["epoch"] + epochs, "step": row["step"] + steps} for row in later.validations]
        joined = History(validations=[*map(dict, self.validations), *rows])
        joined.first_step = (self if self.validations else later).first_step
        for part in (self, later):
            _extend(joined, part)
            _extend(joined.profile, part.profile)
        return joined

    @property
    def epochs(self) -> range:
        """The epochs' numbers. A later call of `fit` with the same optimizer goes on counting."""
        first = self.validations[0]["epoch"] if self.validations else 1
        return range(first, first + len(self.get("loss", ())))

    def to_frame(self) -> Any:
        """A pandas frame with a row for each epoch: the figures, then `"forward_seconds"` and the other phases."""
        pandas = import_extra("pandas", "plot", "History.to_frame")
        profile = {f"{name}_seconds" if name in PHASES else name: values for name, values in self.profile.items()}
        return pandas.DataFrame(self | profile, pandas.Index(self.epochs, name="epoch"))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of the loss, each metric, the rate and where the time went.

        With `path`, also write the picture there, atomically; one rank or every rank may do so.
        """
        import_extra("matplotlib", "plot", "History.plot")
        from .plots import plot_history

        return plot_history(self.validations, self.epochs, self.profile, path)
