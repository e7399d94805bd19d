"""Each built-in layer as ONNX operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..layers import activations, merging, normalization, pooling, shaping
from ..layers.convolution import Convolution
from ..layers.dense import Dense
from ..layers.dropout import Dropout
from ..layers.embedding import Embedding


class Writer:
    """Collects a graph's nodes and constants. `names` has the model's name for the id of each of its arrays."""

    def __init__(self, onnx: Any, names: dict[int, str]) -> None:
        self.onnx, self._names = onnx, names
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}

    def node(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: Any, dtype: Any = np.float32, axes: Any = None) -> str:
        """A shared layer's weights are written once."""
        name = self._names.get(id(value), f"constant_{len(self.constants)}")
        if name not in self.constants:
            array = np.asarray(value, dtype)
            self.constants[name] = self.onnx.numpy_helper.from_array(array.transpose(axes) if axes else array, name)
        return name

    def channels_first(self, operator: str, axes: int, x: str, *inputs: str, **attributes: Any) -> str:
        """ONNX's image operators take channels first. Runtimes cancel neighbouring transposes."""
        moved = self.node("Transpose", x, perm=[0, axes + 1, *range(1, axes + 1)])
        return self.node(
            "Transpose", self.node(operator, moved, *inputs, **attributes), perm=[0, *range(2, axes + 2), 1]
        )


# The writer, the layer, its inputs' names, and one row of its first input and of its output; to its output's name.
Translator = Callable[[Writer, Any, list[str], np.ndarray, np.ndarray], str]
_TRANSLATORS: dict[type, Translator] = {}


def translator_for(function: object) -> Any:
    return next((_TRANSLATORS[kind] for kind in type(function).__mro__ if kind in _TRANSLATORS), None)


def _translates(*kinds: type) -> Callable[[Any], Any]:
    return lambda translator: _TRANSLATORS.update(dict.fromkeys(kinds, translator))


def _single(operator: str) -> Translator:
    return lambda writer, _layer, x, *_: writer.node(operator, *x)


_TRANSLATORS |= {
    activations.ReLU: _single("Relu"),
    activations.Tanh: _single("Tanh"),
    activations.Sigmoid: _single("Sigmoid"),
    activations.Softplus: _single("Softplus"),
    activations.Softmax: _single("Softmax"),
    Dropout: _single("Identity"),
}


@_translates(activations.LeakyReLU)
def _leaky_relu(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    return writer.node("LeakyRelu", *x, alpha=float(layer.slope))


@_translates(activations.GELU)
def _gelu(writer: Writer, _layer: Any, x: list[str], *_: Any) -> str:
    erf = writer.node("Erf", writer.node("Div", *x, writer.constant(math.sqrt(2))))
    doubled = writer.node("Mul", *x, writer.node("Add", erf, writer.constant(1.0)))
    return writer.node("Mul", doubled, writer.constant(0.5))


@_translates(activations.SiLU)
def _silu(writer: Writer, _layer: Any, x: list[str], *_: Any) -> str:
    return writer.node("Mul", *x, writer.node("Sigmoid", *x))


@_translates(Dense)
def _dense(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    y = writer.node("MatMul", *x, writer.constant(layer.parameters["weight"]))
    return writer.node("Add", y, writer.constant(layer.parameters["bias"])) if layer.bias else y


def _window_attributes(windows: Windows, padding: Any, sample: np.ndarray) -> dict[str, Any]:
    before, after = zip(*windows.margins(padding, sample.shape[1:-1]), strict=True)
    return {"kernel_shape": windows.size, "strides": windows.stride, "pads": [*before, *after]}


@_translates(Convolution)
def _convolution(writer: Writer, layer: Any, x: list[str], sample: np.ndarray, _output: Any) -> str:
    axes, windows = layer.axes, Windows(layer.kernel_size, layer.stride, layer.dilation)
    weights = [writer.constant(layer.parameters["weight"], axes=(axes + 1, axes, *range(axes)))]
    weights += [writer.constant(layer.parameters["bias"])] if layer.bias else []
    attributes = _window_attributes(windows, layer.padding, sample)
    return writer.channels_first("Conv", axes, *x, *weights, dilations=layer.dilation, **attributes)


@_translates(pooling.Pool)
def _pool(writer: Writer, layer: Any, x: list[str], sample: np.ndarray, _output: Any) -> str:
    attributes = _window_attributes(Windows(layer.size, layer.stride, (1,) * layer.axes), layer.padding, sample)
    if layer.takes_largest:
        return writer.channels_first("MaxPool", layer.axes, *x, **attributes)
    return writer.channels_first("AveragePool", layer.axes, *x, count_include_pad=1, **attributes)


@_translates(pooling.GlobalAveragePool)
def _global_average(writer: Writer, _layer: Any, x: list[str], sample: np.ndarray, _output: Any) -> str:
    return writer.node("ReduceMean", *x, axes=list(range(1, sample.ndim - 1)), keepdims=0)


@_translates(pooling.Upsample2D)
def _upsample(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    # Pixels' centres are mapped, so no quotient lies near a whole number, where rounding would pick a neighbour.
    return writer.channels_first("Resize", 2, x[0], "", writer.constant([1, 1, *layer.size]), mode="nearest")


@_translates(shaping.Flatten, shaping.Reshape)
def _reshape(writer: Writer, _layer: Any, x: list[str], _sample: Any, output: np.ndarray) -> str:
    return writer.node("Reshape", *x, writer.constant([0, *output.shape[1:]], np.int64))  # 0 keeps the batch size


@_translates(Embedding)
def _embedding(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    ids = writer.node("Cast", *x, to=writer.onnx.TensorProto.INT64)
    return writer.node("Gather", writer.constant(layer.parameters["weight"]), ids)


@_translates(normalization.BatchNorm)
def _batch_norm(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    """The mean is taken off first. Runtimes fold BatchNormalization's into the bias, which costs digits."""
    gain = layer.parameters["weight"] / np.sqrt(layer.buffers["running_variance"].astype(np.float64) + layer.epsilon)
    centred = writer.node("Sub", *x, writer.constant(layer.buffers["running_mean"]))
    scaled = writer.node("Mul", centred, writer.constant(gain))
    return writer.node("Add", scaled, writer.constant(layer.parameters["bias"]))


@_translates(normalization.LayerNorm)
def _layer_norm(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    weight, bias = (writer.constant(layer.parameters[name]) for name in ("weight", "bias"))
    return writer.node("LayerNormalization", *x, weight, bias, epsilon=layer.epsilon)


@_translates(normalization.Standardize)
def _standardize(writer: Writer, layer: Any, x: list[str], _sample: Any, output: np.ndarray) -> str:
    mean = layer.buffers["mean"]
    centred = writer.node("Sub", *x, writer.constant(mean))
    if output.dtype == np.float64:  # far from zero, what float32 drops of the mean is large beside the scale
        centred = writer.node("Sub", centred, writer.constant(mean - mean.astype(np.float32)))
    return writer.node("Div", centred, writer.constant(layer.buffers["scale"]))


@_translates(merging.Add, merging.Multiply)
def _combine(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    return functools.reduce(functools.partial(writer.node, "Add" if isinstance(layer, merging.Add) else "Mul"), x)


@_translates(merging.Concatenate)
def _concatenate(writer: Writer, layer: Any, x: list[str], *_: Any) -> str:
    return writer.node("Concat", *x, axis=layer.axis)
