"""The scikit-learn regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import validate_data

from ..costs.loss import MSE
from .perceptron import INPUTS, Perceptron, checked_weights


class DistnetRegressor(RegressorMixin, Perceptron):
    """A multi-layer perceptron for one or more real targets, trained on their mean squared error.

    The settings are `MLPRegressor`'s, with `dropout`, `dtype` and `distributed`. Under a launcher every rank calls
    `fit` with the same data, unless `distributed=False`. Prediction is local. `model_` is the network.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        with self._all_or_nothing(goes_on := self.warm_start and hasattr(self, "model_")):
            return self._fit(X, y, sample_weight, goes_on, once=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch on these rows."""
        with self._all_or_nothing(goes_on := hasattr(self, "model_")):
            return self._fit(X, y, sample_weight, goes_on, once=True)

    def _fit(self, x: Any, y: Any, sample_weight: Any, goes_on: bool, once: bool) -> Self:
        x, y = validate_data(self, x, y, reset=not goes_on, multi_output=True, y_numeric=True, **INPUTS)
        weights = None if sample_weight is None else checked_weights(sample_weight, len(y))
        self._target_shape, columns = y.shape[1:], y.reshape(len(y), -1)
        return self._train(x, columns, weights, MSE(), columns.shape[1], goes_on, once)

    def predict(self, X: Any) -> np.ndarray:
        return self._output(X).reshape(-1, *self._target_shape)
