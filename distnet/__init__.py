"""distnet: data-parallel neural network training on NumPy and MPI."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from .core.context import Context, context
from .core.errors import FormatError, LaunchError, MismatchError, NonFiniteError, RankError, ShapeError
from .core.extras import import_extra as _import_extra
from .core.function import ParametricFunction
from .costs.cost import Cost
from .costs.cross_entropy import BinaryCrossEntropy, CrossEntropy
from .costs.loss import MAE, MSE, GaussianLikelihood, Huber, Loss
from .costs.metrics import (
    Accuracy,
    ConfusionMatrix,
    MeanAbsoluteError,
    Metric,
    RootMeanSquaredError,
    RSquared,
    TopKAccuracy,
)
from .costs.objective import Objective
from .costs.regularizers import L1, L2, MaxNorm, Regularizer
from .data.concatenated import Concatenated
from .data.dataset import LocalShard
from .data.points import RandomPoints
from .data.protocol import Source
from .data.sharing import shared
from .data.windows import Windows
from .distributed import job as _job
from .distributed.job import world
from .formats.model_file import load, save
from .layers.activations import GELU, Identity, LeakyReLU, ReLU, Sigmoid, SiLU, Softmax, Softplus, Tanh
from .layers.attention import Attention, TransformerBlock
from .layers.convolution import Conv1D, Conv2D, Conv3D, ConvTranspose1D, ConvTranspose2D, ConvTranspose3D
from .layers.dense import Dense
from .layers.dropout import Dropout
from .layers.embedding import Embedding
from .layers.graph import Graph, Input, Residual, Sequential
from .layers.merging import Add, Concatenate, Multiply
from .layers.messages import MessagePassing
from .layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm, Standardize, Unstandardize
from .layers.padding import Pad
from .layers.pooling import (
    AveragePool1D,
    AveragePool2D,
    AveragePool3D,
    GlobalAveragePool,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
    Upsample1D,
    Upsample2D,
    Upsample3D,
)
from .layers.recurrent import GRU, LSTM
from .layers.sequences import LearnedPositions, SinusoidalPositions
from .layers.shaping import Flatten, Reshape
from .layers.spectral import SpectralConv
from .optimizers.lbfgs import LBFGS
from .optimizers.optimizer import Optimizer
from .optimizers.rules import LAMB, SGD, Adam, AdamW, RMSprop
from .optimizers.schedules import CosineDecay, StepDecay, Warmup
from .summary import summary
from .tensor.errors import TraceError
from .tensor.transforms import derivative, scan, stop_gradient
from .training.callbacks import Callback, EarlyStopping, ReduceOnPlateau, SaveBest
from .training.evaluation.evaluation import evaluate, predict
from .training.fit import fit, stochastic_gradient_descent
from .training.reports.history import History
from .training.state import State
from .training.trainer import Trainer

if TYPE_CHECKING:
    from .costs.check import check_gradients
    from .estimators import DistnetClassifier as DistnetClassifier
    from .estimators import DistnetRegressor as DistnetRegressor
    from .formats.library import export_library
    from .formats.onnx.export import export_onnx
    from .training.reports.logs import JSONLines, TensorBoard

__version__ = "0.2.0"

__all__ = [
    "GELU",
    "GRU",
    "L1",
    "L2",
    "LAMB",
    "LBFGS",
    "LSTM",
    "MAE",
    "MSE",
    "SGD",
    "Accuracy",
    "Adam",
    "AdamW",
    "Add",
    "Attention",
    "AveragePool1D",
    "AveragePool2D",
    "AveragePool3D",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Callback",
    "Concatenate",
    "Concatenated",
    "ConfusionMatrix",
    "Context",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "ConvTranspose3D",
    "CosineDecay",
    "Cost",
    "CrossEntropy",
    "Dense",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Flatten",
    "FormatError",
    "GaussianLikelihood",
    "GlobalAveragePool",
    "Graph",
    "GroupNorm",
    "History",
    "Huber",
    "Identity",
    "Input",
    "JSONLines",
    "LaunchError",
    "LayerNorm",
    "LeakyReLU",
    "LearnedPositions",
    "LocalShard",
    "Loss",
    "MaxNorm",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MeanAbsoluteError",
    "MessagePassing",
    "Metric",
    "MismatchError",
    "Multiply",
    "NonFiniteError",
    "Objective",
    "Optimizer",
    "Pad",
    "ParametricFunction",
    "RMSNorm",
    "RMSprop",
    "RSquared",
    "RandomPoints",
    "RankError",
    "ReLU",
    "ReduceOnPlateau",
    "Regularizer",
    "Reshape",
    "Residual",
    "RootMeanSquaredError",
    "SaveBest",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "Softmax",
    "Softplus",
    "Source",
    "SpectralConv",
    "Standardize",
    "State",
    "StepDecay",
    "Tanh",
    "TensorBoard",
    "TopKAccuracy",
    "TraceError",
    "Trainer",
    "TransformerBlock",
    "Unstandardize",
    "Upsample1D",
    "Upsample2D",
    "Upsample3D",
    "Warmup",
    "Windows",
    "check_gradients",
    "context",
    "derivative",
    "evaluate",
    "export_library",
    "export_onnx",
    "fit",
    "load",
    "predict",
    "save",
    "scan",
    "shared",
    "stochastic_gradient_descent",
    "stop_gradient",
    "summary",
    "world",
]

# Most runs need none of these, and start sooner without them.
_LOADED_ON_USE = {
    "JSONLines": ".training.reports.logs",
    "TensorBoard": ".training.reports.logs",
    "check_gradients": ".costs.check",
    "export_library": ".formats.library",
    "export_onnx": ".formats.onnx.export",
}


def __dir__() -> list[str]:
    return [*globals(), *_LOADED_ON_USE]


if not TYPE_CHECKING:  # a checker that saw this would accept any name

    def __getattr__(name: str) -> Any:
        """The estimators subclass scikit-learn's, so they load on use, and stay out of `__all__`."""
        if name in _LOADED_ON_USE:
            return getattr(_import_module(_LOADED_ON_USE[name], __name__), name)
        if name in ("DistnetClassifier", "DistnetRegressor"):
            return getattr(_import_extra("distnet.estimators", "sklearn", name), name)
        raise AttributeError(f"module 'distnet' has no attribute {name!r}")


_job.prepare()
