"""Each layer, forward and backward, and each optimizer beside PyTorch's, at a small and a large size."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import distnet as dn
from distnet.core.arrays import members
from distnet.kernels.runtime.tape import Tape
from distnet.kernels.runtime.workspace import Workspace
from distnet.optimizers.updater import Piece, Updater

from .running import print_table
from .timing import compare, restart_with_peer_environment

SIZES = {"small": (8, 8, 16), "large": (64, 32, 64)}  # rows, an image's side, channels
PARAMETERS = {"small": 1000, "large": 4_000_000}


def _layers(channels: int) -> dict[str, tuple[dn.ParametricFunction, Any, str]]:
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
        "Standardize": (dn.Standardize([1] * channels, [2] * channels), lambda x: (x - 1) / 2, "rows"),
        "Dropout": (dn.Dropout(0.3), nn.Dropout(0.3), "rows"),
        "Embedding": (dn.Embedding(1000, channels), nn.Embedding(1000, channels), "ids"),
        "Softmax": (dn.Softmax(), nn.Softmax(-1), "rows"),
        "Add": (dn.Add(), torch.add, "pair"),
        "Multiply": (dn.Multiply(), torch.mul, "pair"),
        "Concatenate": (dn.Concatenate(), lambda *x: torch.cat(x, -1), "pair"),
    }
    activations = ("ReLU", "LeakyReLU", "Tanh", "Sigmoid", "GELU", "SiLU", "Softplus")
    return table | {name: (getattr(dn, name)(), getattr(nn, name)(), "rows") for name in activations}


def _input(kind: str, rows: int, side: int, channels: int) -> Any:
    random = np.random.default_rng(0)
    if kind == "ids":
        return random.integers(1000, size=rows * side * side)
    leading = {"images": (rows, side, side), "series": (rows, side * side)}.get(kind, (rows * side * side,))
    x = random.standard_normal((*leading, channels), np.float32)
    return (x, x + 1) if kind == "pair" else x


def _in_training(layer: dn.ParametricFunction, x: Any, gradient: np.ndarray) -> Callable[[], None]:
    """The recorded pass that `fit` replays."""
    rows, tape = len(gradient), Tape(Workspace())
    context, _ = dn.Context.collecting(layer, training=True, updates_buffers=True, rows=rows, local_rows=rows)
    with tape.recording():
        context.call("", layer, x)[1](gradient)
    return tape.replay


def _time_layer(name: str, size: str) -> list[str]:
    layer, peer, kind = _layers(SIZES[size][-1])[name]
    x = _input(kind, *SIZES[size])
    gradient = np.ones_like(layer.output(x))
    tensors = [torch.from_numpy(array).requires_grad_(kind != "ids") for array in members(x)]
    inputs = [tensor.movedim(-1, 1) if tensor.ndim > 2 else tensor for tensor in tensors]
    module = peer.to(memory_format=torch.channels_last) if isinstance(peer, nn.Module) else nn.Identity()
    wanted = [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]
    peer_gradient = torch.ones_like(peer(*inputs))

    def peer_pass() -> object:
        found = torch.autograd.grad(peer(*inputs), wanted, peer_gradient)
        return [part.contiguous() for part in found] if kind == "pair" else found  # not views of one array

    in_training = compare(_in_training(layer, x, gradient), peer_pass)
    module.eval()
    return [in_training, compare(lambda: layer.gradients(x, gradient), peer_pass)]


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
    optimizer = OPTIMIZERS[name][0]()
    piece = Piece("w", weights, gradient, gradient, optimizer.state_of("w", weights.shape, weights.dtype), ())
    step = functools.partial(Updater(optimizer, [piece], weights.dtype).apply, 1.0)
    return [compare(step, OPTIMIZERS[name][1]([parameter])), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*_layers(1), *OPTIMIZERS])
    table = [["", *(f"{size}, {use}" for size in SIZES for use in ("in training", "`gradients`"))]]
    for name in parser.parse_args().names:
        time = _time_optimizer if name in OPTIMIZERS else _time_layer
        table.append([name, *(cell for size in SIZES for cell in time(name, size))])
    print_table(table)


if __name__ == "__main__":
    restart_with_peer_environment()
    main()
