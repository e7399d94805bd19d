"""What `fit` returns."""

from typing import Any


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
