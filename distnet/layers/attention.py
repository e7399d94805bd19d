"""Multi-head attention, and the transformer block around it."""

from typing import Any

import numpy as np

from ..core.arguments import choice, flag, real_number, whole_number
from ..core.layer import Shapes
from ..core.tracing import running
from .activations import gelu
from .affine import uniform_weights
from .attending import attend
from .dropout import dropped
from .normalization import layer_normalized, rms_normalized
from .sequences import SequenceLayer, waves, without_padding


def _rotated(x: Any, period: float) -> Any:
    """Turn channels i and i + size / 2 together, by an angle that grows with the step."""
    (first, second), (sine, cosine) = np.split(x, 2, -1), np.moveaxis(waves(x, period), -1, 0)
    return np.concatenate([first * cosine - second * sine, second * cosine + first * sine], -1)


class Attending(SequenceLayer):
    """The settings, projections and arithmetic that `Attention` and `TransformerBlock` share."""

    is_base, input_axes = True, ("length", "size")

    def __init__(
        self, size: int, heads: int, causal: bool, dropout: float, rotary: bool, period: float, bias: bool
    ) -> None:
        self.size = whole_number("size", size)
        self.heads = whole_number("heads", heads)
        self.causal = flag("causal", causal)
        self.dropout = real_number("dropout", dropout, least=0, below=1)
        self.rotary = flag("rotary", rotary)
        self.period = real_number("period", period, above=0)
        self.bias = flag("bias", bias)
        if size % heads:
            raise ValueError(f"the heads share the size equally, so size={size} must be a multiple of heads={heads}")
        if rotary and size // heads % 2:
            raise ValueError(f"rotary positions turn pairs of channels, so size / heads = {size // heads} must be even")

    def projections(self) -> Shapes:
        return dict.fromkeys(("query", "key", "value", "output"), (self.size, self.size))

    def parameter_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for name, shape in self.projections().items():
            shapes |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[1:]} if self.bias else {})
        return shapes

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        shapes = self.projections().items()
        return {f"{name}.weight": uniform_weights(random, shape, sum(shape)) for name, shape in shapes}

    def _projected(self, name: str, x: Any, has_effect: bool = True) -> Any:
        y = x @ self.parameters[f"{name}.weight"]
        return y + self.parameters[f"{name}.bias"] if self.bias and has_effect else y

    def _attention(self, x: Any, source: Any, mask: Any) -> Any:
        size, source = self.size // self.heads, without_padding(source, mask)
        # Unless it is rotated, the keys' bias moves all of a query's scores alike. Its gradient would be mere
        # rounding, which Adam would amplify, and differently on each number of ranks.
        queries, keys, values = (
            each.reshape(*each.shape[:2], self.heads, size).swapaxes(1, 2)
            for each in (
                self._projected("query", x) * size**-0.5,
                self._projected("key", source, has_effect=self.rotary),
                self._projected("value", source),
            )
        )
        if self.rotary:
            queries, keys = _rotated(queries, self.period), _rotated(keys, self.period)
        attended = attend(queries, keys, values, mask, self.causal, self.dropout)
        return self._projected("output", attended.swapaxes(1, 2).reshape(x.shape))


class Attention(Attending):
    """Multi-head attention with its projections, from `(batch, length, size)` to the same.

    It takes `x`, `(x, mask)`, `(x, source)` or `(x, source, mask)`. Keys and values come from `source`, of
    `source_size` channels, or else from `x`; the mask tells their real steps. With `causal`, step t sees steps up to t.
    A step with nothing to attend to gives the output's bias. `dropout` applies to the attention's weights.
    """

    companion = "a second sequence"

    def __init__(
        self,
        size: int,
        heads: int,
        causal: bool = False,
        *,
        dropout: float = 0.0,
        rotary: bool = False,
        period: float = 10_000.0,
        bias: bool = True,
        source_size: int | None = None,
    ) -> None:
        super().__init__(size, heads, causal, dropout, rotary, period, bias)
        self.source_size = None if source_size is None else whole_number("source_size", source_size)

    def projections(self) -> Shapes:
        return super().projections() | dict.fromkeys(("key", "value"), (self.source_size or self.size, self.size))

    def compute(self, x: Any) -> Any:
        sequence, source, mask = self.unpacked(x)
        source, channels = sequence if source is None else source, self.source_size or self.size
        if source.shape[2] != channels or not source.shape[1]:
            raise running().shape_error(f"a second sequence (batch, length, {channels}) of at least one step", x)
        return self._attention(sequence, source, mask)


class TransformerBlock(Attending):
    """x + attention(norm(x)), then the same around a GELU network of width `hidden`. It takes `x` or `(x, mask)`.

    `norm` is "layer" or "rms". `dropout` applies to the attention's weights and to both branches' results.
    With `causal=True` and `approximate_gelu=True` it is GPT-2's block.
    """

    def __init__(
        self,
        size: int,
        heads: int,
        hidden: int,
        causal: bool = False,
        *,
        dropout: float = 0.0,
        rotary: bool = False,
        period: float = 10_000.0,
        bias: bool = True,
        norm: str = "layer",
        epsilon: float = 1e-5,
        approximate_gelu: bool = False,
    ) -> None:
        super().__init__(size, heads, causal, dropout, rotary, period, bias)
        self.hidden = whole_number("hidden", hidden)
        self.norm = choice("norm", norm, ("layer", "rms"))
        self.epsilon = real_number("epsilon", epsilon, above=0)
        self.approximate_gelu = flag("approximate_gelu", approximate_gelu)

    def projections(self) -> Shapes:
        return super().projections() | {"expand": (self.size, self.hidden), "contract": (self.hidden, self.size)}

    def parameter_shapes(self) -> Shapes:
        kinds = ("weight", "bias") if self.bias and self.norm == "layer" else ("weight",)
        norms = {f"{name}.{kind}": (self.size,) for name in ("attention_norm", "network_norm") for kind in kinds}
        return super().parameter_shapes() | norms

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        return super().starting_values(random) | {"attention_norm.weight": 1, "network_norm.weight": 1}

    def _normalized(self, name: str, x: Any) -> Any:
        normalized = layer_normalized if self.norm == "layer" else rms_normalized
        y = normalized(x, self.epsilon) * self.parameters[f"{name}.weight"]
        return y + self.parameters[f"{name}.bias"] if self.bias and self.norm == "layer" else y

    def compute(self, x: Any) -> Any:
        x, _, mask = self.unpacked(x)
        normalized = self._normalized("attention_norm", x)
        x = x + dropped(self._attention(normalized, normalized, mask), self.dropout)
        hidden = gelu(self._projected("expand", self._normalized("network_norm", x)), self.approximate_gelu)
        return x + dropped(self._projected("contract", hidden), self.dropout)
