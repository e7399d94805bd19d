"""scikit-learn estimators over `fit`, with the settings of its own multi-layer perceptrons."""

from .classifier import DistnetClassifier
from .regressor import DistnetRegressor

__all__ = ["DistnetClassifier", "DistnetRegressor"]
