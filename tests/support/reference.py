"""The same networks in PyTorch, in float64, to compare with."""

import math

import torch
from torch.nn import functional as F

import distnet as dn

from . import closeness

torch.set_num_threads(1)  # its threads spin, which is very slow beside other work


def assert_close(found, expected, *arguments, **options):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    closeness.assert_close(found, expected, *arguments, **options)


def tensor(array, requires_grad=False):
    if isinstance(array, tuple):
        return tuple(tensor(each, requires_grad) for each in array)
    is_float = array.dtype.kind == "f"
    return torch.tensor(
        array, dtype=torch.float64 if is_float else torch.long, requires_grad=requires_grad and is_float
    )


def _padded(x, layer, sizes, dilations, fill):
    """Channels first, with TensorFlow's rule for "same"."""
    margins = []
    for axis, length in enumerate(x.shape[1:-1]):
        stride, span = layer.stride[axis], dilations[axis] * (sizes[axis] - 1) + 1
        if layer.padding == "same":
            total = max(0, (math.ceil(length / stride) - 1) * stride + span - length)
        else:
            total = 0 if layer.padding == "valid" else 2 * layer.padding[axis]
        margins = [total // 2, total - total // 2, *margins]
    return F.pad(x.movedim(-1, 1), margins, value=fill)


_PLAIN = {
    dn.Identity: lambda x: x,
    dn.ReLU: F.relu,
    dn.Tanh: torch.tanh,
    dn.Sigmoid: torch.sigmoid,
    dn.GELU: F.gelu,
    dn.SiLU: F.silu,
    dn.Softplus: lambda x: F.softplus(x, threshold=50),
    dn.Softmax: lambda x: F.softmax(x, -1),
    dn.Flatten: lambda x: x.flatten(1),
    dn.GlobalAveragePool: lambda x: x.mean(list(range(1, x.ndim - 1))),
    dn.Add: sum,
    dn.Multiply: math.prod,
}


class Twin:
    """A model's weights as tensors, and its layers as PyTorch's functions."""

    def __init__(self, model):
        self.model = model
        self.parameters = {name: tensor(array, True) for name, array in model.parameters.items()}
        self.buffers = {name: tensor(array) for name, array in model.buffers.items()}
        arrays = {**model.parameters, **model.buffers}
        self._tensors = {id(arrays[name]): each for name, each in (self.parameters | self.buffers).items()}

    def __call__(self, x, training=False):
        return self._run(self.model, x, training)

    def assert_matches(self, tolerance=None, floor=0.0):
        arrays = {**self.model.parameters, **self.model.buffers}
        for name, expected in (self.parameters | self.buffers).items():
            assert_close(arrays[name], expected, tolerance, name, floor)

    def _run(self, layer, x, training):
        own = {name: self._tensors[id(array)] for name, array in (layer.own_parameters | layer.own_buffers).items()}
        weight, bias = own.get("weight"), own.get("bias")
        match layer:
            case dn.Sequential() | dn.Residual() | dn.Graph():
                values = list(x) if layer.input_count > 1 else [x]
                for step in layer.steps:
                    inputs = tuple(values[source] for source in step.sources)
                    values.append(self._run(step.function, inputs if len(inputs) > 1 else inputs[0], training))
                return values[layer.results[0]]
            case dn.Dense():
                return F.linear(x, weight.T, bias)
            case dn.Conv1D() | dn.Conv2D():
                convolve, x = getattr(F, f"conv{layer.axes}d"), _padded(x, layer, layer.kernel_size, layer.dilation, 0)
                kernel = weight.movedim((-1, -2), (0, 1)).contiguous()
                return convolve(x, kernel, bias, layer.stride, 0, layer.dilation).movedim(1, -1)
            case dn.MaxPool1D() | dn.MaxPool2D():
                x = _padded(x, layer, layer.size, (1, 1), -math.inf)
                return getattr(F, f"max_pool{layer.axes}d")(x, layer.size, layer.stride).movedim(1, -1)
            case dn.AveragePool1D() | dn.AveragePool2D():
                x = _padded(x, layer, layer.size, (1, 1), 0)
                return getattr(F, f"avg_pool{layer.axes}d")(x, layer.size, layer.stride).movedim(1, -1)
            case dn.Upsample2D():
                return F.interpolate(x.movedim(-1, 1), scale_factor=layer.size).movedim(1, -1)
            case dn.BatchNorm():
                running = own["running_mean"], own["running_variance"]
                y = F.batch_norm(x.movedim(-1, 1), *running, weight, bias, training, layer.momentum, layer.epsilon)
                return y.movedim(1, -1)
            case dn.LayerNorm():
                return F.layer_norm(x, x.shape[-1:], weight, bias, layer.epsilon)
            case dn.Standardize():
                return (x - own["mean"]) / own["scale"]
            case dn.Embedding():
                return F.embedding(x.long(), weight)
            case dn.LeakyReLU():
                return F.leaky_relu(x, layer.slope)
            case dn.Reshape():
                return x.reshape(len(x), *layer.shape)
            case dn.Concatenate():
                return torch.cat(x, layer.axis)
            case dn.Dropout():
                return F.dropout(x, layer.rate, training)
        return next(function for kind, function in _PLAIN.items() if isinstance(layer, kind))(x)
