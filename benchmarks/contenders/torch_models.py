"""The workloads in PyTorch, with channels last and its own fused attention and LSTM."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..scientific import Fno, Lstm, Pinn, Potential, Transformer, Volume
from ..workloads import Workload


class Flatten(nn.Module):
    """In memory order, so that nothing is copied."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def channels_first(x: Tensor) -> Tensor:
    return x.movedim(-1, 1) if x.ndim >= 4 else x


def _chain(sizes: list[tuple[int, int]], activation: Any) -> list[nn.Module]:
    return [layer for size in sizes for layer in (nn.Linear(*size), activation())][:-1]


@functools.singledispatch
def build(workload: Workload) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in workload.convolution_sizes():
        layers += [nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [Flatten()] if layers else []
    layers += _chain(
        workload.dense_sizes(), functools.partial(nn.ReLU, True) if workload.activation == "relu" else nn.Tanh
    )
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def loss_of(workload: Any) -> nn.Module:
    is_classified = isinstance(workload, Transformer) or getattr(workload, "loss", "mse") != "mse"
    return nn.CrossEntropyLoss() if is_classified else nn.MSELoss()


class Cost(nn.Module):
    def __init__(self, workload: Any) -> None:
        super().__init__()
        self.model, self.loss, self.is_image = (
            build(workload),
            loss_of(workload),
            isinstance(workload, Workload | Volume),
        )

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        estimate = self.model(channels_first(x) if self.is_image else x)
        return self.loss(estimate, channels_first(y) if self.is_image else y if y.is_floating_point() else y.flatten())


def _derivative(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Residual(nn.Module):
    def __init__(self, workload: Pinn) -> None:
        super().__init__()
        self.network, self.equation = nn.Sequential(*_chain(workload.dense_sizes(), nn.Tanh)), workload.equation

    def forward(self, points: Tensor) -> Tensor:
        u = self.network(points.requires_grad_())[:, 0]
        u_x, u_t = _derivative(u, points).T
        u_xx = _derivative(u_x, points)[:, 0]
        if self.equation == "wave":
            return _derivative(u_t, points)[:, 1] - u_xx + u
        return u_t + u * u_x - 0.01 / math.pi * u_xx


class Forces(nn.Module):
    def __init__(self, workload: Potential) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*size) for size in workload.dense_sizes()[:-1])
        self.energy = nn.Linear(workload.width, 1, bias=False)
        self.features = nn.Parameter(torch.randn(workload.atoms, workload.width) / workload.atoms)
        self.centres = torch.from_numpy(workload.centres)

    def forward(self, positions: Tensor) -> Tensor:
        apart = positions.requires_grad_()[:, :, None] - positions[:, None]
        distances = (apart.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        radial, features = torch.exp(-4 * (distances - self.centres).square()), self.features[None]
        for first in range(0, len(self.layers), 4):
            a, b, c, d = self.layers[first : first + 4]
            messages = (b(torch.tanh(a(radial))) * features[:, None]).sum(2)
            features = features + d(torch.tanh(c(messages)))
        return -_derivative(self.energy(features), positions)


class Block(nn.Module):
    def __init__(self, workload: Transformer) -> None:
        super().__init__()
        size, self.heads = workload.size, workload.heads
        self.split = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size))
        self.join = nn.Linear(size, size)
        self.network = nn.Sequential(
            nn.LayerNorm(size), *_chain([(size, workload.hidden), (workload.hidden, size)], nn.GELU)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.split(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.network(x)


class Language(nn.Module):
    def __init__(self, workload: Transformer) -> None:
        super().__init__()
        self.tokens = nn.Embedding(workload.tokens, workload.size)
        self.positions = nn.Parameter(torch.zeros(workload.length, workload.size))
        blocks = (Block(workload) for _ in range(workload.blocks))
        self.network = nn.Sequential(*blocks, nn.LayerNorm(workload.size), nn.Linear(workload.size, workload.tokens))

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(self.tokens(ids) + self.positions).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self, workload: Lstm) -> None:
        super().__init__()
        self.layers, self.head = (
            nn.LSTM(workload.inputs, workload.size, 2, batch_first=True),
            nn.Linear(workload.size, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)[0])


class Fourier(nn.Module):
    def __init__(self, workload: Fno) -> None:
        super().__init__()
        width, self.modes = workload.width, workload.modes
        self.weight = nn.Parameter(torch.randn(2 * self.modes, self.modes, width, width, 2) / width**2)
        self.shortcut = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """One axis at a time, so that only the kept modes go through the second transform."""
        (rows, height, across, width), modes = x.shape, self.modes
        spectrum = torch.fft.fft(torch.fft.rfft(x.float(), dim=2)[:, :, :modes], dim=1)
        kept = torch.cat([spectrum[:, :modes], spectrum[:, -modes:]], 1)
        mixed = torch.einsum("bxyi,xyio->bxyo", kept, torch.view_as_complex(self.weight))
        gap = mixed.new_zeros(rows, height - 2 * modes, modes, width)
        spectrum = torch.fft.ifft(torch.cat([mixed[:, :modes], gap, mixed[:, modes:]], 1), dim=1)
        return functional.gelu(torch.fft.irfft(spectrum, across, dim=2) + self.shortcut(x))


for kind, model in ((Pinn, Residual), (Potential, Forces), (Transformer, Language), (Lstm, Recurrent)):
    build.register(kind, model)


@build.register
def _operator(workload: Fno) -> nn.Module:
    head = _chain([(workload.width, 128), (128, 1)], nn.GELU)
    return nn.Sequential(nn.Linear(3, workload.width), *(Fourier(workload) for _ in range(4)), *head)


@build.register
def _volume(workload: Volume) -> nn.Module:
    pairs = ((nn.Conv3d(*size, 3, padding=1), nn.ReLU(inplace=True)) for size in workload.convolution_sizes())
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1]).to(memory_format=torch.channels_last_3d)
