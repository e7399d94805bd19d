"""All the data of one call: one data set, or a dict of them."""

from collections.abc import Sequence
from typing import Any

from ..core.form import Form, NamedForm, set_names
from ..distributed.communicator import Communicator
from .dataset import Dataset, LocalShard
from .fingerprint import fingerprint, require_agreement


def _as_inputs(data: Any) -> Any:
    """In a dict, what a shard has after `x` is further members of a tuple."""
    if not isinstance(data, LocalShard) or (data.y is None and data.sample_weight is None):
        return data
    return LocalShard(tuple(each for each in (data.x, data.y, data.sample_weight) if each is not None))


class DataSets:
    """`names` is empty unless a dict was given."""

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        label: str = "",
        model: Any = None,
        masks_apart: bool = False,
    ) -> None:
        if isinstance(x, LocalShard) and isinstance(x.x, dict):
            x = {name: LocalShard(x.x[name]) for name in set_names(x.x, x.y, x.sample_weight, f"{label}x")}
        if isinstance(x, dict):
            self.names = set_names(x, y, sample_weight, f"{label}x")
            self.sets = [Dataset(_as_inputs(x[name]), label=label, name=f"x[{name!r}]") for name in self.names]
        else:
            self.names, self.sets = (), [Dataset(x, y, sample_weight, label, model, masks_apart)]

    def join_shards(self, communicator: Communicator, is_checked: bool = False) -> None:
        """If `is_checked`, the ranks first make sure that they have the same sets, and shards of the same ones."""
        if is_checked:
            label, are_local = self.sets[0].label, [dataset.is_local for dataset in self.sets]
            layout = {
                f"names of the {label}data sets": list(self.names),
                f"use of LocalShard for the {label}data": are_local,
            }
            require_agreement(communicator, layout)
        for dataset in self.sets:
            dataset.join_shards(communicator)

    @property
    def outputs(self) -> int | None:
        """How many arrays of targets there are, if they are a tuple."""
        form = self.sets[0].form
        return form.targets if form.has_several_targets else None

    def form(self, whole_rows: Sequence[int], are_repeated: Sequence[bool] = (), weight: int = 0) -> Form | NamedForm:
        """Of a part of a whole that has so many rows of each set."""
        if not self.names:
            return self.sets[0].form
        are_tuples = tuple(dataset.form.has_several_inputs for dataset in self.sets)
        are_repeated = tuple(are_repeated) or (False,) * len(self.sets)
        return NamedForm(self.names, are_tuples, tuple(whole_rows), are_repeated, weight or max(whole_rows))

    def fingerprint(self) -> dict[str, Any]:
        return {key: value for dataset in self.sets for key, value in fingerprint(dataset).items()}
