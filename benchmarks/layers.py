"""Each layer, in a step of SGD on the MSE and in inference, and each optimizer beside PyTorch's, at two sizes."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

import distnet as dn

from .running import print_table
from .timing import compare, restart_with_peer_environment

SIZES = {"small": (8, 8, 16), "large": (64, 32, 64)}  # rows, an image's side, channels
PARAMETERS = {"small": 1000, "large": 4_000_000}


class _Fourier(nn.Module):
    """As Li et al. write it."""

    def __init__(self, channels: int, modes: int) -> None:
        super().__init__()
        self.modes, self.weight = modes, nn.Parameter(torch.rand(2, channels, channels, modes, modes, 2) / channels**2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spectrum, modes = torch.fft.rfft2(x), self.modes
        mixed = torch.zeros_like(spectrum)
        for rows, weight in zip((slice(modes), slice(-modes, None)), torch.view_as_complex(self.weight), strict=True):
            mixed[..., rows, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[..., rows, :modes], weight)
        return torch.fft.irfft2(mixed, x.shape[-2:])


class _Called(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.module, *inputs)


def _causal(x: torch.Tensor) -> torch.Tensor:
    return nn.Transformer.generate_square_subsequent_mask(x.shape[1])


def _passed(message: nn.Module, nodes: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    senders, receivers = (end[..., None].expand(-1, -1, nodes.shape[-1]) for end in edges.unbind(-1))
    messages = message(torch.cat([nodes.gather(1, senders), nodes.gather(1, receivers)], -1))
    return torch.zeros_like(nodes).scatter_add(1, receivers, messages)


def _sequence_layers(size: int) -> dict[str, tuple[dn.ParametricFunction, Any, str]]:
    attention = nn.MultiheadAttention(size, 2, batch_first=True)
    block = nn.TransformerEncoderLayer(size, 2, 4 * size, 0, "gelu", batch_first=True, norm_first=True)
    plain = _Called(attention, lambda f, x: f(x, x, x, need_weights=False)[0])
    causal = _Called(attention, lambda f, x: f(x, x, x, need_weights=False, attn_mask=_causal(x), is_causal=True)[0])
    table = {
        "Attention": (dn.Attention(size, 2), plain, "sentences"),
        "Attention, long": (dn.Attention(size, 2), plain, "documents"),
        "Attention, long and causal": (dn.Attention(size, 2, causal=True), causal, "documents"),
        "TransformerBlock": (
            dn.TransformerBlock(size, 2, 4 * size, causal=True),
            _Called(block, lambda f, x: f(x, _causal(x), is_causal=True)),
            "sentences",
        ),
        "MessagePassing": (
            dn.MessagePassing(dn.Dense(2 * size, size)),
            _Called(nn.Linear(2 * size, size), _passed),
            "graphs",
        ),
    }
    for name in ("LSTM", "GRU"):
        peer = _Called(getattr(nn, name)(size, size, batch_first=True), lambda f, x: f(x)[0])
        table[name] = getattr(dn, name)(size, size), peer, "sentences"
    return table


def _field_layers(side: int, channels: int) -> dict[str, tuple[dn.ParametricFunction, Any, str]]:
    def convolutions(name: str, kind: str, *sizes: int, **settings: Any) -> tuple[dn.ParametricFunction, Any, str]:
        layers = (
            library(channels, channels, *sizes, **settings)
            for library in (getattr(dn, name), getattr(nn, name[:-1] + "d"))
        )
        return *layers, kind

    return {
        "SpectralConv": (
            dn.SpectralConv(channels, channels, (side // 4,) * 2),
            _Fourier(channels, side // 4),
            "images",
        ),
        "Conv2D, circular": convolutions("Conv2D", "images", 3, padding=1, padding_mode="circular"),
        "Conv2D, 4 groups": convolutions("Conv2D", "images", 3, padding=1, groups=4),
        "Conv2D, depthwise": convolutions("Conv2D", "images", 3, padding=1, groups=channels),
        "ConvTranspose2D": convolutions("ConvTranspose2D", "images", 2, stride=2),
        "Conv3D": convolutions("Conv3D", "volumes", 3, padding=1),
        "MaxPool3D": (dn.MaxPool3D(2), nn.MaxPool3d(2), "volumes"),
        "Upsample3D": (dn.Upsample3D(2), nn.Upsample(scale_factor=2), "volumes"),
        "GroupNorm": (dn.GroupNorm(8, channels), nn.GroupNorm(8, channels), "images"),
    }


def _layers(side: int, channels: int) -> dict[str, tuple[dn.ParametricFunction, Any, str]]:
    """distnet's layer, PyTorch's, and the kind of input."""
    table = {
        "Dense": (dn.Dense(channels, channels), nn.Linear(channels, channels), "rows"),
        "Conv1D": (dn.Conv1D(channels, channels, 5), nn.Conv1d(channels, channels, 5), "series"),
        "Conv2D": (dn.Conv2D(channels, channels, 3, padding=1), nn.Conv2d(channels, channels, 3, padding=1), "images"),
        "Conv2D, stride 2": (dn.Conv2D(channels, channels, 3, 2), nn.Conv2d(channels, channels, 3, 2), "images"),
        "Conv2D, 1x1": (dn.Conv2D(channels, channels, 1), nn.Conv2d(channels, channels, 1), "images"),
        "MaxPool2D": (dn.MaxPool2D(2), nn.MaxPool2d(2), "images"),
        "AveragePool2D": (dn.AveragePool2D(2), nn.AvgPool2d(2), "images"),
        "GlobalAveragePool": (dn.GlobalAveragePool(), nn.AdaptiveAvgPool2d(1), "images"),
        "Upsample2D": (dn.Upsample2D(2), nn.Upsample(scale_factor=2), "images"),
        "BatchNorm": (dn.BatchNorm(channels), nn.BatchNorm2d(channels), "images"),
        "LayerNorm": (dn.LayerNorm(channels), nn.LayerNorm(channels), "rows"),
        "RMSNorm": (dn.RMSNorm(channels), nn.RMSNorm(channels), "rows"),
        "Standardize": (dn.Standardize([1] * channels, [2] * channels), lambda x: (x - 1) / 2, "rows"),
        "Dropout": (dn.Dropout(0.3), nn.Dropout(0.3), "rows"),
        "Embedding": (dn.Embedding(1000, channels), nn.Embedding(1000, channels), "ids"),
        "Softmax": (dn.Softmax(), nn.Softmax(-1), "rows"),
        "Add": (dn.Add(), torch.add, "pair"),
        "Multiply": (dn.Multiply(), torch.mul, "pair"),
        "Concatenate": (dn.Concatenate(), lambda *x: torch.cat(x, -1), "pair"),
    }
    activations = ("ReLU", "LeakyReLU", "Tanh", "Sigmoid", "GELU", "SiLU", "Softplus")
    table |= _sequence_layers(channels) | _field_layers(side, channels)
    return table | {name: (getattr(dn, name)(), getattr(nn, name)(), "rows") for name in activations}


def _inputs(kind: str, rows: int, side: int, channels: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    if kind == "ids":
        return (random.integers(1000, size=rows * side * side),)
    leading = {
        "images": (rows, side, side),
        "series": (rows, side * side),
        "volumes": (rows // 8, *(side // 2,) * 3),
        "sentences": (rows, 4 * side),
        "documents": (rows // 8, side * side),
        "graphs": (rows, 4 * side),
    }.get(kind, (rows * side * side,))
    x = random.standard_normal((*leading, channels), np.float32)
    if kind == "graphs":
        return x, random.integers(4 * side, size=(rows, side * side, 2))
    return (x, x + 1) if kind == "pair" else (x,)


def _shifted(bias: Callable[[Any], Any], inputs: Sequence[Any], arrays: Sequence[np.ndarray]) -> list[Any]:
    """With a trained bias for each row, so that a step needs the gradient of the layer's input."""
    pairs = zip(inputs, arrays, strict=True)
    return [x + bias(x[:, *[slice(1)] * (array.ndim - 1)]) if array.dtype.kind == "f" else x for x, array in pairs]


def _time_layer(name: str, size: str) -> list[str]:
    layer, peer, kind = _layers(*SIZES[size][1:])[name]
    arrays, channels, is_field = _inputs(kind, *SIZES[size]), SIZES[size][-1], kind in ("images", "series", "volumes")
    x = arrays if len(arrays) > 1 else arrays[0]
    y = np.ones_like(layer.output(x))
    module = peer if isinstance(peer, nn.Module) else nn.Identity()
    if not isinstance(module, _Fourier):
        module.to(memory_format=torch.channels_last_3d if kind == "volumes" else torch.channels_last)
    inputs, bias = [*map(torch.from_numpy, arrays)], nn.Linear(1, channels)

    def peer_output(*inputs: torch.Tensor) -> torch.Tensor:
        return peer(inputs[0].movedim(-1, 1)).movedim(1, -1) if is_field else peer(*inputs)

    target, optimizer = (
        torch.ones_like(peer_output(*inputs)),
        torch.optim.SGD([*bias.parameters(), *module.parameters()], 1e-4),
    )

    def peer_step() -> None:
        optimizer.zero_grad()
        output = peer_output(*_shifted(bias, inputs, arrays))
        nn.functional.mse_loss(output, target).backward()
        optimizer.step()

    values = [dn.Input() for _ in arrays]
    model = dn.Graph(values, layer(*_shifted(dn.Dense(1, channels), values, arrays)))
    with dn.Trainer(dn.Cost(model, dn.MSE()), dn.SGD(1e-4)) as trainer:
        in_training = compare(lambda: trainer.step(x, y), peer_step)
    module.eval()
    with torch.no_grad():
        return [in_training, compare(lambda: layer.output(x), lambda: peer_output(*inputs))]


def _torch_lamb(parameters: list[torch.Tensor]) -> Callable[[], None]:
    """PyTorch has none: its fused AdamW, and the two norms."""
    adam = torch.optim.AdamW(parameters, fused=True)

    @torch.no_grad()
    def step() -> None:
        before = parameters[0].clone()
        adam.step()
        change = parameters[0] - before
        torch.add(before, change, alpha=1e-3 * float(before.norm() / change.norm()), out=parameters[0])

    return step


OPTIMIZERS = {
    "SGD with momentum": (lambda: dn.SGD(momentum=0.9), lambda p: torch.optim.SGD(p, momentum=0.9, fused=True).step),
    "RMSprop": (dn.RMSprop, lambda p: torch.optim.RMSprop(p, foreach=True).step),
    "Adam": (dn.Adam, lambda p: torch.optim.Adam(p, fused=True).step),
    "AdamW": (dn.AdamW, lambda p: torch.optim.AdamW(p, fused=True).step),
    "LAMB": (dn.LAMB, _torch_lamb),
}


def _time_optimizer(name: str, size: str) -> list[str]:
    weights, gradient = np.random.default_rng(0).standard_normal((2, PARAMETERS[size]), np.float32)
    parameter = nn.Parameter(torch.tensor(weights))
    parameter.grad = torch.tensor(gradient)
    cost = dn.Cost(dn.Dense(len(weights), 1, bias=False), dn.MSE())
    step = functools.partial(cost.update, {"weight": gradient[:, None]}, OPTIMIZERS[name][0]())
    return [compare(step, OPTIMIZERS[name][1]([parameter])), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*_layers(*SIZES["small"][1:]), *OPTIMIZERS])
    table = [["", *(f"{size}, {use}" for size in SIZES for use in ("a training step", "`output`"))]]
    for name in parser.parse_args().names:
        time = _time_optimizer if name in OPTIMIZERS else _time_layer
        table.append([name, *(cell for size in SIZES for cell in time(name, size))])
    print_table(table)


if __name__ == "__main__":
    restart_with_peer_environment()
    main()
