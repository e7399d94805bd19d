"""What `fit` was asked to do, and the checks that it can be done: on one rank, then across ranks."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..compile.methods import density_of
from ..core.arguments import flag, whole_number
from ..core.arrays import is_several
from ..core.settings import describe
from ..costs.cost import Cost
from ..costs.metrics import named_metrics
from ..data.dataset import Dataset, LocalShard
from ..data.feeds import steps_in_a_pass
from ..data.fingerprint import contents, glance, outline, require_agreement
from ..data.parts import Part
from ..data.sets import DataSets
from ..data.transform import Transform, transformed
from ..distributed.communicator import Communicator
from ..optimizers.optimizer import Optimizer
from .checks.data import check_data, check_metrics, data_for, first_non_finite, remember_names, require_rows
from .checks.identity import settings_of_ranks, shared_by_ranks
from .evaluation.inference import BATCH_ROWS
from .replica.settings import StepSettings


def validation_sets(given: Any, cost: Cost, training: DataSets) -> DataSets | None:
    """Without targets, it may be given just as `x` was."""
    if given is None:
        return None
    form, is_listed = training.sets[0].form, isinstance(given, tuple | list) and 1 <= len(given) <= 3
    is_wrapped = is_listed and (
        is_several(given[0]) or any(each is None for each in given) or not form.has_several_inputs
    )
    if isinstance(given, LocalShard | dict) or not (form.targets or cost.needs_targets or is_wrapped):
        given = [given]
    elif not is_listed:
        raise TypeError("validation_data must be (x, y), (x, y, sample_weight) or a dn.LocalShard")
    return data_for(cost, *given, label="validation ")  # type: ignore[misc]


def _for_each_set(name: str, given: Any, data: DataSets, are_all_needed: bool) -> list[Any]:
    if not isinstance(given, dict):
        return [given] * len(data.sets)
    if not data.names:
        raise TypeError(f"{name} is a dict, but x is not a dict of data sets")
    if given.keys() - data.names or (are_all_needed and len(given) < len(data.names)):
        raise ValueError(f"{name} names {list(given)}, but the data sets are {list(data.names)}")
    return [given.get(each) for each in data.names]


@dataclass
class Plan:
    cost: Cost
    optimizer: Optimizer
    settings: StepSettings
    data: DataSets
    validation: DataSets | None
    metrics: Any  # once the ranks have checked the plan together, a dict by name
    batch_size: Any
    epochs: int | None
    max_steps: int | None
    validate_every: int | None
    shuffle: bool
    transform: Transform | dict[str, Transform] | None
    terms: tuple[str, ...] = field(init=False, default=())
    _figures: tuple[str, ...] = field(init=False, default=())
    _glances: list[int] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.batch_sizes = [
            whole_number("batch_size", each) for each in _for_each_set("batch_size", self.batch_size, self.data, True)
        ]
        self.shuffle = flag("shuffle", self.shuffle)
        for name, least in (("epochs", 0), ("max_steps", 0), ("validate_every", 1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, whole_number(name, value, least))
        self.transforms: list[Transform | None] = _for_each_set("transform", self.transform, self.data, False)
        if not all(each is None or callable(each) for each in self.transforms):
            raise TypeError("transform must be a function (x, y, random) -> (x, y)")
        if self.data.names and callable(self.transform):
            raise TypeError("for a dict of data sets, transform must be a dict too, of functions (x, random) -> x")

    @property
    def datasets(self) -> list[Dataset]:
        return [*self.data.sets, *(self.validation.sets if self.validation else ())]

    @cached_property
    def lead(self) -> int:
        """The number of the set that takes the most steps. An epoch is one pass over it."""
        steps = [steps_in_a_pass(each.rows, size) for each, size in zip(self.data.sets, self.batch_sizes, strict=True)]
        return steps.index(max(steps))

    @property
    def epoch_rows(self) -> int:
        return self.data.sets[self.lead].rows

    @property
    def densities(self) -> tuple[float, ...]:
        """Of the first set's inputs, where all ranks have them in memory and no transform changes them."""
        dataset = self.data.sets[0]
        inputs = () if dataset.is_local or self.transform else dataset.in_memory()[: dataset.input_count]
        return tuple(1.0 if array is None else density_of(np.asarray(array)) for array in inputs)

    @property
    def figures(self) -> tuple[str, ...]:
        """The names of what each validation reports."""
        return "loss", *self.terms, "learning_rate", *(f"val_{name}" for name in self._figures)

    @property
    def order(self) -> list[Any]:
        """What decides the batches, so that an unfinished epoch can go on only where it is the same."""
        sizes = [dataset.shard_sizes for dataset in self.data.sets], self.batch_sizes
        return [
            *(each if self.data.names else each[0] for each in sizes),
            self.settings.seed,
            self.shuffle,
            self._glances,
        ]

    @cached_property
    def contents(self) -> dict[str, Any]:
        """Of the data as it was given. It takes a pass over the data, so it is made only where it is compared."""
        return {key: value for dataset in self.datasets for key, value in contents(dataset).items()}

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must have in common with this one."""
        return {
            **{key: value for dataset in self.datasets for key, value in outline(dataset).items()},
            **self.cost.settings(),
            **self.optimizer.settings(),
            **{name: value for name, value in asdict(self.settings).items() if name != "strategy"},
            "batch_size": str(dict(zip(self.data.names, self.batch_sizes, strict=False)))
            if self.data.names
            else self.batch_sizes[0],
            "shuffle": self.shuffle,
            "validate_every": self.validate_every,
            "metrics": list(self.metrics),
            "transform": ", ".join(describe(each).partition("(")[0] for each in self.transforms if each) or None,
        }

    def check_together(self, communicator: Communicator, outputs: dict[str, Any]) -> None:
        """Raise on every rank if the data is unfit, or the ranks differ in their plans or the `outputs` they use."""
        require_agreement(communicator, {"use of validation_data": self.validation is not None})
        self.data.join_shards(communicator, is_checked=True)
        if validation := self.validation:
            communicator.together(lambda: self._follow_names(validation))
            validation.join_shards(communicator, is_checked=True)
        outputs_of = (validation or self.data).outputs
        self.metrics = communicator.together(lambda: named_metrics(self.metrics, self.cost.losses, outputs_of))
        if communicator.size > 1:
            uses = {f"use of {name}": value is not None for name, value in outputs.items()}
            limits = {"epochs": self.epochs, "max_steps": self.max_steps, "optimizer's step": self.optimizer.step}
            identity = communicator.together(
                lambda: (
                    self.identity()
                    | settings_of_ranks(self.cost)
                    | self.contents
                    | shared_by_ranks(self.cost, self.optimizer, self.transform)
                )
            )
            require_agreement(communicator, identity | limits | uses | {"strategy": self.settings.strategy})
        communicator.together(self._check_data)
        glances = communicator.all_gather(communicator.together(lambda: list(map(glance, self.data.sets))))
        for dataset, each in zip(self.data.sets, zip(*glances, strict=True), strict=True):
            self._glances += each if dataset.is_local else each[:1]

    def _follow_names(self, validation: DataSets) -> None:
        known = dict(zip(self.data.names or [""], self.data.sets, strict=True))
        for name, dataset in zip(validation.names or [""], validation.sets, strict=True):
            if name in known:
                dataset.follow(known[name], is_transformed=self.transform is not None)

    def _check_data(self) -> None:
        cost, data, micro = self.cost, self.data, self.settings.micro_batch_size
        for each in filter(None, (data, self.validation)):
            require_rows(cost, each)
        first_rows = [
            transform and transformed(Part(1, 0, (), each.first_row), each, transform, self.settings.seed, 0).arrays
            for each, transform in zip(data.sets, self.transforms, strict=True)
        ]
        rows = [min(size, micro or size, each.rows) for each, size in zip(data.sets, self.batch_sizes, strict=True)]
        self.terms = check_data(cost, data, rows, first_rows).terms
        if self.validation:
            self._check_validation(self.validation)
        remember_names(cost.parametrized, data.sets[0], first_rows[0])

    def _check_validation(self, validation: DataSets) -> None:
        cost, dataset, rows = self.cost, validation.sets[0], [min(each.rows, BATCH_ROWS) for each in validation.sets]
        shapes, terms = check_data(cost, validation, rows, has_metrics=bool(self.metrics))
        self._figures = "loss", *terms, *self.metrics
        arrays = dataset.in_memory()
        if not cost.scores_outputs_apart:  # a function may leave NaN out
            arrays = [
                array if at < dataset.input_count and cost.needs_targets else None for at, array in enumerate(arrays)
            ]
        if found := first_non_finite(dataset, arrays, range(dataset.local_rows), cost.parametrized.dtype):
            raise ValueError(found)
        if self.metrics:
            check_metrics(cost, dataset, self.metrics, shapes)
