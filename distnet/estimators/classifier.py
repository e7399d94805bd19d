"""The scikit-learn classifier."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import column_or_1d, validate_data

from ..core.arguments import choice
from ..costs.cross_entropy import BinaryCrossEntropy, CrossEntropy
from .perceptron import INPUTS, Perceptron, checked_weights


@dataclass(repr=False, eq=False, kw_only=True)
class DistnetClassifier(ClassifierMixin, Perceptron):
    """A multi-layer perceptron for labels of any type, or for a 0/1 matrix of several labels a row.

    The settings are `MLPClassifier`'s, with `dropout`, `class_weight`, `dtype` and `distributed`. Under a launcher
    every rank calls `fit` with the same data, unless `distributed=False`. Prediction is local. `model_` is the network.
    """

    class_weight: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        with self._all_or_nothing(goes_on := self.warm_start and hasattr(self, "model_")):
            return self._fit(X, y, sample_weight, None, goes_on, once=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One epoch on these rows. The first call lists all `classes`."""
        if classes is None and not hasattr(self, "model_"):
            raise ValueError("classes must be passed on the first call to partial_fit")
        if self.class_weight == "balanced":
            raise ValueError('partial_fit sees too few rows for class_weight="balanced"; give a weight for each class')
        with self._all_or_nothing(goes_on := hasattr(self, "model_")):
            return self._fit(X, y, sample_weight, classes, goes_on, once=True)

    def _fit(self, x: Any, y: Any, sample_weight: Any, classes: Any, goes_on: bool, once: bool) -> Self:
        x, y = validate_data(self, x, y, reset=not goes_on, multi_output=True, **INPUTS)
        y = y.toarray() if sparse.issparse(y) else y
        check_classification_targets(y)
        is_multi_label = type_of_target(y) == "multilabel-indicator"
        y = y if is_multi_label else column_or_1d(y, warn=True)
        found = np.arange(y.shape[1]) if is_multi_label else np.unique(y)
        given = None if classes is None else np.unique(classes)
        if goes_on and given is not None and not np.array_equal(given, self.classes_):
            raise ValueError(f"classes is {given}, but was {self.classes_} in the first call")
        known = self.classes_ if goes_on else found if given is None else given
        if (unknown := found[~np.isin(found, known)]).size:
            raise ValueError(f"y has the labels {unknown}, which are not among the classes {known}")
        if len(known) < 2:
            raise ValueError(f"a classifier needs two classes or more, but y has only one class, {known[0]}")

        weights = None if sample_weight is None else checked_weights(sample_weight, len(y))
        if self.class_weight is not None:
            by_class = self._class_weights(y, known, weights)
            weights = by_class if weights is None else by_class * weights
        self.classes_: np.ndarray = known
        self._label_type = y.dtype if is_multi_label else None
        targets, loss = (y, BinaryCrossEntropy()) if is_multi_label else (np.searchsorted(known, y), CrossEntropy())
        return self._train(x, targets, weights, loss, len(known), goes_on, once)

    def _class_weights(self, y: np.ndarray, classes: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        if y.ndim > 1:
            return compute_sample_weight(self.class_weight, y)
        labels = np.searchsorted(classes, y)
        if isinstance(self.class_weight, dict):
            return compute_class_weight(self.class_weight, classes=classes, y=y)[labels]
        choice("class_weight, unless it is a dict,", self.class_weight, ("balanced", None))
        totals = np.bincount(labels, weights)
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)[labels]

    def predict(self, X: Any) -> np.ndarray:
        logits = self._output(X)
        return self.classes_[logits.argmax(1)] if self._label_type is None else (logits > 0).astype(self._label_type)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        logits = self._output(X)
        return special.log_softmax(logits, 1) if self._label_type is None else special.log_expit(logits)

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self._output(X)
        return special.softmax(logits, 1) if self._label_type is None else special.expit(logits)
