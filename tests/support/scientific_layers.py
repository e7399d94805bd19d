"""A table of the layers for sequences, fields and graphs, each with inputs that suit it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import distnet as dn


def noise(*shape):
    return lambda random, rows: random.normal(size=(rows, *shape))


def mask(length):
    """Padding at the end, and at least one real step."""
    return lambda random, rows: np.arange(length) < random.integers(1, length + 1, (rows, 1))


def edges(nodes, count):
    def draw(random, rows):
        return np.where(mask(count)(random, rows)[..., None], random.integers(nodes, size=(rows, count, 2)), -1)

    return draw


@dataclass
class Case:
    build: Callable[[], dn.ParametricFunction]
    inputs: tuple

    def model(self, dtype=np.float64):
        model, random = self.build().astype(dtype).initialize(1), np.random.default_rng(2)
        for array in model.parameters.values():  # biases of 0 and gains of 1 would hide mistakes
            array += random.uniform(-0.2, 0.2, array.shape)
        return model

    def batch(self, rows=3):
        random = np.random.default_rng(0)
        arrays = tuple(draw(random, rows) for draw in self.inputs)
        return arrays if len(arrays) > 1 else arrays[0]


def case(kind, *arguments, on, **settings):
    return Case(lambda: kind(*arguments, **settings), on if isinstance(on, tuple) else (on,))


def formula(a, b):
    """For a graph's values, and for arrays."""
    waves = np.sin(2 * a[..., 1:]) / (1 + abs(b[:, None, [0, 2]]) ** 1.5) - np.array([0.5, 2.0]) * a[:, ::-1, :2]
    return (1 - waves).mean(1) * np.maximum(-b[:, :2], 0.1) + a[:, -1].sum(-1, keepdims=True)


def graph_of_formula():
    a, b = dn.Input(), dn.Input()
    return dn.Graph((a, b), formula(a, b))


def messages(aggregate, inputs):
    return dn.MessagePassing(dn.Sequential(dn.Dense(inputs, 4), dn.Tanh()), aggregate)


SERIES, IMAGE, VOLUME = noise(7, 4), noise(6, 5, 4), noise(4, 5, 6, 2)
CASES = {
    "attention": case(dn.Attention, 4, 2, on=SERIES),
    "attention to a padded source": case(dn.Attention, 4, 2, source_size=3, on=(SERIES, noise(5, 3), mask(5))),
    "rotary attention": case(dn.Attention, 8, 2, causal=True, rotary=True, period=50, on=noise(5, 8)),
    "attention by blocks": case(dn.Attention, 4, 2, bias=False, on=(noise(131, 4), mask(131))),
    "transformer": case(dn.TransformerBlock, 4, 2, 6, causal=True, on=(SERIES, mask(7))),
    "other transformer": case(dn.TransformerBlock, 4, 1, 6, norm="rms", approximate_gelu=True, epsilon=0.1, on=SERIES),
    "LSTM": case(dn.LSTM, 4, 3, on=SERIES),
    "padded LSTM": case(dn.LSTM, 4, 3, bidirectional=True, return_state=True, on=(SERIES, mask(7), noise(4, 3))),
    "GRU": case(dn.GRU, 4, 3, bidirectional=True, return_state=True, on=(SERIES, noise(2, 3), mask(7))),
    "learned positions": case(dn.LearnedPositions, 9, 4, on=SERIES),
    "sinusoidal positions": case(dn.SinusoidalPositions, on=noise(7, 5)),
    "SpectralConv 1D": case(dn.SpectralConv, 4, 3, 5, on=noise(8, 4)),
    "SpectralConv 2D": case(dn.SpectralConv, 4, 3, (3, 3), on=IMAGE),
    "SpectralConv 3D": case(dn.SpectralConv, 2, 3, (1, 2, 3), on=VOLUME),
    "causal Conv1D": case(dn.Conv1D, 4, 3, 3, padding="causal", dilation=2, on=SERIES),
    "grouped Conv2D": case(dn.Conv2D, 4, 6, 3, padding=(2, 1), groups=2, padding_mode=("circular", "zeros"), on=IMAGE),
    "depthwise Conv2D": case(dn.Conv2D, 4, 8, 2, stride=2, padding=1, groups=4, padding_mode="reflect", on=IMAGE),
    "Conv3D": case(dn.Conv3D, 2, 3, (3, 2, 3), stride=(1, 1, 2), padding=1, on=VOLUME),
    "ConvTranspose1D": case(dn.ConvTranspose1D, 4, 6, 3, 3, padding=1, groups=2, output_padding=2, on=SERIES),
    "ConvTranspose2D": case(dn.ConvTranspose2D, 4, 3, 4, 2, padding="same", on=IMAGE),
    "ConvTranspose3D": case(dn.ConvTranspose3D, 2, 3, 2, (2, 1, 3), dilation=(1, 2, 1), on=VOLUME),
    "MaxPool3D": case(dn.MaxPool3D, on=VOLUME),
    "AveragePool3D": case(dn.AveragePool3D, 3, 2, 1, on=VOLUME),
    "Upsample1D": case(dn.Upsample1D, 3, on=SERIES),
    "Upsample3D": case(dn.Upsample3D, (2, 1, 3), on=VOLUME),
    "Pad": case(dn.Pad, (2, (0, 3)), ("replicate", "circular"), on=IMAGE),
    "RMSNorm": case(dn.RMSNorm, 4, on=SERIES),
    "GroupNorm": case(dn.GroupNorm, 2, 4, on=IMAGE),
    "approximate GELU": case(dn.GELU, approximate=True, on=SERIES),
    "Unstandardize": case(dn.Unstandardize, [1, -2, 3, 0], [0.5, 2, 3, 1], on=SERIES),
    "summed messages": case(messages, "sum", 10, on=(SERIES, edges(7, 9), noise(9, 2))),
    "averaged messages": case(messages, "mean", 8, on=(SERIES, edges(7, 9))),
    "arithmetic in a graph": case(graph_of_formula, on=(noise(5, 3), noise(4))),
}
KINDS = {type(case.build()) for case in CASES.values()}


def trainable(case, rows):
    """The layer behind one whose training needs its input gradient, with a batch and targets."""
    x = case.batch(rows)
    x = x if isinstance(x, tuple) else (x,)
    inputs, channels = [dn.Input() for _ in x], x[0].shape[-1]
    before = dn.Dense(channels, channels).astype(np.float64).initialize(0)
    layer = case.model()
    output = layer(before(inputs[0]), *inputs[1:])
    if getattr(layer, "return_state", False):
        output = output[0] * output[1].mean((1, 2), keepdims=True)
    model, x = dn.Graph(inputs, output), x if len(x) > 1 else x[0]
    return model, x, np.cos(model.output(x))
