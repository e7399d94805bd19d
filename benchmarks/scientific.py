"""The scientific models that are timed, described once for every contender. Their targets can be learned."""

import math
from dataclasses import dataclass

import numpy as np

type Data = tuple[np.ndarray, np.ndarray]


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _smoothed(x: np.ndarray) -> np.ndarray:
    """One channel, of each pixel and its neighbours."""
    return np.tanh(sum(np.roll(x, 1, axis) for axis in range(1, x.ndim - 1)).mean(-1, keepdims=True))


@dataclass(frozen=True)
class Pinn:
    """A tanh network of (x, t), trained on the residual of a forced Burgers or wave equation."""

    width: int = 64
    depth: int = 4
    batch: int = 2048
    rows: int = 40_960
    equation: str = "burgers"

    def dense_sizes(self) -> list[tuple[int, int]]:
        return list(zip((2, *[self.width] * self.depth), (*[self.width] * self.depth, 1), strict=True))

    @property
    def flop(self) -> int:
        """Three products for the value and for each of its derivatives."""
        return 2 * 3 * (4 if self.equation == "burgers" else 5) * sum(map(math.prod, self.dense_sizes()))

    def data(self) -> Data:
        points = np.random.default_rng(0).uniform(-1, 1, (self.rows, 2)).astype(np.float32)
        return points, np.sin(np.pi * points[:, 0])


@dataclass(frozen=True)
class Potential:
    """An energy from continuous filters over all pairs of atoms, trained on its gradient, the forces."""

    atoms: int = 21
    radial: int = 32
    width: int = 64
    rounds: int = 3
    batch: int = 16
    rows: int = 256

    def dense_sizes(self) -> list[tuple[int, int]]:
        """For each round, two of the filter and two of the update; then the energy's."""
        square = (self.width, self.width)
        return [*[(self.radial, self.width), square, square, square] * self.rounds, (self.width, 1)]

    @property
    def centres(self) -> np.ndarray:
        return np.linspace(0, 5, self.radial, dtype=np.float32)

    @property
    def flop(self) -> int:
        """Forward and to the positions, and twice that for the weights."""
        filters = self.atoms**2 * (self.radial + self.width) * self.width
        return 2 * 6 * self.rounds * (filters + 2 * self.atoms * self.width**2)

    def data(self) -> Data:
        positions = _noise(self.rows, self.atoms, 3)
        apart = positions[:, :, None] - positions[:, None]
        return positions, (apart * np.exp(-np.square(apart).sum(-1, keepdims=True))).sum(2)


@dataclass(frozen=True)
class Transformer:
    """Causal blocks with learned positions, trained to give the next token."""

    tokens: int = 96
    size: int = 128
    heads: int = 4
    hidden: int = 512
    blocks: int = 4
    length: int = 128
    batch: int = 16
    rows: int = 64

    @property
    def flop(self) -> int:
        block = self.size * (4 * self.size + 2 * self.hidden + self.length)
        return 2 * 3 * self.length * (self.blocks * block + self.size * self.tokens)

    def data(self) -> Data:
        steps = np.random.default_rng(0).integers(1, 4, (self.rows, self.length + 1))
        text = steps.cumsum(1) % self.tokens
        return text[:, :-1].copy(), text[:, 1:].copy()


@dataclass(frozen=True)
class Lstm:
    """Two layers, and one output at each step."""

    inputs: int = 16
    size: int = 128
    steps: int = 64
    batch: int = 64
    rows: int = 640

    @property
    def flop(self) -> int:
        return 2 * 3 * self.steps * 4 * self.size * (self.inputs + 3 * self.size)

    def data(self) -> Data:
        x = _noise(self.rows, self.steps, self.inputs)
        return x, _smoothed(x)


@dataclass(frozen=True)
class Fno:
    """Four Fourier layers, each with a dense shortcut and GELU, between a dense layer and a head of 128."""

    grid: tuple[int, int] = (64, 64)
    width: int = 32
    modes: int = 12
    batch: int = 16
    rows: int = 48

    @property
    def flop(self) -> int:
        """The truncated transforms count as products, which need no weight gradient."""
        (height, across), width, modes = self.grid, self.width, self.modes
        transforms = 2 * width * (height * across * 2 * modes + 4 * height * modes * 2 * modes)
        learned = 4 * (height * across + 8 * modes**2) * width**2 + height * across * (3 * width + (width + 1) * 128)
        return 2 * (2 * 4 * transforms + 3 * learned)

    def data(self) -> Data:
        x = _noise(self.rows, *self.grid, 3)
        return x, _smoothed(x)


@dataclass(frozen=True)
class Volume:
    """Three "same" convolutions of 3x3x3, with ReLU between them."""

    side: int = 32
    channels: tuple[int, ...] = (4, 32, 32, 1)
    batch: int = 4
    rows: int = 16

    def convolution_sizes(self) -> list[tuple[int, int]]:
        return list(zip(self.channels, self.channels[1:], strict=False))

    @property
    def flop(self) -> int:
        products = [27 * self.side**3 * inputs * outputs for inputs, outputs in self.convolution_sizes()]
        return 2 * (3 * sum(products) - products[0])

    def data(self) -> Data:
        x = _noise(self.rows, *(self.side,) * 3, self.channels[0])
        return x, _smoothed(x).repeat(self.channels[-1], -1)


SCIENTIFIC = {
    "pinn": Pinn(),
    "potential": Potential(),
    "transformer": Transformer(),
    "lstm": Lstm(),
    "fno": Fno(),
    "volume": Volume(),
}
OTHER_SCIENTIFIC = {
    "wave-pinn": Pinn(50, 5, 1500, 30_000, "wave"),
    "small-potential": Potential(13, 20, 40, 2, 24, 960),
    "long-transformer": Transformer(70, 96, 3, 300, 2, 400, 6, 24),
    "long-lstm": Lstm(5, 75, 200, 30, 240),
    "odd-fno": Fno((85, 47), 20, 9, 10, 40),
    "odd-volume": Volume(21, (3, 20, 24, 2), 6, 36),
}
