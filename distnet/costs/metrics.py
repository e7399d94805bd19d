"""Figures of merit over exactly the rows given, however those are split into blocks and ranks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import whole_number
from ..core.errors import ShapeError
from .cross_entropy import BinaryCrossEntropy, Classification
from .loss import Loss, batched


class Metric:
    """A subclass writes `sums`, which are added up over all blocks and ranks, and `result`.

    With a cross-entropy loss, `prediction` holds probabilities whether or not the model ends in them.
    A `sums` that takes `weights` gets one for each target. Any other is only shown targets whose weight is above 0.
    """

    name: str
    ranks_classes: ClassVar[bool] = False  # then logits will do, and they never round to a tie

    def start(self, loss: Loss, target: np.ndarray) -> None:
        """Called before each evaluation, with one row of targets that is the same on every rank."""

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        """Numbers, or an array of one fixed shape, for some of the rows."""
        raise NotImplementedError(f"{type(self).__name__} must define sums(prediction, target)")

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The sums of two sets of rows as one."""
        return first + second

    def result(self, sums: np.ndarray) -> Any:
        """By default, the first sum divided by the second, or NaN if nothing had weight."""
        if sums.shape[:1] != (2,):
            raise TypeError(f"{type(self).__name__}.sums must return a total and a count, or else write result(sums)")
        ratio = np.divide(sums[0], sums[1], out=np.full(sums.shape[1:], np.nan), where=sums[1] != 0)
        return ratio if ratio.ndim else float(ratio)


def _total_and_count(values: np.ndarray, weights: np.ndarray | None) -> tuple[Any, Any]:
    if weights is None:
        return np.count_nonzero(values) if values.dtype == bool else values.sum(), values.size
    weights = weights.reshape(values.shape)
    return (values * weights).sum(dtype=np.float64), weights.sum(dtype=np.float64)


def _for_each(decisions: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
    """The weight of each decision, where targets are probabilities and each class has its copy."""
    return weights if weights is None or weights.size == decisions.size else weights.min(-1)


def _labels(prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
    return target.argmax(-1) if target.shape == prediction.shape else target.reshape(prediction.shape[:-1])


class Accuracy(Metric):
    """The share of right classes. With one output or `BinaryCrossEntropy`, of outputs on the right side of 0.5."""

    name, ranks_classes = "accuracy", True
    _is_binary = False

    def start(self, loss: Loss, target: np.ndarray) -> None:
        self._is_binary = isinstance(loss, BinaryCrossEntropy)

    def _classes(self, prediction: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """The predicted classes, the true ones, and how many there are."""
        if self._is_binary or prediction.ndim == 1 or prediction.shape[-1] == 1:
            return prediction > 0.5, target.reshape(prediction.shape) > 0.5, 2
        return prediction.argmax(-1), _labels(prediction, target), prediction.shape[-1]

    def sums(self, prediction: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> Any:
        predicted, true, _ = self._classes(prediction, target)
        return _total_and_count(predicted == true, _for_each(true, weights))


class ConfusionMatrix(Accuracy):
    """Counts of rows, or sums of their weights, by true class (the matrix's rows) and predicted class (its columns)."""

    name = "confusion_matrix"

    def sums(self, prediction: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> Any:
        predicted, true, count = self._classes(prediction, target)
        cells = true.astype(np.int64) * count + predicted
        weights = _for_each(true, weights)
        return np.bincount(cells.ravel(), None if weights is None else weights.ravel(), count * count).reshape(
            count, count
        )

    def result(self, sums: np.ndarray) -> Any:
        return sums.astype(np.int64) if (sums == sums.round()).all() else sums


class TopKAccuracy(Metric):
    """The share of rows whose true class is among the `k` likeliest. The lower class wins a tie."""

    ranks_classes = True

    def __init__(self, k: int = 5) -> None:
        self.k = whole_number("k", k)
        self.name = f"top_{k}_accuracy"

    def start(self, loss: Loss, target: np.ndarray) -> None:
        if isinstance(loss, BinaryCrossEntropy):
            raise ValueError(f"{self.name} ranks classes that exclude each other; with BinaryCrossEntropy use accuracy")

    def sums(self, prediction: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> Any:
        labels = _labels(prediction, target).astype(np.int64)[..., None]
        own = np.take_along_axis(prediction, labels, -1)
        ahead = (prediction > own) | ((prediction == own) & (np.arange(prediction.shape[-1]) < labels))
        return _total_and_count((ahead.sum(-1) < self.k) & ~np.isnan(own[..., 0]), _for_each(labels, weights))


def _errors(prediction: np.ndarray, target: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if prediction.size != target.size:
        raise ShapeError(
            f"an error metric cannot compare outputs {batched(prediction.shape)} with targets {batched(target.shape)}"
        )
    errors = np.subtract(prediction, target.reshape(prediction.shape), dtype=np.float64).reshape(len(target), -1)
    return errors if weights is None else np.where(weights.reshape(errors.shape) > 0, errors, 0)


class MeanAbsoluteError(Metric):
    name = "mae"

    def sums(self, prediction: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> Any:
        return _total_and_count(abs(_errors(prediction, target, weights)), weights)


class RootMeanSquaredError(Metric):
    name = "rmse"

    def sums(self, prediction: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> Any:
        return _total_and_count(np.square(_errors(prediction, target, weights)), weights)

    def result(self, sums: np.ndarray) -> Any:
        return float(np.sqrt(super().result(sums)))


class RSquared(Metric):
    """1 - squared error / variance, averaged over the outputs that have weight.

    A constant target scores 1 if met, else 0.
    """

    name = "r2"

    def sums(self, prediction: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> Any:
        """For each output: the weight, the squared error, the squares about the mean, and the mean in two parts."""
        errors = _errors(prediction, target, weights)
        target = target.reshape(errors.shape).astype(np.float64)
        # Differences from a real value keep their digits.
        if weights is None:
            mean = (moved := target - target[0]).mean(0)
            return np.full(len(mean), len(target)), (errors**2).sum(0), ((moved - mean) ** 2).sum(0), target[0], mean
        weights = weights.reshape(errors.shape).astype(np.float64)
        weight = weights.sum(0)
        origin = np.where(weight > 0, np.take_along_axis(target, weights.argmax(0)[None], 0)[0], 0)
        moved = np.where(weights > 0, target - origin, 0)
        mean = (weights * moved).sum(0) / np.where(weight > 0, weight, 1)
        return weight, (weights * errors**2).sum(0), (weights * (moved - mean) ** 2).sum(0), origin, mean

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        weight, errors, squares = first[:3] + second[:3]
        origin, mean = np.where(first[0] > 0, first[3:], second[3:])
        shift, share = second[3] - origin + second[4] - mean, second[0] / np.where(weight > 0, weight, 1)
        return np.stack([weight, errors, squares + shift**2 * first[0] * share, origin, mean + shift * share])

    def result(self, sums: np.ndarray) -> Any:
        errors, spread = sums[1:3, sums[0] > 0]
        scores = np.where(spread > 0, 1 - errors / np.where(spread > 0, spread, 1), errors == 0)
        return float(scores.mean()) if len(scores) else float("nan")


_BY_NAME = {kind.name: kind for kind in (Accuracy, ConfusionMatrix, MeanAbsoluteError, RootMeanSquaredError, RSquared)}
AnyMetric = Metric | Callable[[np.ndarray, np.ndarray], Any]


def named_metrics(metrics: Any, losses: Sequence[Loss], outputs: int | None) -> dict[str, AnyMetric]:
    """For a tuple of `outputs`, each gets all the metrics or a list of its own, and their names end in its number."""
    if outputs is None:
        return _of_one_output(metrics, losses[0])
    is_split = (
        metrics and isinstance(metrics, list | tuple) and all(isinstance(x, list | tuple | Mapping) for x in metrics)
    )
    if is_split and len(metrics) != outputs:
        raise ValueError(f"there are {outputs} arrays of targets, but {len(metrics)} lists of metrics")
    pairs = zip(
        metrics if is_split else [metrics] * outputs, losses if len(losses) > 1 else [*losses] * outputs, strict=False
    )
    return {
        f"{name}_{number}": copy.copy(metric) if isinstance(metric, Metric) else metric
        for number, pair in enumerate(pairs)
        for name, metric in _of_one_output(*pair).items()
    }


def output_of(name: str, is_one_of_several: bool) -> int:
    """The output that a name from `named_metrics` belongs to."""
    return int(name.rpartition("_")[2]) if is_one_of_several else 0


def _of_one_output(metrics: Any, loss: Loss) -> dict[str, AnyMetric]:
    """From names, `Metric`s and functions of all rows, in a list or by name. Classifiers always get accuracy."""
    named: dict[str, AnyMetric] = {"accuracy": Accuracy()} if isinstance(loss, Classification) else {}
    if not metrics:
        return named
    listed = metrics if isinstance(metrics, list | tuple) else [metrics]
    for name, metric in metrics.items() if isinstance(metrics, Mapping) else ((None, item) for item in listed):
        if isinstance(metric, str) and metric in _BY_NAME:
            metric = _BY_NAME[metric]()
        if isinstance(metric, type) or not (isinstance(metric, Metric) or callable(metric)):
            raise ValueError(f"a metric is one of {', '.join(_BY_NAME)}, a dn.Metric() or a function, not {metric!r}")
        name = name or getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)
        if name == "loss" or (name in named and name != "accuracy"):
            raise ValueError(f"two figures are called {name!r}; name them, as in metrics={{'name': metric}}")
        named[name] = metric
    return named
