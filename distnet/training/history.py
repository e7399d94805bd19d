"""What `fit` returns."""

import os
from typing import Any

from ..core.extras import import_extra
from .profile import PHASES


class History(dict[str, list[Any]]):
    """`"loss"`, `"learning_rate"`, `"val_loss"` and so on, each to one value an epoch. The same on every rank.

    `profile` maps each phase of a step to its seconds in each epoch, and names the slowest rank.
    `validations` has the figures of every validation, with its `"epoch"` and `"step"`.
    """

    def __init__(self, epochs: Any = (), profile: Any = (), validations: Any = ()) -> None:
        super().__init__(epochs)
        self.profile: dict[str, list[Any]] = dict(profile)
        self.validations: list[dict[str, Any]] = list(validations)

    def record(self, metrics: dict[str, Any], profile: dict[str, Any]) -> None:
        for table, row in ((self, metrics), (self.profile, profile)):
            for name, value in row.items():
                table.setdefault(name, []).append(value)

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

        return plot_history(self, path)
