"""What `fit` was asked to do, and the checks that it can be done: on one rank, then across ranks."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ..core.arguments import flag, whole_number
from ..core.function import ParametricFunction
from ..core.settings import describe
from ..costs.cost import Cost
from ..costs.metrics import AnyMetric
from ..data.dataset import Dataset, LocalShard
from ..data.feed import Part
from ..data.fingerprint import contents, glance, outline, require_agreement
from ..data.transform import Transform, transformed
from ..distributed.communicator import Communicator
from ..optimizers.optimizer import Optimizer
from .checks import check_data, check_metrics, first_non_finite, remember_names
from .identity import shared_by_ranks
from .inference import BATCH_ROWS
from .replica import StepSettings


def validation_set(data: Any, model: ParametricFunction) -> Dataset | None:
    if data is None:
        return None
    if isinstance(data, LocalShard):
        data = [data]
    elif not (isinstance(data, tuple | list) and len(data) in (2, 3)):
        raise TypeError("validation_data must be (x, y), (x, y, sample_weight) or a dn.LocalShard")
    return Dataset(*data, label="validation ", model=model)  # type: ignore[misc]


@dataclass
class Plan:
    cost: Cost
    optimizer: Optimizer
    settings: StepSettings
    dataset: Dataset
    validation: Dataset | None
    metrics: dict[str, AnyMetric]
    batch_size: int
    epochs: int | None
    max_steps: int | None
    validate_every: int | None
    shuffle: bool
    transform: Transform | None
    _glances: list[int] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.batch_size, self.shuffle = whole_number("batch_size", self.batch_size), flag("shuffle", self.shuffle)
        for name, least in (("epochs", 0), ("max_steps", 0), ("validate_every", 1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, whole_number(name, value, least))
        if self.transform is not None and not callable(self.transform):
            raise TypeError("transform must be a function (x, y, random) -> (x, y)")

    @property
    def datasets(self) -> list[Dataset]:
        return [dataset for dataset in (self.dataset, self.validation) if dataset]

    @property
    def figures(self) -> tuple[str, ...]:
        """The names of what each validation reports."""
        return "loss", "learning_rate", *(f"val_{name}" for name in ("loss", *self.metrics) if self.validation)

    @property
    def order(self) -> list[Any]:
        """What decides the batches, so that an unfinished epoch can go on only where it is the same."""
        return [self.dataset.shard_sizes, self.batch_size, self.settings.seed, self.shuffle, self._glances]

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
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "validate_every": self.validate_every,
            "metrics": list(self.metrics),
            "transform": self.transform and describe(self.transform).partition("(")[0],
        }

    def check_together(self, communicator: Communicator, outputs: dict[str, Any]) -> None:
        """Raise on every rank if the data is unfit, or the ranks differ in their plans or the `outputs` they use."""
        local = [dataset.is_local for dataset in self.datasets]
        require_agreement(communicator, {"use of LocalShard for the data and validation_data": local})
        self.dataset.join_shards(communicator)
        if validation := self.validation:
            communicator.together(lambda: validation.follow(self.dataset, is_transformed=self.transform is not None))
            validation.join_shards(communicator)
        if communicator.size > 1:
            uses = {f"use of {name}": value is not None for name, value in outputs.items()}
            limits = {"epochs": self.epochs, "max_steps": self.max_steps, "optimizer's step": self.optimizer.step}
            identity = communicator.together(
                lambda: self.identity() | self.contents | shared_by_ranks(self.cost, self.optimizer, self.transform)
            )
            require_agreement(communicator, identity | limits | uses | {"strategy": self.settings.strategy})
        communicator.together(self._check_data)
        glances = communicator.all_gather(communicator.together(lambda: glance(self.dataset)))
        self._glances = glances if self.dataset.is_local else glances[:1]

    def _check_data(self) -> None:
        for dataset in self.datasets:
            dataset.require_rows(with_targets=self.cost.needs_targets)
        first_row = None
        if self.transform:
            first = Part(1, 0, (), self.dataset.first_row)
            first_row = transformed(first, self.dataset, self.transform, self.settings.seed, 0).arrays
        rows = min(self.batch_size, self.settings.micro_batch_size or self.batch_size, self.dataset.rows)
        check_data(self.cost, self.dataset, rows, first_row)
        if validation := self.validation:
            shape = check_data(self.cost, validation, min(validation.rows, BATCH_ROWS))
            arrays, rows = validation.in_memory(), range(validation.local_rows)
            if found := first_non_finite(validation, arrays, rows, self.cost.estimator.dtype):
                raise ValueError(found)
            check_metrics(self.cost, validation, self.metrics, shape)
        remember_names(self.cost.estimator, self.dataset, first_row)
