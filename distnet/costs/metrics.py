"""Figures of merit over exactly the rows given, however those are split into blocks and ranks."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import whole_number
from ..core.errors import ShapeError
from .cross_entropy import BinaryCrossEntropy, Classification
from .loss import Loss, batched


class Metric:
    """A subclass writes `sums`, which are added up over all blocks and ranks, and `result`.

    With a cross-entropy loss, `prediction` holds probabilities whether or not the model ends in them.
    """

    name: str
    ranks_classes: ClassVar[bool] = False  # then logits will do, and they never round to a tie

    def start(self, loss: Loss, target: np.ndarray) -> None:
        """Called before each evaluation, with one row of targets that is the same on every rank."""

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        """Numbers, or an array of one fixed shape, for some of the rows."""
        raise NotImplementedError(f"{type(self).__name__} must define sums(prediction, target)")

    def result(self, sums: np.ndarray) -> Any:
        """By default, the first sum divided by the second."""
        return float(sums[0] / sums[1])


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

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        predicted, true, _ = self._classes(prediction, target)
        return np.count_nonzero(predicted == true), true.size


class ConfusionMatrix(Accuracy):
    """Counts of rows, by true class (the matrix's rows) and predicted class (its columns)."""

    name = "confusion_matrix"

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        predicted, true, count = self._classes(prediction, target)
        cells = true.astype(np.int64) * count + predicted
        return np.bincount(cells.ravel(), minlength=count * count).reshape(count, count)

    def result(self, sums: np.ndarray) -> Any:
        return sums.astype(np.int64)


class TopKAccuracy(Metric):
    """The share of rows whose true class is among the `k` likeliest. The lower class wins a tie."""

    ranks_classes = True

    def __init__(self, k: int = 5) -> None:
        self.k = whole_number("k", k)
        self.name = f"top_{k}_accuracy"

    def start(self, loss: Loss, target: np.ndarray) -> None:
        if isinstance(loss, BinaryCrossEntropy):
            raise ValueError(f"{self.name} ranks classes that exclude each other; with BinaryCrossEntropy use accuracy")

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        labels = _labels(prediction, target).astype(np.int64)[..., None]
        own = np.take_along_axis(prediction, labels, -1)
        ahead = (prediction > own) | ((prediction == own) & (np.arange(prediction.shape[-1]) < labels))
        return np.count_nonzero((ahead.sum(-1) < self.k) & ~np.isnan(own[..., 0])), labels.size


def _errors(prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
    if prediction.size != target.size:
        raise ShapeError(
            f"an error metric cannot compare outputs {batched(prediction.shape)} with targets {batched(target.shape)}"
        )
    return np.subtract(prediction, target.reshape(prediction.shape), dtype=np.float64).reshape(len(target), -1)


class MeanAbsoluteError(Metric):
    name = "mae"

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        return abs(_errors(prediction, target)).sum(), target.size


class RootMeanSquaredError(Metric):
    name = "rmse"

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        return np.square(_errors(prediction, target)).sum(), target.size

    def result(self, sums: np.ndarray) -> Any:
        return float(np.sqrt(sums[0] / sums[1]))


class RSquared(Metric):
    """1 - squared error / variance, averaged over the outputs. A constant target scores 1 if met, else 0."""

    name = "r2"

    def start(self, loss: Loss, target: np.ndarray) -> None:
        self._origin = target.astype(np.float64).ravel()  # squares about a real value keep their digits

    def sums(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        errors = _errors(prediction, target)
        moved = target.reshape(errors.shape) - self._origin
        return np.square(errors).sum(0), np.square(moved).sum(0), moved.sum(0), np.full(errors.shape[1], len(errors))

    def result(self, sums: np.ndarray) -> Any:
        errors, squares, total, count = sums
        spread = squares - total * total / count
        return float(np.where(spread > 0, 1 - errors / np.where(spread > 0, spread, 1), errors == 0).mean())


_BY_NAME = {kind.name: kind for kind in (Accuracy, ConfusionMatrix, MeanAbsoluteError, RootMeanSquaredError, RSquared)}
AnyMetric = Metric | Callable[[np.ndarray, np.ndarray], Any]


def named_metrics(metrics: Any, loss: Loss) -> dict[str, AnyMetric]:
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
