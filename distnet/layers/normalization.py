"""Layers that centre and scale their input."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..core.arguments import real_number, whole_number
from ..core.arrays import numeric
from ..core.context import context
from ..core.layer import Layer, Shapes
from ..core.names import as_table, names_of
from ..core.tracing import in_model_type
from ..data.statistics import channel_statistics
from ..tensor.transforms import stop_gradient


def _about_estimate(x: Any, mean: Callable[[Any], Any]) -> tuple[Any, Any, Any, Any]:
    """`x` less a first estimate of its mean, that estimate, what it lacks, and the variance.

    So a large offset costs no digits, and the gradient is one pass.
    """
    estimate = mean(stop_gradient(x))
    deviation = x - estimate
    shift = mean(deviation)
    return deviation, estimate, shift, abs(mean(np.square(deviation)) - np.square(shift))


def moments(x: Any, axes: Any) -> tuple[Any, Any, Any]:
    """`x` less its mean, the mean, and the variance."""
    deviation, estimate, shift, variance = _about_estimate(x, lambda each: each.mean(axes, keepdims=True))
    return deviation - shift, estimate + shift, variance


def layer_normalized(x: Any, epsilon: float) -> Any:
    centred, _, variance = moments(x, -1)
    return centred * (1 / np.sqrt(variance + epsilon))


def rms_normalized(x: Any, epsilon: float) -> Any:
    return x * (1 / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon))


class _Normalization(Layer):
    is_base, input_axes = True, ("...", "channels")
    channels: int
    epsilon: float

    def parameter_shapes(self) -> Shapes:
        return {"weight": (self.channels,), "bias": (self.channels,)}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": 1, "running_variance": 1}

    def _scaled(self, centred: Any, variance: Any) -> Any:
        parameters = self.parameters
        return centred * (1 / np.sqrt(variance + self.epsilon)) * parameters["weight"] + parameters["bias"]


class BatchNorm(_Normalization):
    """y = (x - mean) / sqrt(variance + epsilon) * weight + bias, for each channel.

    Training uses the global batch's statistics, and inference their running averages. So does a frozen layer,
    and a training batch with a single value for each channel, which has no variance.
    """

    def __init__(self, channels: int, momentum: float = 0.1, epsilon: float = 1e-5) -> None:
        self.channels = whole_number("channels", channels)
        self.momentum = real_number("momentum", momentum, least=0, most=1)
        self.epsilon = real_number("epsilon", epsilon, above=0)

    def buffer_shapes(self) -> Shapes:
        return {"running_mean": (self.channels,), "running_variance": (self.channels,)}

    def compute(self, x: Any) -> Any:
        running_mean, running_variance = self.buffers["running_mean"], self.buffers["running_variance"]
        count = x.size // self.channels
        if not context().training or count < 2 or self.is_frozen:
            return self._scaled(x - running_mean, running_variance)
        centred, mean, variance = moments(x, tuple(range(x.ndim - 1)))
        running_mean += self.momentum * (mean.ravel() - running_mean)
        running_variance += self.momentum * (variance.ravel() * (count / (count - 1)) - running_variance)
        return self._scaled(centred, variance)


class LayerNorm(_Normalization):
    """y = (x - mean) / sqrt(variance + epsilon) * weight + bias, with statistics over the last axis."""

    def __init__(self, channels: int, epsilon: float = 1e-5) -> None:
        self.channels = whole_number("channels", channels)
        self.epsilon = real_number("epsilon", epsilon, above=0)

    def compute(self, x: Any) -> Any:
        centred, _, variance = moments(x, -1)
        return self._scaled(centred, variance)


class RMSNorm(_Normalization):
    """y = x / sqrt(mean(x²) + epsilon) * weight, with the mean over the last axis."""

    def __init__(self, channels: int, epsilon: float = 1e-5) -> None:
        self.channels = whole_number("channels", channels)
        self.epsilon = real_number("epsilon", epsilon, above=0)

    def parameter_shapes(self) -> Shapes:
        return {"weight": (self.channels,)}

    def compute(self, x: Any) -> Any:
        return rms_normalized(x, self.epsilon) * self.parameters["weight"]


class GroupNorm(_Normalization):
    """As `LayerNorm`, with statistics over each sample's pixels and each of `groups` equal runs of channels."""

    def __init__(self, groups: int, channels: int, epsilon: float = 1e-5) -> None:
        self.groups = whole_number("groups", groups)
        self.channels = whole_number("channels", channels)
        self.epsilon = real_number("epsilon", epsilon, above=0)
        if channels % groups:
            raise ValueError(f"groups={groups} must divide channels={channels}")

    def _mean(self, x: Any) -> Any:
        """Over the pixels first, so that the long loops run along all the channels."""
        by_channel = x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)
        by_group = by_channel.reshape(len(x), self.groups, self.channels // self.groups)
        return np.broadcast_to(by_group.mean(-1, keepdims=True), by_group.shape).reshape(by_channel.shape)

    def compute(self, x: Any) -> Any:
        # The small arrays are combined first, which leaves the gradient two sums over the pixels.
        deviation, _, shift, variance = _about_estimate(x, self._mean)
        scale = self.parameters["weight"] / np.sqrt(variance + self.epsilon)
        return deviation * scale + (self.parameters["bias"] - shift * scale)


class Standardize(Layer):
    """y = (x - mean) / scale along the last axis. Both are buffers, so the saved model keeps them.

    `Standardize.from_data(x)` measures them; `Standardize(mean, scale)` takes them.
    """

    input_axes, keeps_input_type, has_exact_buffers = ("...", "channels"), True, True

    def __init__(self, mean: Any, scale: Any) -> None:
        mean, scale = (numeric(np.atleast_1d(value), name) for name, value in (("mean", mean), ("scale", scale)))
        if mean.ndim != 1 or mean.shape != scale.shape or not mean.size:
            raise ValueError(
                f"mean and scale must have one value for each channel, not shapes {mean.shape} and {scale.shape}"
            )
        if not (np.isfinite(mean).all() and np.isfinite(scale).all() and (scale > 0).all()):
            raise ValueError("mean and scale must be finite, and scale above 0; look for NaN in the data")
        self.channels = len(mean)
        vars(self)["own_buffers"] = {"mean": mean.astype(np.float64), "scale": scale.astype(np.float64)}
        vars(self)["own_parameters"] = {}

    @classmethod
    def from_data(cls, x: Any) -> Self:
        """From the mean and standard deviation of each channel. A constant channel gets a scale of 1."""
        layer = cls(*channel_statistics(x))
        if names := names_of(as_table(x)):
            vars(layer)["input_names"] = {"inputs": [names], "targets": {}}
        return layer

    def settings(self) -> dict[str, Any]:
        return {"channels": self.channels}

    @classmethod
    def from_settings(cls, settings: dict[str, Any], parts: list[Any]) -> Self:
        return cls(np.zeros(settings["channels"]), np.ones(settings["channels"]))

    def buffer_shapes(self) -> Shapes:
        return {"mean": (self.channels,), "scale": (self.channels,)}

    def draw(self, random: np.random.Generator) -> None:
        """The statistics come from the data, and outlast `initialize`."""

    def inverse(self) -> Standardize:
        """The layer that undoes this one."""
        return (Standardize if isinstance(self, Unstandardize) else Unstandardize)(*self._statistics())

    def _statistics(self) -> tuple[Any, Any]:
        return self.buffers["mean"].astype(np.float64), self.buffers["scale"].astype(np.float64)

    def compute(self, x: Any) -> Any:
        mean, scale = self._statistics()
        return in_model_type((x.astype(np.float64) - mean) * (1 / scale))


class Unstandardize(Standardize):
    """y = x * scale + mean along the last axis. At the end of a model, it gives outputs in the targets' own units."""

    @classmethod
    def from_data(cls, x: Any) -> Self:
        """From the targets. Those of shape `(rows,)` are one channel."""
        return cls(*channel_statistics(np.asanyarray(x)[:, None] if len(np.shape(x)) == 1 else x))

    def compute(self, x: Any) -> Any:
        mean, scale = self._statistics()
        return in_model_type(x.astype(np.float64) * scale + mean)
