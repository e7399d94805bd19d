"""Layers that centre and scale their input."""

import math
from typing import Any, Self

import numpy as np

from ..core.arguments import real_number, whole_number
from ..core.arrays import numeric
from ..core.context import Backward, Context
from ..core.layer import Layer, Shapes
from ..core.names import as_table, names_of
from ..core.statistics import channel_statistics
from ..kernels.elementwise import Operand, Summed, apply, converted, formula, identity, multiply, sum_columns, update
from ..kernels.functions import sqrt
from ..kernels.normalization import layer_norm, layer_norm_gradient
from ..kernels.runtime.tape import empty
from ..kernels.vectors import maximum, where


@formula
def _deviations(x: Any, centre: Any) -> Any:
    deviation = x.astype(np.float64) - centre
    return deviation, deviation * deviation


@formula
def _moments(centre: Any, offsets: Any, squares: Any, count: Any) -> Any:
    shift = offsets / count
    return centre + shift, maximum(squares / count - shift * shift, 0)


@formula
def _moving_average(average: Any, value: Any, momentum: Any, correction: Any) -> Any:
    moved = average + momentum * (value * correction - average)
    return where(abs(moved) < math.inf, moved, average)  # a step that is refused leaves no NaN behind


@formula
def _scales(variance: Any, weight: Any, epsilon: Any) -> Any:
    scale = 1 / sqrt(variance + epsilon)
    return scale, scale * weight


@formula
def _normalized(x: Any, mean: Any, gain: Any, bias: Any) -> Any:
    return (x - mean) * gain + bias


@formula
def _bias_and_weight_terms(dy: Any, x: Any, mean: Any, scale: Any) -> Any:
    return dy, dy * (x - mean) * scale


@formula
def _batch_norm_gradient(dy: Any, x: Any, mean: Any, scale: Any, gain: Any, shift: Any, slope: Any) -> Any:
    return (dy - shift - (x - mean) * scale * slope) * gain


class _Normalization(Layer):
    input_axes = ("...", "channels")
    channels: int

    def parameter_shapes(self) -> Shapes:
        return {"weight": (self.channels,), "bias": (self.channels,)}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": 1, "running_variance": 1}

    def _add_gradients(self, context: Context, *operands: np.ndarray) -> Summed:
        sums = sum_columns(_bias_and_weight_terms, *operands, count=2)
        for index, name in enumerate(("bias", "weight")):
            context.add_gradient(self.own_parameters[name], Summed(sums.terms[:, index]))
        return sums


class BatchNorm(_Normalization):
    """y = (x - mean) / sqrt(variance + epsilon) * weight + bias, for each channel.

    Training uses the global batch's statistics, and inference their running averages. So does a
    training batch with a single value for each channel, which has no variance.
    """

    def __init__(self, channels: int, momentum: float = 0.1, epsilon: float = 1e-5) -> None:
        self.channels = whole_number("channels", channels)
        self.momentum = real_number("momentum", momentum, least=0, most=1)
        self.epsilon = real_number("epsilon", epsilon, above=0)

    def buffer_shapes(self) -> Shapes:
        return {"running_mean": (self.channels,), "running_variance": (self.channels,)}

    def _batch_statistics(self, x: np.ndarray, count: float, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """A large offset costs no digits: float32 is squared in float64, and float64 about a first mean."""
        centre: Operand = 0.0
        if x.dtype == np.float64:
            total = context.sum_over_ranks(converted(sum_columns(identity, x), np.float64))
            centre = apply(multiply, total[0], 1 / count)
        mean, variance = empty((2, self.channels), np.float64)
        sums = context.sum_over_ranks(converted(sum_columns(_deviations, x, centre, count=2), np.float64))
        update(_moments, (mean, variance), centre, sums[0], sums[1], count)
        if context.updates_buffers:
            for name, value, correction in (
                ("running_mean", mean, 1.0),
                ("running_variance", variance, count / (count - 1)),
            ):
                average = self.own_buffers[name]
                update(_moving_average, (average,), average, value, self.momentum, correction)
        return converted(mean, x.dtype), converted(variance, x.dtype)

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        weight, bias = (context.value(self.own_parameters[name]) for name in ("weight", "bias"))
        count = x.size / self.channels * context.rows / max(1, context.local_rows)
        uses_batch = context.training and count > 1
        running = self.own_buffers["running_mean"], self.own_buffers["running_variance"]
        mean, variance = self._batch_statistics(x, count, context) if uses_batch else running
        scale, gain = empty((2, self.channels), x.dtype)
        update(_scales, (scale, gain), variance, weight, self.epsilon)

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            sums = self._add_gradients(context, gradient, x, mean, scale)
            if context.is_constant(x):
                return None
            if not uses_batch:
                return apply(multiply, gradient, gain)
            means = empty((2, self.channels), x.dtype)
            update(multiply, (means,), context.sum_over_ranks(converted(sums, np.float64)), 1 / count)
            return apply(_batch_norm_gradient, gradient, x, mean, scale, gain, *means)

        return apply(_normalized, x, mean, gain, bias), backward


class LayerNorm(_Normalization):
    """y = (x - mean) / sqrt(variance + epsilon) * weight + bias, with statistics over the last axis."""

    def __init__(self, channels: int, epsilon: float = 1e-5) -> None:
        self.channels = whole_number("channels", channels)
        self.epsilon = real_number("epsilon", epsilon, above=0)

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        weight, bias = (context.value(self.own_parameters[name]) for name in ("weight", "bias"))
        y, means, scales = layer_norm(x, weight, bias, self.epsilon)

        def backward(gradient: np.ndarray) -> np.ndarray:
            self._add_gradients(context, gradient, x, means, scales)
            return layer_norm_gradient(x, weight, means, scales, gradient)

        return y, backward


@formula
def _standardized(x: Any, mean: Any, scale: Any) -> Any:
    return (x - mean) / scale


class Standardize(Layer):
    """y = (x - mean) / scale along the last axis. Both are buffers, so the saved model keeps them.

    `Standardize.from_data(x)` measures them; `Standardize(mean, scale)` takes them.
    """

    input_axes = ("...", "channels")

    def __init__(self, mean: Any, scale: Any) -> None:
        mean, scale = (numeric(np.atleast_1d(value), name) for name, value in (("mean", mean), ("scale", scale)))
        if mean.ndim != 1 or mean.shape != scale.shape or not mean.size:
            raise ValueError(
                f"mean and scale must have one value for each channel, not shapes {mean.shape} and {scale.shape}"
            )
        if not (np.isfinite(mean).all() and np.isfinite(scale).all() and (scale > 0).all()):
            raise ValueError("mean and scale must be finite, and scale above 0; look for NaN in the data")
        self.channels = len(mean)
        # In float64 at first, so that a later astype(np.float64) finds every digit.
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

    def trace(self, x: np.ndarray, context: Context) -> tuple[np.ndarray, Backward]:
        mean, scale = self.own_buffers["mean"], self.own_buffers["scale"]
        return apply(_standardized, x, mean, scale), lambda gradient: apply(_standardized, gradient, 0.0, scale)
