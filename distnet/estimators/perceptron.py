"""What both estimators share: the settings, the network, and the call of `fit`."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..core.arguments import choice, flag, real_number, whole_number
from ..costs.cost import Cost
from ..costs.cross_entropy import CrossEntropy
from ..costs.loss import MSE, Loss
from ..costs.regularizers import L2
from ..data.fingerprint import array_contents, require_agreement
from ..data.sources import Source
from ..distributed.communicator import SINGLE
from ..distributed.job import resolve
from ..formats.model_file import arrays_of, set_arrays
from ..layers.activations import GELU, Identity, ReLU, Sigmoid, SiLU, Tanh
from ..layers.dense import Dense
from ..layers.dropout import Dropout
from ..layers.graph import Sequential
from ..optimizers.optimizer import Optimizer
from ..optimizers.rules import SGD, Adam
from ..training.callbacks import EarlyStopping
from ..training.evaluation.evaluation import predict
from ..training.fit import fit

_ACTIVATIONS = {"relu": ReLU, "tanh": Tanh, "logistic": Sigmoid, "identity": Identity, "gelu": GELU, "silu": SiLU}
INPUTS: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
_SPARSE_ARRAYS = ("data", "indices", "indptr")
_USUAL_BATCH_SIZE, _SMALL_DATA_VALUES = 200, 10_000


class _SparseRows(Source):
    """Made dense a batch at a time."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._matrix[rows].toarray()


def _readable(x: Any) -> Any:
    return _SparseRows(x) if sparse.issparse(x) else x


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), one for each row, not {weights.shape}")
    return weights


@dataclass(repr=False, eq=False)
class Perceptron(BaseEstimator):
    hidden_layer_sizes: Sequence[int] | int = (100,)
    activation: str = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 1e-4
    dropout: float = 0.0
    batch_size: int | str = "auto"
    learning_rate_init: float = 1e-3
    momentum: float = 0.9
    max_iter: int = 200
    tol: float = 1e-4
    n_iter_no_change: float = 10
    early_stopping: bool = False
    validation_fraction: float = 0.1
    shuffle: bool = True
    random_state: Any = None
    warm_start: bool = False
    dtype: Any = "auto"
    distributed: bool = True
    verbose: bool = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @contextmanager
    def _all_or_nothing(self, goes_on: bool) -> Iterator[None]:
        """A fit that fails or is interrupted leaves the estimator as it was, with its classes, columns and weights."""
        before = dict(vars(self))
        if goes_on:
            weights, before["_optimizer"] = copy.deepcopy(arrays_of(self.model_)), copy.copy(self._optimizer)
            vars(before["_optimizer"])["state"] = copy.deepcopy(self._optimizer.state)
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            if goes_on:
                set_arrays(self.model_, weights)
            raise

    def _network(self, x: Any, outputs: int) -> Sequential:
        # float32 is twice as fast, which is worth its rounding unless the fit is over in an instant.
        automatic = x.dtype if x.shape[0] * x.shape[1] < _SMALL_DATA_VALUES else np.float32
        inputs, dtype = x.shape[1], automatic if self.dtype == "auto" else self.dtype
        activation = _ACTIVATIONS[choice("activation", self.activation, _ACTIVATIONS)]
        layers: list[Any] = []
        dropout = real_number("dropout", self.dropout, least=0, below=1)
        for size in np.atleast_1d(self.hidden_layer_sizes).tolist():
            dense = Dense(inputs, inputs := whole_number("each of hidden_layer_sizes", size))
            layers += [dense, activation(), Dropout(dropout)] if dropout else [dense, activation()]
        return Sequential(*layers, Dense(inputs, outputs)).astype(dtype)

    def _new_optimizer(self) -> Optimizer:
        rate = real_number("learning_rate_init", self.learning_rate_init, above=0)
        if choice("solver", self.solver, ("adam", "sgd")) == "adam":
            return Adam(rate)
        return SGD(rate, self.momentum, dampening=0, nesterov=self.momentum > 0)

    def _train(self, x: Any, y: np.ndarray, weights: Any, loss: Loss, outputs: int, goes_on: bool, once: bool) -> Self:
        """`goes_on` keeps the model of the last call. `once` is one epoch with no stopping rule."""
        if weights is not None and not weights.any():
            raise ValueError("sample_weight is zero for every row; at least one weight must be above zero")
        communicator = resolve(None) if flag("distributed", self.distributed) else SINGLE
        seed = communicator.broadcast(int(check_random_state(self.random_state).randint(1 << 31)))
        if sparse.issparse(x) and communicator.size > 1:  # `fit` only samples a source
            with communicator.operation("fit"):
                stored = {f"values of x.{name}": array_contents(getattr(x, name)) for name in _SPARSE_ARRAYS}
                require_agreement(communicator, stored)
        model = self.model_ if goes_on else self._network(x, outputs).initialize(seed)
        optimizer = self._optimizer if goes_on else self._new_optimizer()
        if hasattr(self, "feature_names_in_"):  # so that `model_` and its file know them too
            vars(model)["input_names"] = {"inputs": [{"columns": self.feature_names_in_.tolist()}], "targets": {}}
        optimizer.learning_rate = self.learning_rate_init

        data, held_out, monitor = [x, y] if weights is None else [x, y, weights], None, "loss"
        if flag("early_stopping", self.early_stopping) and not once:
            fraction = real_number("validation_fraction", self.validation_fraction, above=0, below=1)
            strata = y if isinstance(loss, CrossEntropy) and np.unique_counts(y).counts.min() > 1 else None
            parts = train_test_split(*data, test_size=fraction, random_state=seed, stratify=strata)
            data, held_out = parts[::2], (_readable(parts[1]), *parts[3::2])
            # Accuracy would not see the weights.
            monitor = "val_loss" if weights is not None else "val_r2" if isinstance(loss, MSE) else "val_accuracy"
            weights = None if weights is None else data[2]
        size = _USUAL_BATCH_SIZE if self.batch_size == "auto" else whole_number("batch_size", self.batch_size)
        size = min(size, len(data[1]))
        # scikit-learn divides the penalty by the batch's weight.
        penalty = real_number("alpha", self.alpha, least=0) / (size * (1 if weights is None else weights.mean()))
        epochs = 1 if once else whole_number("max_iter", self.max_iter)
        is_patient = self.n_iter_no_change == math.inf
        stopping = EarlyStopping(
            monitor,
            epochs + 1 if is_patient else whole_number("n_iter_no_change", self.n_iter_no_change) + 1,
            min_delta=real_number("tol", self.tol, least=0),
            restore_best_weights=held_out is not None,
        )
        history = fit(
            Cost(model, loss, {"*.weight": L2(penalty)} if penalty else None),
            _readable(data[0]),
            data[1],
            sample_weight=weights,
            optimizer=optimizer,
            batch_size=size,
            epochs=epochs,
            seed=seed,
            shuffle=self.shuffle,
            validation_data=held_out,
            metrics=["r2"] if monitor == "val_r2" else (),
            callbacks=() if once else [stopping],
            progress=bool(self.verbose),
            comm=communicator,
        )
        self.loss_curve_: list[float] = (self.loss_curve_ if goes_on else []) + history["loss"]
        self.model_: Sequential = model
        self._optimizer: Optimizer = optimizer
        self.history_, self.n_iter_, self.loss_ = history, len(history["loss"]), history["loss"][-1]
        if not once and self.n_iter_ == self.max_iter and communicator.rank == 0:
            message = f"{type(self).__name__} was still improving after max_iter={self.max_iter} epochs"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return self

    def _output(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, **INPUTS)
        return predict(self.model_, _readable(x), comm=SINGLE).astype(x.dtype, copy=False)
